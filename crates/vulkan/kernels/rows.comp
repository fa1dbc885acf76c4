#version 460
// Everything between two matrices, in one pass: a source, then a residual sum, a norm, and the encodings that the
// next matrices take. A thread holds fours of values. With a norm, one workgroup holds the whole row.

#include "common.glsl"
#include "math.glsl"

const uint LOAD = 0, PICK = 1, GATE = 2, MIX = 3, FOLD = 4;
const bool ADD = (STAGES & 1) != 0, KEEP = (STAGES & 2) != 0, NORM = (STAGES & 4) != 0;
const bool FLOATS = (STAGES & 8) != 0, ROUNDED = (STAGES & 16) != 0, INT8 = (STAGES & 32) != 0, HALF = (STAGES & 64) != 0;

ARGUMENTS(
    float delta_scale;
    float epsilon;
    float gain;
    float inverse_width;
    Address first;   // the input; or gates; or attention's vectors
    Address second;  // the picked rows; or ups; or choices; or attention's maximums and sums
    Address tokens;  // see heads.comp
    Address base;
    Address kept;    // the row before its norm
    Address weight;
    Address floats;
    Address rounded;
    Address int8;
    Address halves;
)

const uint FOURS = WIDTH / 4;
shared float squares[NORM ? FOURS + BLOCKS : 1];
shared uint largest[THREADS];
shared int sums[THREADS];

vec4 folded(uint token, uint four) {
    const uint AHEAD = SPLIT ? 8 : 1;  // segments whose loads are in flight together
    uvec4 entry = Quads(tokens).at[token];
    uint segments = SPLIT ? entry.z / SEGMENT + 1 : 1, head = four * 4 / HEAD_SIZE;
    vec2 state = vec2(LOWEST, 0.0);
    precise vec4 vector = vec4(0.0);
    for (uint done = 0; done < segments; done += AHEAD) {
        vec2 states[AHEAD];
        vec4 vectors[AHEAD];
        EACH(i, AHEAD) {
            uint slot = entry.w + min(done + i, segments - 1);
            states[i] = Vec2s(second).at[slot * (WIDTH / HEAD_SIZE) + head];
            vectors[i] = Vec4s(first).at[slot * FOURS + four];
        }
        EACH(i, AHEAD) {
            // An empty segment changes nothing, and unlike a branch lets the exponentials overlap.
            vec2 factors = fold(state, done + i < segments ? states[i] : vec2(LOWEST, 0.0));
            vector = vector * factors.x + vectors[i] * factors.y;
        }
    }
    vector *= reciprocal(state.y);
    return settle(vector);
}

vec4 source(uint row, uint four) {
    if (SOURCE == FOLD) return folded(row, four);
    precise vec4 x = vec4(0.0);
    if (SOURCE == MIX) {
        EACH(rank, USED) x += Vec4s(first).at[(row * USED + rank) * FOURS + four] * Vec2s(second).at[row * USED + rank].y;
    } else {
        x = Vec4s(first).at[(SOURCE == PICK ? Words(second).at[row] : row) * FOURS + four];
    }
    if (SOURCE == GATE) x = vec4(silu(x.x), silu(x.y), silu(x.z), silu(x.w)) * Vec4s(second).at[row * FOURS + four];
    return x;
}

