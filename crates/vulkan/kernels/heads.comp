#version 460
// Norms and rotates a token's queries and keys, and puts its keys and values in their page. A thread takes a cell.

#include "common.glsl"
#include "math.glsl"
#include "page.glsl"

const bool QUERY_NORM = (FLAGS & 1) != 0, KEY_NORM = (FLAGS & 2) != 0, VALUE_NORM = (FLAGS & 4) != 0;
const bool APPENDS = (FLAGS & 8) != 0;
const bool QUERY_GAIN = (FLAGS & 16) != 0;  // the queries' rotations follow the keys'
const bool QUANTIZES = KEY_BITS < 16 || VALUE_BITS < 16;

ARGUMENTS(
    uint layer_offset;
    uint rotation_bytes;  // for each token
    float inverse_size;
    vec2 query_norm;  // epsilon and gain
    vec2 key_norm;
    vec2 value_norm;
    Address queries;
    Address keys;
    Address values;        // or with a LATENT, which is in `keys`, the key's rotary part
    Address query_weight;  // or with a LATENT, which has no norms, the queries' rotary parts
    Address key_weight;
    Address value_weight;
    Address rotations;
    Address tokens;  // for each: its page's address, its position, and its first slot of attention's results
    Address prepared;
    Address kv_staging;
)

shared float squares[THREADS * 2];  // THREADS is a multiple of PLANES
shared uint extremes[QUANTIZES ? THREADS : 1];

// The scale of the block whose cells these four threads hold, as `KvType::quantize` defines it.
uint block_scale(uint first, uint bits) {
    uint extreme = max(max(extremes[first], extremes[first + 1]), max(extremes[first + 2], extremes[first + 3]));
    precise float level = from_half(extreme >> 1) * (bits == 4 ? 0.125 : 1.0 / 127.0);
    if (bits == 8) return min(to_half(level) + 0x7fu & ~0x7fu, 0x6000u);
    return min(to_half(level) + 4u & ~7u, 0x6ff8u) | (~extreme & 1u) << 15;
}

void store_quantized(Address side, uint bits, uvec4 cell, uint plane, uint position) {
    uint thread = gl_LocalInvocationID.x, scale = block_scale(thread & ~3u, bits);
    float inverse = (scale & 0x7fffu) == 0 ? 0.0 : reciprocal(from_half(scale & 0x7fffu));
    uvec2 words = uvec2(0);
    EACH(i, 8) {
        precise float shifted = from_half(cell[i / 2] >> i % 2 * 16) * (scale < 0x8000u ? inverse : -inverse) + ROUNDER;
        int level = clamp(floatBitsToInt(shifted) - floatBitsToInt(ROUNDER), bits == 4 ? -8 : -127, bits == 4 ? 7 : 127);
        uint field = uint(level) & (1u << bits) - 1;
        words |= i * bits < 32 ? uvec2(field << i * bits % 32, 0) : uvec2(0, field << i * bits % 32);
    }
    if (bits == 8) PairsOut(side).at[plane * PAGE + position] = words;
    else WordsOut(side).at[plane * PAGE + position] = words.x;
    if (plane % 8 != 0) return;
    if (plane + 4 < PLANES) scale |= block_scale(thread + 4, bits) << 16;
    WordsOut(scales_of(side, bits)).at[plane / 8 * PAGE + position] = scale;
}

