#version 460
// Brings the CPU's results into a value: some floats of each row; or with a routing, of each slot that has no address.
// SPLIT rows are results of attention, and go to the slots that `addresses` lists.

#include "common.glsl"

ARGUMENTS(
    uint width;
    uint source_stride;
    uint target_stride;
    Address source;
    Address target;
    Address addresses;
)

void main() {
    uint row = gl_WorkGroupID.x, at = GROUP_Y * THREADS + gl_LocalInvocationID.x;
    if (at >= width || ROUTED && Pairs(addresses).at[row] != Address(0)) return;
    uint slot = SPLIT ? Words(addresses).at[row] : row;
    if (slot != ~0u) WordsOut(target).at[slot * target_stride + at] = Words(source).at[row * source_stride + at];
}
