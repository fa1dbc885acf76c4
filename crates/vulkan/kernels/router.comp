#version 460
// A small F32 matrix and one token, with the row op before it. A workgroup takes one strip, and a thread one block.

#include "row_op_arguments.glsl"
#include "matmul_arguments.glsl"
#define KEEP_FLOATS
#include "row_op.glsl"

shared float sums[THREADS], partials[GROUPS * STRIP];

void main() {
    uint thread = gl_LocalInvocationID.x, lane = thread % STRIP, block = min(thread / STRIP, BLOCKS - 1);
    find_rows(GROUP_Y);
    Vec4s planes = Vec4s(after(cell_of(weights, first_row + lane, block / 8), block % 8 * 8 * STRIP * 16));
    vec4 loaded[8];
    EACH(four, 8) loaded[four] = planes.at[four * STRIP];
    run_row_op(gl_WorkGroupID.x, thread, row_op.writes != 0 && GROUP_Y == 0);
    barrier();

    float sum = 0.0;
    EACH(four, 8) sum = add_products(sum, loaded[four], kept_floats[block * 8 + four]);
    sums[thread] = thread / STRIP < BLOCKS ? sum : 0.0;
    barrier();
    if (thread < GROUPS * STRIP) {
        precise float partial = 0.0;
        EACH(i, 8) partial += sums[(thread / STRIP * 8 + i) * STRIP + lane];
        partials[thread] = partial;
    }
    barrier();
    if (thread < STRIP) {
        precise float total = 0.0;
        EACH(group, GROUPS) total += partials[group * STRIP + lane];
        store(0, first_row + lane, total);
    }
}
