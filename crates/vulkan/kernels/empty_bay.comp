#version 460
// Copies one layer's part of new pages from the bay into its ring. A workgroup takes a page.

#include "common.glsl"

ARGUMENTS(
    uint layer_offset;
    uint quads;
    Address returns;  // for each: a page's address, a row of the bay, and 0 if it only fills a recorded dispatch
    Address bay;
)

void main() {
    uvec4 entry = Quads(returns).at[GROUP_Y];
    if (entry.w == 0) return;
    for (uint at = gl_LocalInvocationID.x; at < quads; at += THREADS) {
        QuadsOut(after(entry.xy, layer_offset)).at[at] = Quads(bay).at[entry.z * quads + at];
    }
}