void main() {
    uint thread = gl_LocalInvocationID.x, token = GROUP_Y, plane = thread % PLANES;
    // Over query, key and value heads. Threads past the end repeat the last, and store nothing.
    uint wanted = (gl_WorkGroupID.x * THREADS + thread) / PLANES, index = min(wanted, HEADS + (APPENDS ? (LATENT > 0 ? 1 : 2) * KV_HEADS : 0) - 1);
    bool query = index < HEADS, value = index >= HEADS + KV_HEADS, normed = query ? QUERY_NORM : value ? VALUE_NORM : KEY_NORM;
    uint head = query ? index : (index - HEADS) % KV_HEADS, line = token * (query ? HEADS : KV_HEADS) + head;
    Vec4s projected = Vec4s(after(query ? queries : value ? values : keys, line * VALUE_SIZE * 4));
    // A latent and its rotary part come from separate rows. `own_plane` counts within the part.
    bool rotary = LATENT > 0 && plane >= LATENT / 8;
    uint own_plane = rotary ? plane - LATENT / 8 : plane;
    if (rotary) projected = Vec4s(after(query ? query_weight : values, line * TURNED * 4));
    Vec4s weight = Vec4s(query ? query_weight : value ? value_weight : key_weight);
    Vec4s turns = Vec4s(after(rotations, token * rotation_bytes + (QUERY_GAIN && query ? TURNED * 4 : 0)));
    uvec4 entry = Quads(tokens).at[token];

    const uint TURNED_PLANES = TURNED / 8;
    uint opposite = (own_plane + TURNED_PLANES / 2) % TURNED_PLANES;
    precise vec4 own[2], other[2];
    vec4 own_weight[2], other_weight[2], cosines[2], sines[2];
    EACH(i, 2) {
        own[i] = projected.at[2 * own_plane + i];
        other[i] = HALVES ? projected.at[2 * opposite + i] : own[i].yxwz;
        if (normed) {
            own_weight[i] = weight.at[2 * plane + i];
            other_weight[i] = HALVES ? weight.at[2 * opposite + i] : own_weight[i].yxwz;
        }
        if (HALVES) {
            uint at = own_plane % (TURNED_PLANES / 2) * 4 + 2 * i;
            vec4 a = turns.at[at], b = turns.at[at + 1];
            cosines[i] = vec4(a.xz, b.xz);
            sines[i] = own_plane < TURNED_PLANES / 2 ? -vec4(a.yw, b.yw) : vec4(a.yw, b.yw);
        } else {
            vec4 a = turns.at[own_plane % TURNED_PLANES * 2 + i];
            cosines[i] = a.xxzz;
            sines[i] = vec4(-a.y, a.y, -a.w, a.w);
        }
    }
    if (QUERY_NORM || KEY_NORM || VALUE_NORM) {
        EACH(i, 2) squares[2 * thread + i] = sum_of_squares(own[i]);
        barrier();
        precise float total = 0.0, group = 0.0;
        EACH(block, (HEAD_SIZE + BLOCK - 1) / BLOCK) {
            precise float sum = 0.0;
            EACH(i, 8) if (block * 8 + i < 2 * PLANES) sum += squares[2 * (thread - plane) + block * 8 + i];
            group += sum;
            if (block % 8 != 7) continue;
            total += group;
            group = 0.0;
        }
        total += group;
        float factor = norm_factor(total, vec3(query ? query_norm : value ? value_norm : key_norm, inverse_size));
        if (normed) EACH(i, 2) {
            own[i] = own[i] * factor * own_weight[i];
            other[i] = other[i] * factor * other_weight[i];
        }
    }
    if (LATENT > 0 ? rotary : !value && plane < TURNED_PLANES) EACH(i, 2) own[i] = own[i] * cosines[i] + other[i] * sines[i];

    uvec4 cell = uvec4(to_halves(own[0]), to_halves(own[1]));
    if (QUANTIZES) {
        // Sizes, with their signs below them.
        uvec4 low = (cell & 0x7fffu) << 1 | cell >> 15 & 1u, high = cell >> 15 & 0xfffeu | cell >> 31, both = max(low, high);
        extremes[thread] = max(max(both.x, both.y), max(both.z, both.w));
        barrier();
    }
    if (wanted != index) return;
    if (query) {
        QuadsOut(prepared).at[line * PLANES + plane] = cell;
    } else {
        Address side = after(layer_part(entry.xy, layer_offset, kv_staging), head * HEAD_BYTES + (value ? KEY_BYTES : 0));
        uint bits = value ? VALUE_BITS : KEY_BITS;
        if (QUANTIZES && bits < 16) store_quantized(side, bits, cell, plane, entry.z % PAGE);
        else QuadsOut(side).at[plane * PAGE + entry.z % PAGE] = cell;
    }
}
