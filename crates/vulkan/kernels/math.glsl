// The mirror of `outcore_ops::scalar::math`, operation for operation.

const float TINY = 8.673617379884035e-19, ROUNDER = 12582912.0, LOWEST = -1.0e38;

float settle(float x) { return abs(x) < TINY ? 0.0 : x; }
vec4 settle(vec4 x) { return vec4(settle(x.x), settle(x.y), settle(x.z), settle(x.w)); }

float round11(float x) { return uintBitsToFloat((floatBitsToUint(settle(x)) + 0x1000u) & ~0x1fffu); }

uint to_half(float x) {
    float size = min(abs(x), 65504.0);
    precise float shifted = size + 0.5;  // leaves a subnormal's bits at the bottom
    uint bits = floatBitsToUint(size);
    uint normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
    return (size < 6.103515625e-5 ? floatBitsToUint(shifted) - 0x3f000000u : normal) | (floatBitsToUint(x) >> 16 & 0x8000u);
}

uvec2 to_halves(vec4 x) { return uvec2(to_half(x.x) | to_half(x.y) << 16, to_half(x.z) | to_half(x.w) << 16); }

// Reads the low 16 bits.
float from_half(uint bits) {
    if (HARDWARE_HALF) return unpackHalf2x16(bits).x;
    uint size = bits & 0x7fffu, bias = size < 0x7c00u ? 112u : 224u;
    uint wide = size < 0x400u ? floatBitsToUint(float(size) * 5.9604644775390625e-8) : (size << 13) + (bias << 23);
    return uintBitsToFloat(wide | (bits & 0x8000u) << 16);
}

vec2 from_halves(uint bits) { return HARDWARE_HALF ? unpackHalf2x16(bits) : vec2(from_half(bits), from_half(bits >> 16)); }

float exponential(float x) {
    precise float shifted = x * 1.44269504088896 + ROUNDER;
    precise float n = shifted - ROUNDER;
    precise float r = (x - n * 0.693359375) + n * 2.1219444e-4;
    precise float series =
        (((((1.3888889e-3 * r + 8.333334e-3) * r + 4.1666668e-2) * r + 0.16666667) * r + 0.5) * r + 1.0) * r + 1.0;
    return x >= -40.0 ? uintBitsToFloat(floatBitsToUint(series) + (floatBitsToUint(shifted) << 23)) : 0.0;
}

float reciprocal(float x) {
    precise float y = uintBitsToFloat(0x7ef311c7u - floatBitsToUint(x));
    EACH(i, 3) y = y * (2.0 - x * y);
    return y;
}

float reciprocal_root(float x) {
    precise float y = uintBitsToFloat(0x5f375a86u - (floatBitsToUint(x) >> 1));
    EACH(i, 3) y = y * (1.5 - 0.5 * x * y * y);
    return y;
}

float sigmoid(float x) {
    precise float sum = 1.0 + exponential(x < -40.0 ? 40.0 : -x);
    return reciprocal(sum);
}

float silu(float x) {
    precise float result = x * sigmoid(x);
    return result;
}

float softplus(float x) {
    float small = exponential(-abs(x));
    precise float sum = 2.0 + small;
    precise float z = small * reciprocal(sum), square = z * z;
    precise float series = (((0.15384616 * square + 0.18181819) * square + 0.22222222) * square + 0.2857143) * square + 0.4;
    precise float result = (x > 0.0 ? x : 0.0) + z * ((series * square + 0.6666667) * square + 2.0);
    return result;
}

const uint SILU = 0, GELU = 1, SIGMOID = 2, IDENTITY = 3, CLAMPED_SILU = 4, RELU = 5, SOFTPLUS = 6, LIMITED_SILU = 7;

// LIMITED_SILU's limit has been applied.
float glu(float gate, float up) {
    precise float x = gate, y = up, inner = gate;
    if (ACTIVATION == RELU || ACTIVATION == SOFTPLUS) {
        precise float product = (ACTIVATION == RELU ? x : softplus(x)) * y;
        return ACTIVATION == SOFTPLUS ? product : x > 0.0 ? settle(product) : 0.0;
    }
    if (ACTIVATION == GELU) inner = x * (1.595769 + 0.071354814 * (x * x));
    if (ACTIVATION == CLAMPED_SILU) {
        x = gate > 7.0 ? 7.0 : gate;
        y = clamp(up, -7.0, 7.0) + 1.0;
        inner = x * 1.702;
    }
    precise float result = (ACTIVATION == IDENTITY ? x : ACTIVATION == SIGMOID ? sigmoid(x) : x * sigmoid(inner)) * y;
    return result;
}

float capped(float x, float limit) {
    precise float inner = x * (2.0 * reciprocal(limit));
    precise float result = (2.0 * sigmoid(inner) - 1.0) * limit;
    return result;
}

float sum_by_pairs(vec4 four) {
    precise float sum = (four.x + four.y) + (four.z + four.w);
    return sum;
}

float sum_of_squares(vec4 x) {
    precise float sum = x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    return sum;
}

// `norm` is the epsilon, the gain, and one over the width.
float norm_factor(float squares, vec3 norm) {
    precise float factor = reciprocal_root(squares * norm.z + norm.x) * norm.y;
    return factor;
}

// Folds a segment's maximum and sum into `state`. Returns the factors of the old vector and of the segment's.
vec2 fold(inout vec2 state, vec2 segment) {
    // One of the two factors is always e^0.
    bool higher = segment.x > state.x;
    precise float gap = higher ? state.x - segment.x : segment.x - state.x;
    float factor = exponential(gap);
    vec2 factors = higher ? vec2(factor, 1.0) : vec2(1.0, factor);
    precise float sum = state.y * factors.x + segment.y * factors.y;
    state = vec2(higher ? segment.x : state.x, sum);
    return factors;
}
