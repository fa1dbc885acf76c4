#version 460
// Finishes a thin matrix whose groups each have a sum of their own. A thread adds those of one result, in order.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(uint rows; Address partials; Address outputs;)

void main() {
    uint row = gl_WorkGroupID.x * THREADS + gl_LocalInvocationID.x;
    if (row >= rows) return;
    precise float total = 0.0;
    EACH(group, GROUPS) total += Floats(partials).at[(GROUP_Y * GROUPS + group) * rows + row];
    FloatsOut(outputs).at[GROUP_Y * rows + row] = settle(total);
}
