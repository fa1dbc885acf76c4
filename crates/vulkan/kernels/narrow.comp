#version 460
// Rounds rows to f16. With a LINE_STRIDE, those that end a group go to their pages. A thread takes a cell.

#include "common.glsl"
#include "math.glsl"

ARGUMENTS(
    uint offset;  // in a page, of the first line's first value
    Address rows;
    Address target;  // or with a stride, the table of tokens that heads.comp describes
)

void main() {
    uint token = GROUP_Y, cell = gl_WorkGroupID.x * THREADS + gl_LocalInvocationID.x;
    if (cell >= WIDTH / 8) return;
    Address line = after(target, token * WIDTH * 2);
    if (LINE_STRIDE > 0) {
        uvec4 entry = Quads(target).at[token];
        if ((entry.z + 1) % max(LINE_STRIDE, 1) != 0) return;
        line = after(entry.xy, offset + entry.z % PAGE / max(LINE_STRIDE, 1) * LINE_BYTES);
    }
    Vec4s source = Vec4s(after(rows, (token * WIDTH + 8 * cell) * 4));
    QuadsOut(line).at[cell] = uvec4(to_halves(source.at[0]), to_halves(source.at[1]));
}
