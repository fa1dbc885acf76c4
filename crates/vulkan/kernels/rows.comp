#version 460
// A row op, as a dispatch group of its own.

#include "common.glsl"
#include "math.glsl"
#include "row_op_arguments.glsl"

ARGUMENTS(ROW_OP_ARGUMENTS)

#include "row_op.glsl"

void main() {
    uint first = NORM_GROUPS > 1 ? 0 : gl_WorkGroupID.x * ROW_OP_ITEMS * THREADS;
    run_row_op(GROUP_Y, first + gl_LocalInvocationID.x, true);
}
