#version 460
// A causal convolution with ITEMS taps that are STEP positions apart, and then SiLU. A thread takes a column.

#include "common.glsl"
#include "math.glsl"
#include "history.glsl"

ARGUMENTS(History history; uint run_bytes; Address runs; Address token_runs; Address rows; Address weights; Address outputs;)

void main() {
    uint token = GROUP_Y, column = gl_WorkGroupID.x * THREADS + gl_LocalInvocationID.x;
    if (column >= WIDTH) return;
    Token entry = token_at(token_runs, token);
    Address run = after(runs, entry.run * run_bytes);
    precise float sum = 0.0;
    EACH(tap, ITEMS) {
        uint back = (ITEMS - 1 - tap) * STEP;
        if (back > entry.position) continue;
        sum += Floats(recall(history, rows, run, token, entry, back)).at[column] * Floats(weights).at[column * ITEMS + tap];
    }
    FloatsOut(outputs).at[token * WIDTH + column] = settle(silu(settle(sum)));
}
