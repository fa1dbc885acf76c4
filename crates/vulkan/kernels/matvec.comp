#version 460
// A quantized matrix and a few tokens. A workgroup takes whole strips, and a thread one row of one unit at a time.

#include "project.glsl"

const uint UNITS = ROWS / STRIP * GROUPS;
shared float partials[TOKENS * UNITS * STRIP];

void multiply(uint unit, uint lane) {
    uint row = GROUP_Y * ROWS + unit / GROUPS * STRIP + lane, group = unit % GROUPS;
    if (unit >= UNITS || row >= rows) return;
    uint blocks = WIDTH % GROUP == 0 ? 8 : BLOCKS - group * 8;
    Address cell = cell_of(matrix, row, group);
    Header header = fetch_header(cell, lane);
    Body bodies[8];
    EACH(block, 8) if (block < blocks) bodies[block] = fetch_body(cell, block);

    float partial[TOKENS];
    EACH(token, TOKENS) partial[token] = 0.0;
    EACH(block, 8) if (block < blocks) {
        Block unpacked = unpack(header, bodies[block], lane, block);
        EACH(token, TOKENS) {
            Quads x = Quads(after(inputs, (input_row(token) * GROUPS + group) * INT8_GROUP_BYTES));
            uvec4 scales = x.at[INT8_SCALES + block / 4], sums = HAS_MINIMUM ? x.at[INT8_SUMS + block / 4] : uvec4(0);
            vec2 factors = uintBitsToFloat(uvec2(scales[block % 4], sums[block % 4]));
            partial[token] = add_block(partial[token], unpacked, x.at[2 * block], x.at[2 * block + 1], factors);
        }
    }
    EACH(token, TOKENS) partials[(token * UNITS + unit) * STRIP + lane] = partial[token];
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    find_matrix();
    for (uint item = 0; item < ITEMS; item++) multiply(item * (THREADS / STRIP) + thread / STRIP, thread % STRIP);
    barrier();

    for (uint at = thread; at < TOKENS * ROWS; at += THREADS) {
        uint token = at / ROWS, row = at % ROWS;
        precise float total = 0.0;
        EACH(group, GROUPS) total += partials[(token * UNITS + row / STRIP * GROUPS + group) * STRIP + row % STRIP];
        store(token, GROUP_Y * ROWS + row, total);
    }
}
