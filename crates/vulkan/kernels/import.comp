#version 460
// Brings the CPU's results into a value: some floats of each row; or with a routing, of each slot that has no address.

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
    WordsOut(target).at[row * target_stride + at] = Words(source).at[row * source_stride + at];
}
