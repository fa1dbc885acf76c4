#version 460
// A float matrix and a few tokens. A workgroup takes one strip, and a thread one row of one block at a time.

#include "matmul_arguments.glsl"

const uint ROUND = THREADS / STRIP;  // blocks: whole groups
shared float sums[TOKENS * THREADS];

void main() {
    uint thread = gl_LocalInvocationID.x, lane = thread % STRIP;
    if (!find_matrix()) return;
    uint row = first_row + lane;
    precise float total = 0.0;
    uint start = SPLIT ? gl_WorkGroupID.z * ROUND : 0;
    for (uint first = start; first < (SPLIT ? start + ROUND : BLOCKS); first += ROUND) {
        uint block = first + thread / STRIP;
        float sum[TOKENS];
        EACH(token, TOKENS) sum[token] = 0.0;
        if (block < BLOCKS) {
            Quads planes = Quads(after(cell_of(matrix, row, block / 8), block % 8 * BLOCK_PLANES * STRIP * 16));
            PackedBlock stored;
            if (PACKED) stored = fetch_packed(matrix, row, block);
            uvec4 cell;
            EACH(four, 8) {
                if (!PACKED) cell = planes.at[four * BLOCK_PLANES / 8 * STRIP];
                else if (four % 2 == 0) cell = raw_cell(stored, block, four / 2);
                vec4 weights = unpack_floats(cell, four);
                EACH(token, TOKENS) {
                    Vec4s x = Vec4s(after(inputs, (input_row(token) * BLOCKS + block) * BLOCK * 4));
                    sum[token] = add_products(sum[token], weights, x.at[four]);
                }
            }
        }
        barrier();
        EACH(token, TOKENS) sums[token * THREADS + thread] = sum[token];
        barrier();

        // Blocks past the end add zero, which changes nothing.
        if (thread < TOKENS * STRIP) EACH(group, ROUND / 8) {
            precise float partial = 0.0;
            EACH(i, 8) partial += sums[thread / STRIP * THREADS + (group * 8 + i) * STRIP + lane];
            total += partial;
            if (SPLIT) store_group(thread / STRIP, row, first / 8 + group, partial);
        }
    }
    if (!SPLIT && thread < TOKENS * STRIP) store(thread / STRIP, row, total);
}
