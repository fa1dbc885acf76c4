#version 460
// `scalar::streams::match_stream`, whose lanes are the threads. A workgroup takes one stream of one token.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(Address keys; Address queries; Address values; Address outputs;)

shared float sums[THREADS];

void main() {
    uint thread = gl_LocalInvocationID.x, start = (GROUP_Y * STREAMS + gl_WorkGroupID.x) * WIDTH;
    precise float sum = 0.0, total = 0.0;
    for (uint at = thread; at < WIDTH; at += THREADS) {
        precise float product = Floats(keys).at[start + at] * Floats(queries).at[start + at];
        sum += settle(product);
    }
    sums[thread] = sum;
    barrier();
    EACH(lane, THREADS) total += sums[lane];
    precise float scaled = total * reciprocal_root(float(WIDTH));
    float score = settle(scaled), size = max(abs(score), 1e-6);
    precise float root = size * reciprocal_root(size);
    float gate = sigmoid(score == 0.0 ? 0.0 : score < 0.0 ? -root : root);
    for (uint at = thread; at < WIDTH; at += THREADS) {
        precise float gated = Floats(values).at[GROUP_Y * WIDTH + at] * gate;
        FloatsOut(outputs).at[start + at] = settle(gated);
    }
}
