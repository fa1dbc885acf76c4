// The arguments of every matrix kernel, and how a workgroup finds its weights and its tokens.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "math.glsl"
#include "weights.glsl"
#include "packing.glsl"

ARGUMENTS(
    uint rows;        // in this run of the matrix
    uint stride;      // floats between rows of `outputs`
    uint count;       // tokens; or with a routing, the tiles that its list has room for
    Address weights;  // or with a routing, the table of the experts' addresses
    Address inputs;
    Address outputs;
    Address routing;  // the slots' choices; or for tiles, the list that group.comp makes
)

Address matrix;

// For the kernels of few tokens, where x counts tokens or slots.
void find_matrix() {
    matrix = ROUTED ? Pairs(weights).at[Pairs(routing).at[gl_WorkGroupID.x].x] : weights;
}

// The input row of one of the workgroup's tokens. Those past the end repeat the last.
uint input_row(uint token) {
    return ROUTED ? gl_WorkGroupID.x / SHARING : min(gl_WorkGroupID.x * TOKENS + token, count - 1);
}

void store(uint token, uint row, float total) {
    uint line = gl_WorkGroupID.x * TOKENS + token;
    if (row < rows && (ROUTED || line < count)) FloatsOut(outputs).at[line * stride + row] = settle(total);
}
