#version 460
// Picks one token's experts, of WIDTH. An expert's rank is the number of those that beat it.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(Address logits; Address choices;)

shared int keys[WIDTH];
shared uint experts[USED];
shared float weights[USED];

// Maps a float's bits to an integer with the total order, and back.
int ordered(int bits) { return bits ^ int(uint(bits >> 31) >> 1); }
float logit(uint rank) { return intBitsToFloat(ordered(keys[experts[rank]])); }

void main() {
    uint thread = gl_LocalInvocationID.x;
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        keys[expert] = ordered(int(Words(logits).at[GROUP_Y * WIDTH + expert]));
    }
    barrier();
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        int key = keys[expert];
        uint rank = 0;
        EACH(other, WIDTH) rank += uint(other < expert ? keys[other] >= key : keys[other] > key);
        if (rank < USED) experts[rank] = expert;
    }
    barrier();
    if (thread < USED) {
        precise float gap = logit(thread) - logit(0);
        weights[thread] = exponential(gap);
    }
    barrier();
    if (thread < USED) {
        precise float sum = 0.0;
        EACH(rank, USED) sum += weights[rank];
        precise float weight = weights[thread] * reciprocal(sum);
        PairsOut(choices).at[GROUP_Y * USED + thread] = uvec2(experts[thread], floatBitsToUint(weight));
    }
}
