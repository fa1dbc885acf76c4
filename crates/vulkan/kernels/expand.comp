#version 460
// Turns packed strips into raw ones, so that a large step unpacks each weight once and not once for each tile of
// tokens. A thread takes one row of one block.

#include "matmul_arguments.glsl"

void main() {
    uint thread = gl_LocalInvocationID.x, lane = thread % STRIP, block = (gl_WorkGroupID.x * THREADS + thread) / STRIP;
    if (block >= BLOCKS) return;
    PackedBlock stored = fetch_packed(weights, GROUP_Y * STRIP + lane, block);
    QuadsOut cells = QuadsOut(after(outputs, ((GROUP_Y * BLOCKS + block) * 4 * STRIP + lane) * 16));
    EACH(plane, 4) cells.at[plane * STRIP] = raw_cell(stored, block, plane);
}
