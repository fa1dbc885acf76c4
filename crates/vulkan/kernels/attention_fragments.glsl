// The arithmetic of attention on float matrix units, which gives a row the same bits in all of its kernels.
//
// A segment's weights are summed thus: those that are 32 apart in order, then those 16 apart, and the 16 sums by pairs.

#extension GL_KHR_shader_subgroup_shuffle : require
#include "units.glsl"
#include "attention.glsl"

// A patch is 16 positions by 16 dimensions: 32 consecutive quads of a page.
const uint PATCHES = HEAD_SIZE / 16, VALUE_PATCHES = VALUE_SIZE / 16, WIDE = 16 / N, DEEP = 16 / K;

// For counts up to 12. NVIDIA's compiler leaves long loops rolled whatever it is told, and their arrays then leave the
// registers, which costs up to five sixths of the speed.
#ifdef ROLLED
#define CALL_FOR(count, function) EACH(index, count) function(index)
#else
#define CALL_IF(count, function, index) if (index < (count)) function(index)
#define CALL_FOUR(c, f, i) CALL_IF(c, f, i); CALL_IF(c, f, i + 1); CALL_IF(c, f, i + 2); CALL_IF(c, f, i + 3)
#define CALL_FOR(count, function) CALL_FOUR(count, function, 0); CALL_FOUR(count, function, 4); CALL_FOUR(count, function, 8)
#endif

// For each row. A result is that of `row_result`, or -1.
shared float results[ROWS], iota[16];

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

// What a row's scores are measured from. Those of a row that sees none of the segment are all the lowest.
float origin_of(float maximum, ivec2 seen) { return seen.y > 0 && seen.x < int(SEGMENT) ? maximum : 0.0; }

float weight_of(float score, float origin) {
    precise float gap = (score - origin) * 1.44269504;
    return exp2(gap);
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
        uint at = (uint(result[e]) + further) * VALUE_SIZE + dimension + uint(column[e]);
        if (loads) total[e] = Floats(vectors).at[at];
        else FloatsOut(vectors).at[at] = total[e];
    }
}
