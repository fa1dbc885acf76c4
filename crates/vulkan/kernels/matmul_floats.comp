#version 460
// A float matrix and many tokens, without matrix units, a block a step. A thread holds DOWN by ACROSS outputs, in
// squares of four by four. The tiles have a line for each input, so that one load serves four rows or tokens.

#include "tile.glsl"

const uint WEIGHT_ITEMS = ROWS * 8 / THREADS, INPUT_ITEMS = TOKENS * 8 / THREADS;
shared vec4 weight_tile[BLOCK * ROWS / 4], input_tile[BLOCK * TOKENS / 4 + 8];

uvec4 next_weights[WEIGHT_ITEMS];
PackedBlock next_packed;
vec4 next_inputs[INPUT_ITEMS];
uint input_starts[INPUT_ITEMS];  // in fours

// A quad after each four lines keeps the threads that bring one token out of each other's banks.
uint input_line(uint four, uint i) { return four * (TOKENS + 1) + i * (TOKENS / 4); }

void fetch(uint block) {
    Quads planes = Quads(cell_of(matrix, own_row, block / 8));
    if (PACKED) next_packed = fetch_packed(matrix, own_row, block);
    else EACH(i, WEIGHT_ITEMS) {
        uint four = gl_LocalInvocationID.x / ROWS * WEIGHT_ITEMS + i;
        next_weights[i] = planes.at[(block % 8 * 8 + four) * BLOCK_PLANES / 8 * STRIP];
    }
    EACH(i, INPUT_ITEMS) next_inputs[i] = Vec4s(inputs).at[input_starts[i] + block * 8];
}

void share(uint block) {
    uint thread = gl_LocalInvocationID.x;
    EACH(i, WEIGHT_ITEMS) {
        uint four = thread / ROWS * WEIGHT_ITEMS + i;
        if (PACKED && i % 2 == 0) next_weights[i] = raw_cell(next_packed, block, four / 2);
        vec4 values = unpack_floats(next_weights[KIND == F32 ? i : i & ~1u], i);
        EACH(k, 4) weight_tile[(4 * four + k) * (ROWS / 4) + thread % ROWS / 4][thread % 4] = values[k];
    }
    EACH(i, INPUT_ITEMS) EACH(k, 4) {
        uint token = (i * THREADS + thread) / 8;
        input_tile[input_line(thread % 8, k) + token / 4][token % 4] = next_inputs[i][k];
    }
}

void main() {
    if (!find_tile()) return;
    uint thread = gl_LocalInvocationID.x, row = thread_row(), token = thread_token();
    EACH(i, INPUT_ITEMS) input_starts[i] = tile_input_row((i * THREADS + thread) / 8) * BLOCKS * 8 + thread % 8;
    precise float total[DOWN * ACROSS], partial[DOWN * ACROSS], sum[DOWN * ACROSS];
    EACH(at, DOWN * ACROSS) total[at] = 0.0;

    fetch(0);
    [[dont_unroll]] for (uint first = 0; first < BLOCKS; first += 8) {
        EACH(at, DOWN * ACROSS) partial[at] = 0.0;
        [[dont_unroll]] for (uint block = first; block < min(first + 8, BLOCKS); block++) {
            share(block);
            barrier();
            if (block + 1 < BLOCKS) fetch(block + 1);
            EACH(at, DOWN * ACROSS) sum[at] = 0.0;
            EACH(k, BLOCK) {
                vec4 left[DOWN / 4], right[ACROSS / 4];
                EACH(i, DOWN / 4) left[i] = weight_tile[k * (ROWS / 4) + i * ROW_STRIDE + row];
                EACH(j, ACROSS / 4) right[j] = input_tile[input_line(k / 4, k % 4) + j * TOKEN_STRIDE + token];
                EACH(j, ACROSS) EACH(i, DOWN) sum[j * DOWN + i] = add_product(sum[j * DOWN + i], left[i / 4][i % 4], right[j / 4][j % 4]);
            }
            EACH(at, DOWN * ACROSS) partial[at] += sum[at];
            barrier();
        }
        EACH(at, DOWN * ACROSS) total[at] += partial[at];
    }
    EACH(j, ACROSS) EACH(i, DOWN) {
        float line = lines[(j / 4 * TOKEN_STRIDE + token) * 4 + j % 4];
        store_total(line, first_row + (i / 4 * ROW_STRIDE + row) * 4 + i % 4, total[j * DOWN + i]);
    }
}
