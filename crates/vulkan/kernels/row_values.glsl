// Reads one row of a matrix as floats.

#undef INTEGER_DOT
#include "common.glsl"
#include "math.glsl"
#include "weights.glsl"

vec4 signed_bytes(uint word) { return vec4(ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24); }

void read_block(Address matrix, uint row, uint block, out vec4 values[8]) {
    uint group = block / 8, own = block % 8;
    Address cell = cell_of(matrix, row, group);
    if (KIND == F32 || KIND == F16 || KIND == BF16) {
        EACH(four, 8) values[four] = unpack_floats(Quads(cell).at[(plane_of(own) + four * BLOCK_PLANES / 8) * STRIP], four);
        return;
    }
    Block unpacked = unpack(fetch_header(cell, row, group), fetch_body(cell, own), row % STRIP, own);
    vec2 scales = vec2(unpacked.scale), minimums = vec2(0.0);
    if (KIND == NVFP4) scales *= unpacked.minimums;
    else if (HAS_HALVES) scales *= vec2(unpacked.halves);
    if (MINIMUMS == 1) minimums = unpacked.minimums.xx;
    if (MINIMUMS == 2) minimums = unpacked.minimums;
    EACH(word, 4) {
        vec4 low = signed_bytes(unpacked.low[word]), high = signed_bytes(unpacked.high[word]);
        if (DIGITS > 1) {
            low += (signed_bytes(unpacked.third_low[word]) * 256.0 + signed_bytes(unpacked.second_low[word])) * 256.0;
            high += (signed_bytes(unpacked.third_high[word]) * 256.0 + signed_bytes(unpacked.second_high[word])) * 256.0;
        }
        values[word] = low * scales.x - minimums.x;
        values[4 + word] = high * scales.y - minimums.y;
    }
}
