#version 460
// The weights of hyper-connections, as `scalar::streams::weigh` defines them. A thread takes a token.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(uint count; uint iterations; float epsilon; Address logits; Address scales; Address biases; Address outputs;)

uint row;
float matrix[STREAMS * STREAMS];

float logit_of(uint index, uint part) {
    precise float logit = Floats(logits).at[row * WIDTH + index] * Floats(scales).at[part] + Floats(biases).at[index];
    return logit;
}

// Divides each column, or each row, by its sum.
void normalize_lines(uint line_step, uint member_step) {
    EACH(line, STREAMS) {
        precise float sum = 0.0;
        EACH(at, STREAMS) sum += matrix[line * line_step + at * member_step];
        sum += epsilon;
        float inverse = reciprocal(sum);
        EACH(at, STREAMS) {
            precise float share = matrix[line * line_step + at * member_step] * inverse;
            matrix[line * line_step + at * member_step] = settle(share);
        }
    }
}

void main() {
    row = GROUP_Y * THREADS + gl_LocalInvocationID.x;
    if (row >= count) return;
    FloatsOut weights = FloatsOut(after(outputs, row * WIDTH * 4));
    EACH(i, STREAMS) {
        precise float weight = sigmoid(logit_of(i, 0)) + epsilon;
        weights.at[i] = weight;
    }
    if (WIDTH == STREAMS) return;
    EACH(i, STREAMS) weights.at[STREAMS + i] = 2.0 * sigmoid(logit_of(STREAMS + i, 1));
    EACH(line, STREAMS) {
        precise float own[STREAMS], sum = 0.0;
        float maximum = LOWEST;
        EACH(at, STREAMS) {
            own[at] = logit_of((2 + line) * STREAMS + at, 2);
            maximum = max(maximum, own[at]);
        }
        EACH(at, STREAMS) {
            own[at] = exponential(own[at] - maximum);
            sum += own[at];
        }
        EACH(at, STREAMS) {
            own[at] = own[at] * reciprocal(sum) + epsilon;
            matrix[line * STREAMS + at] = own[at];
        }
    }
    for (uint iteration = 0; iteration < iterations; iteration++) {
        if (iteration > 0) normalize_lines(STREAMS, 1);
        normalize_lines(1, STREAMS);
    }
    EACH(at, STREAMS * STREAMS) weights.at[2 * STREAMS + at] = matrix[at];
}
