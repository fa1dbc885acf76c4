#version 460
// A quantized matrix and a few tokens. A workgroup takes whole strips, and a thread one row of one unit at a time.
//
// With one token and one item, the input can come through shared memory while the weights are on their way: either as
// it is, with COPY_INPUT, or from the row op before, which each workgroup then repeats to save a dispatch group.

#include "row_op_arguments.glsl"
#include "matmul_arguments.glsl"
#define KEEP_INT8
#include "row_op.glsl"

const uint UNITS = ROWS / STRIP * GROUPS, GROUP_QUADS = INT8_GROUP_BYTES / 16;
const bool SHARED_INPUT = HAS_ROW_OP || COPY_INPUT;
shared float partials[TOKENS * UNITS * STRIP];

uvec4 input_quad(uint token, uint group, uint quad) {
    if (SHARED_INPUT) return kept_int8[group * GROUP_QUADS + quad];
    return Quads(after(inputs, (input_row(token) * GROUPS + group) * INT8_GROUP_BYTES)).at[quad];
}

void share_input() {
    uint thread = gl_LocalInvocationID.x;
    if (HAS_ROW_OP) run_row_op(input_row(0), thread, row_op.writes != 0 && GROUP_Y == 0 && gl_WorkGroupID.x % SHARING == 0);
    if (COPY_INPUT) EACH(i, (GROUPS * GROUP_QUADS + THREADS - 1) / THREADS) {
        uint quad = i * THREADS + thread;
        if (quad < GROUPS * GROUP_QUADS) kept_int8[quad] = Quads(inputs).at[input_row(0) * GROUPS * GROUP_QUADS + quad];
    }
}

// Units and rows past the end repeat the last.
void multiply(uint unit, uint lane, bool first) {
    uint row = min(first_row + unit / GROUPS * STRIP, (rows - 1) / STRIP * STRIP) + lane, group = unit % GROUPS;
    uint blocks = WIDTH % GROUP == 0 ? 8 : BLOCKS - group * 8;
    Address cell = cell_of(matrix, row, group);
    Header header = fetch_header(cell, lane, group);
    Body bodies[8];
    EACH(block, 8) if (block < blocks && !(PAIRED && block % 2 == 1)) bodies[block] = fetch_body(cell, block);
    if (SHARED_INPUT) share_input();
    if (first) share_table();
    // Without shared input, this still keeps a compiler from moving each load down to its use.
    if (TOKENS == 1 || SHARED_TABLE) barrier();

    float partial[TOKENS];
    EACH(token, TOKENS) partial[token] = 0.0;
    EACH(block, 8) if (block < blocks) {
        Block unpacked = unpack(header, bodies[block & ~uint(PAIRED)], lane, block);
        EACH(token, TOKENS) {
            uint scale = input_quad(token, group, INT8_SCALES + block / 4)[block % 4];
            uint sum = MINIMUMS == 1 ? input_quad(token, group, INT8_SUMS + block / 4)[block % 4] : 0;
            uvec4 low = input_quad(token, group, 2 * block), high = input_quad(token, group, 2 * block + 1);
            vec2 sums = MINIMUMS == 2 ? vec2(sum16(low), sum16(high)) : vec2(uintBitsToFloat(sum));
            partial[token] = add_block(partial[token], unpacked, low, high, vec3(uintBitsToFloat(scale), sums));
        }
    }
    if (unit < UNITS) EACH(token, TOKENS) partials[(token * UNITS + unit) * STRIP + lane] = partial[token];
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    if (!find_matrix()) return;
    for (uint item = 0; item < ITEMS; item++) {
        multiply(min(item * (THREADS / STRIP) + thread / STRIP, UNITS), thread % STRIP, item == 0);
    }
    barrier();

    for (uint at = thread; at < TOKENS * ROWS; at += THREADS) {
        uint token = at / ROWS, row = at % ROWS;
        precise float total = 0.0;
        EACH(group, GROUPS) total += partials[(token * UNITS + row / STRIP * GROUPS + group) * STRIP + row % STRIP];
        store(token, first_row + row, total);
    }
}
