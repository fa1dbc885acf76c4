#version 460
// Copies the lines of each token's list into the staging buffer, so that they cross PCIe once and in long pieces.

#include "attention.glsl"

const uint LINE_QUADS = LINE_BYTES / 16;

void main() {
    find_list(GROUP_Y);
    uint first = gl_WorkGroupID.x * ITEMS * THREADS + gl_LocalInvocationID.x, quads = (last_position + 1) * LINE_QUADS;
    uvec4 loaded[ITEMS];
    EACH(i, ITEMS) {
        uint at = first + i * THREADS;
        if (at < quads) loaded[i] = Quads(listed_line(at / LINE_QUADS)).at[at % LINE_QUADS];
    }
    EACH(i, ITEMS) if (first + i * THREADS < quads) QuadsOut(gathered_line(0)).at[first + i * THREADS] = loaded[i];
}