// Every thread calls this, for its barriers. Those past the row's end hold zeros.
void encode(uint row, uint four, vec4 x) {
    uint thread = gl_LocalInvocationID.x, group = row * GROUPS + four / 64;
    bool inside = four < FOURS;
    if (FLOATS && inside) Vec4sOut(floats).at[row * FOURS + four] = x;
    if (ROUNDED && inside) {
        Vec4sOut(rounded).at[row * FOURS + four] = vec4(round11(x.x), round11(x.y), round11(x.z), round11(x.w));
    }
    if (!INT8 && !HALF) return;

    uvec4 sizes = floatBitsToUint(x) & 0x7fffffffu;
    largest[thread] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    barrier();
    uint size = 0;
    EACH(i, 8) size = max(size, largest[(thread & ~7u) + i]);
    precise float scale = settle(uintBitsToFloat(size) * (1.0 / 127.0));
    if (INT8) {
        precise vec4 shifted = x * (scale == 0.0 ? 0.0 : reciprocal(scale)) + ROUNDER;
        ivec4 values = bitfieldExtract(floatBitsToInt(shifted), 0, 8);
        uvec4 bytes = (uvec4(values) & 0xffu) << uvec4(0, 8, 16, 24);
        if (inside) WordsOut(after(int8, group * INT8_GROUP_BYTES)).at[four % 64] = bytes.x | bytes.y | bytes.z | bytes.w;
        sums[thread] = values.x + values.y + values.z + values.w;
    }
    if (HALF) {
        barrier();
        largest[thread] = size;
        barrier();
        EACH(i, 8) size = max(size, largest[(thread & ~63u) + 8 * i]);
        // The group's largest value lands between 2^13 and 2^14, so none overflows and few are subnormal.
        uint exponent = clamp(size >> 23, 64, 254) - 13;
        Address at = after(halves, group * HALF_GROUP_BYTES);
        if (inside) PairsOut(at).at[four % 64] = to_halves(x * uintBitsToFloat((254 - exponent) << 23));
        if (inside && four % 64 == 0) WordsOut(at).at[HALF_SCALE * 4] = exponent << 23;
    }
    barrier();
    if (INT8 && inside && thread % 8 == 0) {
        int sum = 0;
        EACH(i, 8) sum += sums[thread + i];
        FloatsOut factors = FloatsOut(after(int8, group * INT8_GROUP_BYTES));
        factors.at[INT8_SCALES * 4 + four % 64 / 8] = scale;
        factors.at[INT8_SUMS * 4 + four % 64 / 8] = scale * float(sum);
    }
}

float row_squares() {
    barrier();
    for (uint block = gl_LocalInvocationID.x; block < BLOCKS; block += THREADS) {
        precise float sum = 0.0;
        EACH(i, 8) sum += squares[block * 8 + i];
        squares[FOURS + block] = sum;
    }
    barrier();
    if (gl_LocalInvocationID.x < GROUPS) {
        uint group = gl_LocalInvocationID.x;
        precise float sum = 0.0;
        EACH(i, 8) if (group * 8 + i < BLOCKS) sum += squares[FOURS + group * 8 + i];
        squares[group] = sum;
    }
    barrier();
    precise float sum = 0.0;
    EACH(group, GROUPS) sum += squares[group];
    return sum;
}

void main() {
    uint row = GROUP_Y, start = gl_WorkGroupID.x * ITEMS * THREADS + gl_LocalInvocationID.x;
    precise vec4 x[ITEMS];
    vec4 weights[ITEMS];
    EACH(i, ITEMS) {
        uint four = min(start + i * THREADS, FOURS - 1);
        if (NORM) weights[i] = Vec4s(weight).at[four];
        x[i] = source(row, four);
        if (ADD) x[i] = settle(Vec4s(base).at[row * FOURS + four] + x[i] * delta_scale);
    }
    EACH(i, ITEMS) {
        uint four = start + i * THREADS;
        if (four >= FOURS) x[i] = vec4(0.0);
        if (KEEP && four < FOURS) Vec4sOut(kept).at[row * FOURS + four] = x[i];
        if (NORM && four < FOURS) squares[four] = sum_of_squares(x[i]);
    }
    if (NORM) {
        float factor = norm_factor(row_squares(), vec3(epsilon, gain, inverse_width));
        EACH(i, ITEMS) x[i] = x[i] * factor * weights[i];
    }
    EACH(i, ITEMS) encode(row, start + i * THREADS, x[i]);
}
