// The mirror of `outcore_ops::page`. A side's `bits` are those of a value, and so the bytes of a cell.

const uint PLANES = HEAD_SIZE / 8, SCALE_BYTES = (HEAD_SIZE + 63) / 64 * PAGE * 4;
const uint KEY_BYTES = PLANES * PAGE * KEY_BITS + (KEY_BITS < 16 ? SCALE_BYTES : 0);
const uint VALUE_SIZE = LATENT > 0 ? LATENT : HEAD_SIZE, VALUE_START = LATENT > 0 ? 0 : KEY_BYTES;
const uint HEAD_BYTES = VALUE_START + PLANES * PAGE * VALUE_BITS + (VALUE_BITS < 16 ? SCALE_BYTES : 0);

// A layer's part of a page, from an entry of a table. Its low bit marks a row of the KV staging buffers, which hold
// this layer alone.
Address layer_part(Address entry, uint layer_offset, Address kv_staging) {
    bool staged = (entry.x & 1) != 0;
    return after(staged ? kv_staging : entry, staged ? entry.y * KV_HEADS * HEAD_BYTES : layer_offset);
}

Address scales_of(Address side, uint bits) { return after(side, PLANES * PAGE * bits); }

// A cell as it is stored. A quantized one has its pair of scales in z.
uvec4 fetch_cell(Address side, uint bits, uint plane, uint position) {
    uint at = LISTS > 0 ? plane : plane * PAGE + position;  // a line has one position
    if (bits == 16) return Quads(side).at[at];
    uint scales = Words(scales_of(side, bits)).at[plane / 8 * PAGE + position];
    return bits == 8 ? uvec4(Pairs(side).at[at], scales, 0) : uvec4(Words(side).at[at], 0, scales, 0);
}

float cell_scale(uint scales, uint plane) { return from_half(scales >> plane / 4 % 2 * 16); }

// The first or the last four values of a cell.
vec4 cell_values(uvec4 cell, uint bits, uint plane, uint four) {
    if (bits == 16) return vec4(from_halves(cell[2 * four]), from_halves(cell[2 * four + 1]));
    int word = int(bits == 8 ? cell[four] : cell.x >> 16 * four), size = int(bits);
    ivec4 levels = ivec4(word) << 32 - size - ivec4(0, 1, 2, 3) * size >> 32 - size;
    return vec4(levels) * cell_scale(cell.z, plane);
}
