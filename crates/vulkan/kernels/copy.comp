#version 460
// Carries a step's inputs and logits across PCIe, without a change to the transfer engine and back.

#include "common.glsl"

ARGUMENTS(uint quads; Address source; Address target;)

void main() {
    uint at = GROUP_Y * THREADS + gl_LocalInvocationID.x;
    if (at < quads) QuadsOut(target).at[at] = Quads(source).at[at];
}
