#version 460
// A 16-bit matrix on float matrix units. The bits are this device's own, and the same for every tile shape.

#include "units.glsl"
#include "tile.glsl"
#include "tile_units.glsl"

const uint LINE = STEP * 4, PITCH = LINE + 1, STEPS = (BLOCKS + STEP - 1) / STEP;  // in quads
const uint WEIGHT_ITEMS = ROWS * LINE / THREADS, INPUT_ITEMS = (TOKENS * LINE + THREADS - 1) / THREADS;
const uint SCALE_ITEMS = (TOKENS + THREADS - 1) / THREADS;
shared uvec4 weight_tile[ROWS * PITCH], input_tile[TOKENS * PITCH];
shared float scales[TOKENS];

uvec4 next_weights[WEIGHT_ITEMS], next_inputs[INPUT_ITEMS];
float next_scales[SCALE_ITEMS];

bool in_matrix(uint step, uint quad) { return BLOCKS % STEP == 0 || step * LINE + quad < BLOCKS * 4; }

void fetch(uint step) {
    uint thread = gl_LocalInvocationID.x, group = step * STEP / 8, first = step * STEP % 8 * 4;
    Quads planes = Quads(after(cell_of(matrix, own_row, group), first * STRIP * 16));
    EACH(i, WEIGHT_ITEMS) {
        uint quad = thread / ROWS * WEIGHT_ITEMS + i;
        if (in_matrix(step, quad)) next_weights[i] = planes.at[quad * STRIP];
    }
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread, row = tile_input_row(item / LINE % TOKENS);
        next_inputs[i] = Quads(after(inputs, (row * GROUPS + group) * HALF_GROUP_BYTES)).at[first + item % LINE];
    }
    EACH(i, SCALE_ITEMS) {
        uint row = tile_input_row((i * THREADS + thread) % TOKENS);
        next_scales[i] = Floats(after(inputs, (row * GROUPS + group) * HALF_GROUP_BYTES)).at[HALF_SCALE * 4];
    }
}

void share() {
    uint thread = gl_LocalInvocationID.x;
    EACH(i, WEIGHT_ITEMS) {
        uvec4 cell = next_weights[i];
        if (KIND == BF16) EACH(four, 2) {
            vec4 values = clamp(unpack_floats(next_weights[i], four), -65504.0, 65504.0);
            cell[2 * four] = packHalf2x16(values.xy);
            cell[2 * four + 1] = packHalf2x16(values.zw);
        }
        weight_tile[thread % ROWS * PITCH + thread / ROWS * WEIGHT_ITEMS + i] = cell;
    }
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread;
        if (item < TOKENS * LINE) input_tile[item / LINE * PITCH + item % LINE] = next_inputs[i];
    }
    EACH(i, SCALE_ITEMS) if (i * THREADS + thread < TOKENS) scales[i * THREADS + thread] = next_scales[i];
}

void main() {
    if (!find_tile()) return;
    find_part();
    fetch(0);
    for (uint step = 0; step < STEPS; step++) {
        share();
        barrier();
        if (step + 1 < STEPS) fetch(step + 1);

        EACH(piece, STEP * BLOCK / K) if (in_matrix(step, piece * K / 8)) {
            Left(float16_t) left[DOWN];
            Right(float16_t) right;
            EACH(i, DOWN) coopMatLoad(left[i], weight_tile, (part_row + i * M) * PITCH + piece * K / 8, PITCH, BY_ROW);
            EACH(j, ACROSS) {
                coopMatLoad(right, input_tile, (part_token + j * N) * PITCH + piece * K / 8, PITCH, BY_COLUMN);
                EACH(i, DOWN) partial[j * DOWN + i] = coopMatMulAdd(left[i], right, partial[j * DOWN + i]);
            }
        }
        if ((step + 1) * STEP % 8 == 0 || step + 1 == STEPS) EACH(j, ACROSS) {
            Fragment(float) scale;
            LOAD_FOR_COLUMNS(scale, scales, part_token + j * N);
            EACH(i, DOWN) {
                EACH(e, scale.length()) {
                    precise float sum = total[j * DOWN + i][e] + partial[j * DOWN + i][e] * scale[e];
                    total[j * DOWN + i][e] = sum;
                }
                partial[j * DOWN + i] = Fragment(float)(0.0);
            }
        }
        barrier();
    }
    store_part();
}
