#version 460
// The weights of hyper-connections, as `scalar::streams::weigh` defines them. A thread takes one element of a token's
// matrix, and a workgroup TOKENS.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(uint count; uint iterations; float epsilon; Address logits; Address scales; Address biases; Address outputs;)

const uint ELEMENTS = STREAMS * STREAMS;
shared float matrices[2 * THREADS];
uint token, turn = 0;

float logit_of(uint index) {
    float scale = Floats(scales).at[min(index / STREAMS, 2)];
    precise float logit = Floats(logits).at[token * WIDTH + index] * scale + Floats(biases).at[index];
    return logit;
}

// Shares this thread's element, and returns where its matrix starts. Two copies take turns, which saves a barrier.
uint share(float own) {
    turn = THREADS - turn;
    matrices[turn + gl_LocalInvocationID.x] = own;
    barrier();
    return turn + gl_LocalInvocationID.x / ELEMENTS * ELEMENTS;
}

float sum_of_line(uint first, uint step) {
    precise float sum = 0.0;
    EACH(at, STREAMS) sum += matrices[first + at * step];
    return sum;
}

void main() {
    uint wanted = GROUP_Y * TOKENS + gl_LocalInvocationID.x / ELEMENTS, element = gl_LocalInvocationID.x % ELEMENTS;
    uint row_start = element / STREAMS * STREAMS, column = element % STREAMS;
    token = min(wanted, count - 1);
    FloatsOut weights = FloatsOut(after(outputs, token * WIDTH * 4));
    precise float own = WIDTH == STREAMS ? 0.0 : logit_of(2 * STREAMS + element);
    if (wanted < count && element < min(2 * STREAMS, WIDTH)) {
        float gate = sigmoid(logit_of(element));
        precise float weight = element < STREAMS ? gate + epsilon : 2.0 * gate;
        weights.at[element] = weight;
    }
    if (WIDTH == STREAMS) return;

    uint row = share(own) + row_start;
    float maximum = LOWEST;
    EACH(at, STREAMS) maximum = max(maximum, matrices[row + at]);
    own = exponential(own - maximum);
    own = own * reciprocal(sum_of_line(share(own) + row_start, 1)) + epsilon;
    for (uint round = 1; round < 2 * iterations; round++) {
        bool by_column = round % 2 == 1;
        precise float sum = sum_of_line(share(own) + (by_column ? column : row_start), by_column ? STREAMS : 1) + epsilon;
        own = settle(own * reciprocal(sum));
    }
    if (wanted < count) weights.at[2 * STREAMS + element] = own;
}
