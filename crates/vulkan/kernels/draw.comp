#version 460
// Draws an output's token as `scalar::draw` does, and makes its input for the next round. Each run of the table of
// embeddings has a dispatch, of which only that with the token's row writes. THREADS is at least MOST_ADJUSTMENTS.

#include "row_values.glsl"
#include "shortlist.glsl"

ARGUMENTS(
    uint first_row;
    uint end_row;
    uint exported_fours;
    uint input_fours;
    float scale;
    Address candidates;
    Address draws;
    Address run;
    Address exported;
    Address inputs;
    Address drawn;
)

// `outcore_ops::Draw`, in quads: two of settings, and one for each adjustment.
const uint MOST_ADJUSTMENTS = 128, DRAW_QUADS = 2 + MOST_ADJUSTMENTS;
shared uvec4 adjustments[MOST_ADJUSTMENTS];
shared uint orders[CANDIDATES];
shared uvec2 ranked[CANDIDATES];
// By rank: a chance against the best candidate's, and the same at the temperature.
shared vec2 weights[CANDIDATES];
shared uint chosen;

uint choose(uint top_k, float top_p, float min_p, float position) {
    float total = 0.0, before = 0.0, kept_weight = 0.0;
    for (uint rank = 0; rank < top_k; rank++) total += weights[rank].x;
    uint kept = 0;
    for (; kept < top_k && before < top_p * total && weights[kept].x >= min_p; kept++) {
        before += weights[kept].x;
        kept_weight += weights[kept].y;
    }
    float left = position * kept_weight;
    for (uint rank = 0; rank < kept; rank++) {
        left -= weights[rank].y;
        if (left < 0.0) return ranked[rank].x;
    }
    return ranked[0].x;
}

void main() {
    uint thread = gl_LocalInvocationID.x, own = min(thread, CANDIDATES - 1);
    uvec4 settings = Quads(draws).at[GROUP_Y * DRAW_QUADS], more = Quads(draws).at[GROUP_Y * DRAW_QUADS + 1];
    if (thread < MOST_ADJUSTMENTS) adjustments[thread] = Quads(draws).at[GROUP_Y * DRAW_QUADS + 2 + thread];
    uvec2 candidate = Pairs(candidates).at[GROUP_Y * CANDIDATES + own];
    barrier();
    float logit = uintBitsToFloat(candidate.y);
    for (uint index = 0; index < more.y; index++) {
        if (adjustments[index].x != candidate.x) continue;
        vec3 adjustment = uintBitsToFloat(adjustments[index].yzw);
        logit += adjustment.x;
        logit = (logit > 0.0 ? logit / adjustment.y : logit * adjustment.y) - adjustment.z;
    }
    uint order = order_of(floatBitsToUint(logit));
    if (thread < CANDIDATES) orders[thread] = order;
    barrier();
    if (thread < CANDIDATES) {
        uint rank = 0;
        EACH(other, CANDIDATES) rank += uint(orders[other] > order || orders[other] == order && other < thread);
        ranked[rank] = uvec2(candidate.x, floatBitsToUint(logit));
    }
    barrier();
    vec3 floats = uintBitsToFloat(settings.yzw);
    float gap = uintBitsToFloat(ranked[own].y) - uintBitsToFloat(ranked[0].y);
    if (thread < CANDIDATES) weights[thread] = vec2(exponential(gap), exponential(gap * floats.z));
    barrier();
    if (thread == 0) chosen = choose(min(settings.x, CANDIDATES), floats.x, floats.y, uintBitsToFloat(more.x));
    barrier();

    uint id = chosen, first = GROUP_Y * input_fours;
    if (id < first_row || id >= end_row) return;
    if (thread == 0) WordsOut(drawn).at[GROUP_Y] = id;
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        vec4 values[8];
        read_block(run, id - first_row, block, values);
        EACH(four, 8) Vec4sOut(inputs).at[first + block * 8 + four] = values[four] * scale;
    }
    // The last threads start with this, since the first have the embedding.
    for (uint four = THREADS - 1 - thread; four < input_fours - WIDTH / 4; four += THREADS) {
        uvec4 values = uvec4(0);
        if (four < exported_fours) values = Quads(exported).at[GROUP_Y * exported_fours + four];
        QuadsOut(inputs).at[first + WIDTH / 4 + four] = values;
    }
}
