#version 460
// Copies one layer's part of new pages from the staging buffer into its ring. A workgroup takes a page.

#include "common.glsl"

ARGUMENTS(
    uint layer_offset;
    uint quads;
    Address write_backs;  // for each: a page's address, its staged row, and 0 if it only pads the dispatch
    Address staging;
)

void main() {
    uvec4 entry = Quads(write_backs).at[GROUP_Y];
    if (entry.w == 0) return;
    for (uint at = gl_LocalInvocationID.x; at < quads; at += THREADS) {
        QuadsOut(after(entry.xy, layer_offset)).at[at] = Quads(staging).at[entry.z * quads + at];
    }
}
