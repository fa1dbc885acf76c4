#version 460
// A float matrix and many tokens, without matrix units, a block a step. A thread holds DOWN by ACROSS outputs, in
// squares of four by four. The tiles have a line for each input, so that one load serves four rows or tokens.

#include "tile.glsl"

const uint WEIGHT_ITEMS = ROWS * 8 / THREADS, INPUT_ITEMS = TOKENS * 8 / THREADS, OUTPUTS = DOWN * ACROSS;
shared vec4 weight_tile[BLOCK * ROWS / 4], input_tile[BLOCK * TOKENS / 4 + 8];

uvec4 next_weights[WEIGHT_ITEMS];
PackedBlock next_packed;
vec4 next_inputs[INPUT_ITEMS];
uint input_starts[INPUT_ITEMS];  // in fours

// A quad after each four lines keeps the threads that bring one token out of each other's banks.
uint input_line(uint four, uint i) { return four * (TOKENS + 1) + i * (TOKENS / 4); }

void fetch(uint block) {
    uint first_plane = (block % 8 * 8 + gl_LocalInvocationID.x / ROWS * WEIGHT_ITEMS) * BLOCK_PLANES / 8;
    Quads planes = Quads(after(cell_of(matrix, own_row, block / 8), first_plane * STRIP * 16));
    if (PACKED) next_packed = fetch_packed(matrix, own_row, block);
    else EACH(i, WEIGHT_ITEMS) next_weights[i] = planes.at[i * BLOCK_PLANES / 8 * STRIP];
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
        uint token = i * (THREADS / 8) + thread / 8;
        input_tile[input_line(thread % 8, k) + token / 4][token % 4] = next_inputs[i][k];
    }
}

void main() {
    if (!find_tile()) return;
    uint thread = gl_LocalInvocationID.x, row = thread_row(), token = thread_token();
    EACH(i, INPUT_ITEMS) input_starts[i] = tile_input_row(i * (THREADS / 8) + thread / 8) * BLOCKS * 8 + thread % 8;
    precise float partial[OUTPUTS], sum[OUTPUTS];
    // Totals change once a group. An index that no compiler knows to be zero leaves their registers to the rest.
    precise vec4 totals[OUTPUTS / 4];
    uint zero = OUTPUTS > 32 ? rows >> 31 : 0;
    EACH(at, OUTPUTS / 4) totals[at + zero] = vec4(0.0);

    fetch(0);
    [[dont_unroll]] for (uint first = 0; first < BLOCKS; first += 8) {
        EACH(at, OUTPUTS) partial[at] = 0.0;
        [[dont_unroll]] for (uint block = first; block < min(first + 8, BLOCKS); block++) {
            share(block);
            barrier();
            if (block + 1 < BLOCKS) fetch(block + 1);
            EACH(at, OUTPUTS) sum[at] = 0.0;
            EACH(k, BLOCK) {
                vec4 left[DOWN / 4], right[ACROSS / 4];
                EACH(i, DOWN / 4) left[i] = weight_tile[k * (ROWS / 4) + i * ROW_STRIDE + row];
                EACH(j, ACROSS / 4) right[j] = input_tile[input_line(k / 4, k % 4) + j * TOKEN_STRIDE + token];
                // Back and forth, so that each product has an operand of the one before.
                EACH(j, ACROSS) EACH(at, DOWN) {
                    uint i = j % 2 == 0 ? at : DOWN - 1 - at;
                    sum[j * DOWN + i] = add_product(sum[j * DOWN + i], left[i / 4][i % 4], right[j / 4][j % 4]);
                }
            }
            EACH(at, OUTPUTS) partial[at] += sum[at];
            barrier();
        }
        EACH(at, OUTPUTS / 4) totals[at + zero] += vec4(partial[4 * at], partial[4 * at + 1], partial[4 * at + 2], partial[4 * at + 3]);
    }
    EACH(j, ACROSS) EACH(i, DOWN) {
        float line = lines[(j / 4 * TOKEN_STRIDE + token) * 4 + j % 4];
        store_total(line, first_row + (i / 4 * ROW_STRIDE + row) * 4 + i % 4, totals[(j * DOWN + i) / 4 + zero][i % 4]);
    }
}
