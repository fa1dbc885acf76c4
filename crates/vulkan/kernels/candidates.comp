#version 460
// Workgroup x makes the candidate of the bucket with rank x. With a run of a table, it writes only a candidate whose row
// is there, and computes its logit again. THREADS is a power of two, and at most BUCKETS.

#include "row_values.glsl"
#include "shortlist.glsl"

ARGUMENTS(
    uint vocabulary;
    uint first_row;
    uint end_row;
    float limit;  // or 0 for none
    Address bests;
    Address logits;
    Address run;  // or null
    Address inputs;
    Address tokens;  // or null
    Address candidates;
)

const uint OWN = BUCKETS / THREADS;
shared uint orders[BUCKETS], chosen;
shared float sums[THREADS];

void write(uint id, float logit) {
    if (tokens != Address(0)) id = uint(Floats(tokens).at[id]);
    PairsOut(candidates).at[GROUP_Y * CANDIDATES + gl_WorkGroupID.x] = uvec2(id, floatBitsToUint(logit));
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    uvec2 own[OWN];
    uint ranks[OWN];
    EACH(i, OWN) {
        uint bucket = i * THREADS + thread;
        own[i] = Pairs(bests).at[GROUP_Y * BUCKETS + bucket];
        // The last bits make each order differ from all others.
        own[i].y = (own[i].y | BUCKETS - 1) - bucket;
        orders[bucket] = own[i].y;
        ranks[i] = 0;
    }
    barrier();
    for (uint first = 0; first < BUCKETS; first += 8) {
        EACH(other, 8) EACH(i, OWN) ranks[i] += uint(orders[first + other] > own[i].y);
    }
    EACH(i, OWN) if (ranks[i] == gl_WorkGroupID.x) chosen = own[i].x;
    barrier();

    uint id = chosen;
    if (run == Address(0) && thread == 0) write(id, Floats(logits).at[GROUP_Y * vocabulary + id]);
    bool is_here = id >= first_row && id < end_row;
    float sum = 0.0;
    for (uint block = thread; is_here && block < BLOCKS; block += THREADS) {
        vec4 weights[8];
        read_block(run, id - first_row, block, weights);
        EACH(four, 8) sum += dot(weights[four], Vec4s(inputs).at[(GROUP_Y * BLOCKS + block) * 8 + four]);
    }
    for (uint apart = THREADS / 2; apart > 0; apart /= 2) {
        if (thread >= apart && thread < 2 * apart) sums[thread] = sum;
        barrier();
        if (thread < apart) sum += sums[thread + apart];
    }
    if (is_here && thread == 0) write(id, limit > 0.0 ? capped(sum, limit) : sum);
}
