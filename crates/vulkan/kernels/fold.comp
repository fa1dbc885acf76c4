#version 460
// Finishes attention whose segments each have a result: a thread folds one value, and a workgroup encodes a group.
// A running maximum is exact in any order, so the segments' factors come side by side, and only the sums in turn.
//
// A SPLIT fold ends a round that is not the last. A workgroup then takes a head, and leaves it in the first slot.

#include "common.glsl"
#include "math.glsl"
#include "row_op_arguments.glsl"

ARGUMENTS(ROW_OP_ARGUMENTS uint first_segment; uint end_segment;)

#include "row_op.glsl"

const uint ROUND = 48;  // segments whose loads are in flight together
const uint SPAN = SPLIT ? HEAD_SIZE : GROUP;
const uint ALL_HEADS = WIDTH / HEAD_SIZE, GROUP_HEADS = SPAN / HEAD_SIZE + (SPAN % HEAD_SIZE == 0 ? 0 : 2);
shared vec2 states[GROUP_HEADS * ROUND];
shared vec4 factors[GROUP_HEADS * ROUND];  // of the old vector and of the segment's, the segment's sum, the maximum
shared float maximums[GROUP_HEADS], results[GROUP];

const uint STATE_ITEMS = (GROUP_HEADS * ROUND + THREADS - 1) / THREADS;
float next_values[ROUND];
vec2 next_states[STATE_ITEMS];

// Loads `count` segments from a slot on. The rest are empty, and change nothing.
void fetch(uint slot, uint count, uint value, uint first_head) {
    Floats vectors = Floats(after(AT(first), (slot * WIDTH + value) * 4));
    EACH(i, ROUND) next_values[i] = i < count ? vectors.at[i * WIDTH] : 0.0;
    EACH(item, STATE_ITEMS) {
        uint at = item * THREADS + gl_LocalInvocationID.x, head = min(first_head + at / ROUND, ALL_HEADS - 1), i = at % ROUND;
        next_states[item] = i < count ? Vec2s(AT(second)).at[(slot + i) * ALL_HEADS + head] : vec2(LOWEST, 0.0);
    }
}

void main() {
    uint thread = gl_LocalInvocationID.x, start = gl_WorkGroupID.x * SPAN, first_head = start / HEAD_SIZE;
    uint value = min(start + min(thread, SPAN - 1), WIDTH - 1), own = (value / HEAD_SIZE - first_head) * ROUND;
    uvec4 entry = Quads(AT(detail)).at[GROUP_Y];
    uint segments = clamp(entry.z / SEGMENT + 1, first_segment + 1, end_segment) - first_segment;
    precise float vector = 0.0, sum = 0.0;
    if (thread < GROUP_HEADS) maximums[thread] = LOWEST;
    fetch(entry.w, segments, value, first_head);
    for (uint done = ROUND; done < segments + ROUND; done += ROUND) {
        float loaded[ROUND] = next_values;
        EACH(item, STATE_ITEMS) if (item * THREADS + thread < GROUP_HEADS * ROUND) states[item * THREADS + thread] = next_states[item];
        if (done < segments) fetch(entry.w + done, segments - done, value, first_head);
        barrier();
        for (uint at = thread; at < GROUP_HEADS * ROUND; at += THREADS) {
            vec2 state = vec2(maximums[at / ROUND], 0.0);
            EACH(i, ROUND) if (i < at % ROUND) state.x = max(state.x, states[at - at % ROUND + i].x);
            vec2 pair = fold(state, states[at]);
            factors[at] = vec4(pair, state.y, state.x);
        }
        barrier();
        EACH(i, ROUND) {
            vec4 factor = factors[own + i];
            vector = vector * factor.x + loaded[i] * factor.y;
            sum = sum * factor.x + factor.z;
        }
        if (thread < GROUP_HEADS) maximums[thread] = factors[thread * ROUND + ROUND - 1].w;
    }
    if (SPLIT) {
        if (thread < SPAN) FloatsOut(AT(first)).at[entry.w * WIDTH + value] = vector;
        if (thread == 0) Vec2sOut(AT(second)).at[entry.w * ALL_HEADS + first_head] = vec2(maximums[0], sum);
        return;
    }
    barrier();
    vec2 state = vec2(maximums[own / ROUND], sum);
    vector *= add_sink(state, value / HEAD_SIZE);
    vector *= reciprocal(state.y);
    results[thread] = start + thread < WIDTH ? settle(vector) : 0.0;
    barrier();
    uint at = thread % 64 * 4;
    vec4 x = vec4(results[at], results[at + 1], results[at + 2], results[at + 3]);
    encode(GROUP_Y, thread < 64 ? start / 4 + thread : FOURS, x, true);
}
