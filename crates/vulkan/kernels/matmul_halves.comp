#version 460
// A 16-bit matrix on float matrix units. The bits are this device's own, and the same for every tile shape.

#include "units.glsl"
#include "tile.glsl"
#include "tile_units.glsl"

const uint LINE = STEP * 4, PITCH = LINE + 1, STEPS = (BLOCKS + STEP - 1) / STEP;  // in quads
const uint LEAST = PACKED ? 4 : 1, SHARE = ROWS * LINE / THREADS, CELLS = SHARE < LEAST ? LEAST : SHARE;
const uint INPUT_ITEMS = (TOKENS * LINE + THREADS - 1) / THREADS;
const uint SCALE_ITEMS = (TOKENS + THREADS - 1) / THREADS;
shared uvec4 weight_tile[ROWS * PITCH], input_tile[TOKENS * PITCH];
shared float scales[TOKENS];

#include "tile_halves.glsl"

uvec4 next_inputs[INPUT_ITEMS];
float next_scales[SCALE_ITEMS];

bool in_matrix(uint step, uint quad) { return BLOCKS % STEP == 0 || step * LINE + quad < BLOCKS * 4; }

// This thread's first cell in a step. Where there are more threads than packed blocks, some are past the row's end.
uint first_cell(uint step) {
    uint quad = gl_LocalInvocationID.x / ROWS * CELLS;
    return quad < LINE ? step * LINE + quad : GROUPS * 32;
}

void fetch(uint step) {
    uint thread = gl_LocalInvocationID.x, group = step * STEP / 8, first = step * STEP % 8 * 4;
    fetch_weights(own_row, first_cell(step), LINE);
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread, row = tile_input_row(item / LINE % TOKENS);
        next_inputs[i] = Quads(after(inputs, (row * GROUPS + group) * HALF_GROUP_BYTES)).at[first + item % LINE];
    }
    EACH(i, SCALE_ITEMS) {
        uint row = tile_input_row((i * THREADS + thread) % TOKENS);
        next_scales[i] = Floats(after(inputs, (row * GROUPS + group) * HALF_GROUP_BYTES)).at[HALF_SCALE * 4];
    }
}

void share(uint step) {
    uint thread = gl_LocalInvocationID.x;
    share_weights(first_cell(step), thread % ROWS * PITCH + thread / ROWS * CELLS);
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread;
        if (item < TOKENS * LINE) input_tile[item / LINE * PITCH + item % LINE] = next_inputs[i];
    }
    EACH(i, SCALE_ITEMS) if (i * THREADS + thread < TOKENS) scales[i * THREADS + thread] = next_scales[i];
}

void main() {
    if (!find_tile()) return;
    find_part();
    fetch_early(own_row, first_cell(0));
    fetch(0);
    for (uint step = 0; step < STEPS; step++) {
        share(step);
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
