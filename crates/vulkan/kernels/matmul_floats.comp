#version 460
// A float matrix and many tokens, without matrix units, a block a step. A thread holds DOWN by ACROSS outputs.

#include "tile.glsl"

const uint ROW_STRIDE = ROWS / DOWN, TOKEN_STRIDE = TOKENS / ACROSS, PITCH = 9;
const uint WEIGHT_ITEMS = ROWS * 8 / THREADS, INPUT_ITEMS = TOKENS * 8 / THREADS;
shared vec4 weight_tile[ROWS * PITCH], input_tile[TOKENS * PITCH];

uvec4 next_weights[WEIGHT_ITEMS];
PackedBlock next_packed;
vec4 next_inputs[INPUT_ITEMS];

void fetch(uint block) {
    uint thread = gl_LocalInvocationID.x;
    Quads planes = Quads(cell_of(matrix, own_row, block / 8));
    if (PACKED) next_packed = fetch_packed(matrix, own_row, block);
    else EACH(i, WEIGHT_ITEMS) {
        uint four = thread / ROWS * WEIGHT_ITEMS + i;
        next_weights[i] = planes.at[(block % 8 * 8 + four) * BLOCK_PLANES / 8 * STRIP];
    }
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread;
        next_inputs[i] = Vec4s(inputs).at[(tile_input_row(item / 8) * BLOCKS + block) * 8 + item % 8];
    }
}

void main() {
    if (!find_tile()) return;
    uint thread = gl_LocalInvocationID.x, row = thread % ROW_STRIDE, token = thread / ROW_STRIDE;
    precise float total[DOWN * ACROSS], partial[DOWN * ACROSS];
    EACH(at, DOWN * ACROSS) total[at] = partial[at] = 0.0;

    fetch(0);
    for (uint block = 0; block < BLOCKS; block++) {
        EACH(i, WEIGHT_ITEMS) {
            uint four = thread / ROWS * WEIGHT_ITEMS + i;
            if (PACKED) next_weights[i] = i % 2 == 0 ? raw_cell(next_packed, block, four / 2) : next_weights[i & ~1u];
            weight_tile[thread % ROWS * PITCH + four] = unpack_floats(next_weights[i], four);
        }
        EACH(i, INPUT_ITEMS) input_tile[(i * THREADS + thread) / 8 * PITCH + thread % 8] = next_inputs[i];
        barrier();
        if (block + 1 < BLOCKS) fetch(block + 1);

        float sum[DOWN * ACROSS];
        EACH(at, DOWN * ACROSS) sum[at] = 0.0;
        for (uint four = 0; four < 8; four++) EACH(j, ACROSS) EACH(i, DOWN) {
            vec4 left = weight_tile[(row + i * ROW_STRIDE) * PITCH + four];
            vec4 right = input_tile[(token + j * TOKEN_STRIDE) * PITCH + four];
            sum[j * DOWN + i] = add_products(sum[j * DOWN + i], left, right);
        }
        EACH(at, DOWN * ACROSS) partial[at] += sum[at];
        if (block % 8 == 7 || block + 1 == BLOCKS) EACH(at, DOWN * ACROSS) {
            total[at] += partial[at];
            partial[at] = 0.0;
        }
        barrier();
    }
    EACH(j, ACROSS) EACH(i, DOWN) {
        store_total(lines[token + j * TOKEN_STRIDE], first_row + row + i * ROW_STRIDE, total[j * DOWN + i]);
    }
}
