#version 460
// Copies a value's rows for each run's tentative tokens to the journal. Workgroups along x share a run's words.

#include "common.glsl"

// `runs` is the table that recur.comp describes.
ARGUMENTS(uint row_words; uint run_bytes; Address runs; Address rows; Address journal;)

void main() {
    Address run = after(runs, GROUP_Y * run_bytes);
    uvec4 head = Quads(run).at[0];
    uint source = (head.x + head.w) * row_words, target = Quads(run).at[1].y * row_words;
    for (uint at = gl_GlobalInvocationID.x; at < (head.y - head.w) * row_words; at += gl_NumWorkGroups.x * THREADS) {
        WordsOut(journal).at[target + at] = Words(rows).at[source + at];
    }
}
