#version 460
// Pools groups of STEP positions, as `scalar::pool` defines it. A thread takes a column of the result.

#include "common.glsl"
#include "math.glsl"
#include "history.glsl"

const bool GATED = (FLAGS & 1) != 0, OVERLAPS = (FLAGS & 2) != 0;

ARGUMENTS(
    History value_history;
    History gate_history;
    uint run_bytes;
    Address runs;
    Address token_runs;
    Address values;
    Address gates;
    Address biases;
    Address outputs;
)

uint token, column;
Token entry;
Address run;

uint column_of(uint back) { return OVERLAPS && back < STEP ? WIDTH + column : column; }

float logit_of(uint back) {
    if (!GATED) return 0.0;
    float bias = Floats(biases).at[(entry.position - back) % STEP * (OVERLAPS ? 2 : 1) * WIDTH + column_of(back)];
    precise float logit = Floats(recall(gate_history, gates, run, token, entry, back)).at[column_of(back)] + bias;
    return logit;
}

void main() {
    token = GROUP_Y;
    column = gl_WorkGroupID.x * THREADS + gl_LocalInvocationID.x;
    if (column >= WIDTH) return;
    entry = token_at(token_runs, token);
    run = after(runs, entry.run * run_bytes);
    uint members = (entry.position + 1) % STEP == 0 ? min(entry.position + 1, value_history.slots) : 0;
    float maximum = LOWEST;
    for (uint back = 0; back < members; back++) maximum = max(maximum, logit_of(back));
    precise float total = 0.0, sum = 0.0;
    for (uint member = 0; member < members; member++) {
        uint back = members - 1 - member;
        precise float gap = logit_of(back) - maximum;
        float weight = exponential(gap);
        total += Floats(recall(value_history, values, run, token, entry, back)).at[column_of(back)] * weight;
        sum += weight;
    }
    precise float mean = total * reciprocal(sum);
    FloatsOut(outputs).at[token * WIDTH + column] = members == 0 ? 0.0 : settle(mean);
}
