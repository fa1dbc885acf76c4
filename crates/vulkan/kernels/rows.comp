#version 460
// A pass over rows, as a wave of its own.

#include "common.glsl"
#include "math.glsl"
#include "pass_arguments.glsl"

ARGUMENTS(PASS_ARGUMENTS)

#include "pass.glsl"

void main() { run_pass(GROUP_Y, gl_WorkGroupID.x * PASS_ITEMS * THREADS + gl_LocalInvocationID.x, true); }
