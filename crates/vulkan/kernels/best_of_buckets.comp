#version 460
// Finds the best token of each bucket, as `scalar::shortlist` defines it. A workgroup takes ITEMS neighbouring buckets.

#include "common.glsl"
#include "shortlist.glsl"

ARGUMENTS(uint vocabulary; Address logits; Address bests;)

const uint SLICES = THREADS / ITEMS;
// Each is an id, and its logit's order.
shared uvec2 found[THREADS];

void main() {
    uint thread = gl_LocalInvocationID.x, bucket = gl_WorkGroupID.x * ITEMS + thread % ITEMS;
    uvec2 best = uvec2(bucket, 0);
    for (uint first = thread / ITEMS * BUCKETS + bucket; first < vocabulary; first += 8 * SLICES * BUCKETS) {
        uint bits[8];
        EACH(i, 8) bits[i] = Words(logits).at[GROUP_Y * vocabulary + min(first + i * SLICES * BUCKETS, vocabulary - 1)];
        EACH(i, 8) {
            uint id = first + i * SLICES * BUCKETS;
            if (id < vocabulary && order_of(bits[i]) > best.y) best = uvec2(id, order_of(bits[i]));
        }
    }
    found[thread] = best;
    barrier();
    if (thread >= ITEMS) return;
    EACH(slice, SLICES) {
        uvec2 other = found[slice * ITEMS + thread];
        if (other.y > best.y || other.y == best.y && other.x < best.x) best = other;
    }
    PairsOut(bests).at[GROUP_Y * BUCKETS + bucket] = best;
}
