// The arithmetic of attention on float matrix units, which gives a row the same bits in both of its kernels.
//
// A segment's weights are summed by fours. Fours that are 8 apart add up in order, and those 8 sums by pairs.

#extension GL_KHR_shader_subgroup_shuffle : require
#include "units.glsl"
#include "attention.glsl"

// A patch is 16 positions by 16 dimensions: 32 consecutive quads of a page.
const uint PATCHES = HEAD_SIZE / 16, WIDE = 16 / N, DEEP = 16 / K;

// For each row. A result is that of `row_result`, or -1.
shared float old_factors[ROWS], new_factors[ROWS], results[ROWS], iota[16];

// A barrier must follow.
void find_results(uint thread) {
    if (thread < ROWS) results[thread] = row_lives(thread) ? float(row_result(thread)) : -1.0;
    if (thread < 16) iota[thread] = float(thread);
}

uvec4 as_halves(uvec4 cell, uint bits, uint plane) {
    if (bits == 16) return cell;
    vec4 low = cell_values(cell, bits, plane, 0), high = cell_values(cell, bits, plane, 1);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

// A position that was never written may hold a NaN, which a weight of zero would not cancel.
uvec4 value_halves(uvec4 cell, uint plane, uint position) {
    return position <= last_position ? as_halves(cell, VALUE_BITS, plane) : uvec4(0);
}

bool sees_all(ivec2 seen) { return seen.x <= 0 && seen.y >= int(SEGMENT); }

vec4 masked(vec4 scores, uint four, ivec2 seen) {
    ivec4 positions = 4 * int(four) + ivec4(0, 1, 2, 3);
    return mix(mix(vec4(LOWEST), scores, lessThan(positions, seen.yyyy)), vec4(LOWEST), lessThan(positions, seen.xxxx));
}

// Returns four weights as halves, and adds them to `sum`.
uvec2 weigh(vec4 scores, float maximum, ivec2 seen, inout float sum) {
    precise vec4 gap = (scores - (seen.y > 0 && seen.x < int(SEGMENT) ? maximum : 0.0)) * 1.44269504;
    vec4 weights = exp2(gap);
    precise float next = sum + ((weights.x + weights.y) + (weights.z + weights.w));
    sum = next;
    return uvec2(packHalf2x16(weights.xy), packHalf2x16(weights.zw));
}

// Leaves the factors for `fold_fragment`.
void fold_row(inout vec2 state, vec2 segment, uint row, bool writes) {
    vec2 factors = fold(state, segment);
    if (writes) {
        old_factors[row] = factors.x;
        new_factors[row] = factors.y;
    }
}

void fold_fragment(inout Fragment(float) total, Fragment(float) sum, Fragment(float) old_factor, Fragment(float) new_factor) {
    EACH(e, total.length()) {
        precise float next = total[e] * old_factor[e] + sum[e] * new_factor[e];
        total[e] = next;
    }
}

// These two store the live rows' results, or load them.
void carry_state(inout vec2 state, uint row, bool loads, bool writes, uint further) {
    if (results[row] < 0.0) return;
    if (loads) state = Vec2s(states).at[uint(results[row])];
    else if (writes) Vec2sOut(states).at[uint(results[row]) + further] = state;
}

void carry_fragment(inout Fragment(float) total, uint row, uint dimension, bool loads, uint further) {
    Fragment(float) result, column;
    LOAD_FOR_ROWS(result, results, row);
    LOAD_FOR_COLUMNS(column, iota, 0);
    EACH(e, result.length()) if (result[e] >= 0.0) {
        uint at = (uint(result[e]) + further) * HEAD_SIZE + dimension + uint(column[e]);
        if (loads) total[e] = Floats(vectors).at[at];
        else FloatsOut(vectors).at[at] = total[e];
    }
}
