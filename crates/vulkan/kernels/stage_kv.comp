#version 460
// Brings one layer's part of offloaded pages into a staging buffer. Few workgroups fill PCIe, and leave the device to
// attention.

#include "common.glsl"

ARGUMENTS(
    uint layer_offset;
    uint quads;
    Address starts;   // where this chunk's sources start, and end
    Address sources;  // one with its low bit set is the layer's part already
    Address staging;
)

void main() {
    uint first = Words(starts).at[0], pages = Words(starts).at[1] - first;
    for (uint page = gl_WorkGroupID.x; page < pages; page += gl_NumWorkGroups.x) {
        Address start = Pairs(sources).at[first + page];
        Quads source = Quads((start.x & 1) != 0 ? start - uvec2(1, 0) : after(start, layer_offset));
        for (uint at = gl_LocalInvocationID.x; at < quads; at += ITEMS * THREADS) {
            uvec4 loaded[ITEMS];
            EACH(i, ITEMS) if (at + i * THREADS < quads) loaded[i] = source.at[at + i * THREADS];
            EACH(i, ITEMS) if (at + i * THREADS < quads) QuadsOut(staging).at[page * quads + at + i * THREADS] = loaded[i];
        }
    }
}
