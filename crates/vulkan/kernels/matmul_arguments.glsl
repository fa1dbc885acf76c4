// The arguments of every matrix kernel, and how a workgroup finds its weights and its tokens.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "math.glsl"
#include "weights.glsl"
#include "packing.glsl"

#ifndef ROW_OP_ARGUMENTS
#define ROW_OP_ARGUMENTS
#endif

ARGUMENTS(
    uint rows;        // in this run of the matrix
    uint stride;      // floats between rows of `outputs`
    uint count;       // tokens; or with a routing, the tiles that its list has room for
    Address weights;  // or with a routing, the matrix's offset in an expert
    Address inputs;
    Address outputs;
    Address routing;  // the address of each slot's expert; or for tiles, the list that group.comp makes
    ROW_OP_ARGUMENTS
)

Address matrix;

// For the kernels of few tokens, where x counts tokens or slots. Returns false for a slot that the CPU has.
bool find_matrix() {
    Address expert = ROUTED ? Pairs(routing).at[gl_WorkGroupID.x] : Address(0);
    matrix = ROUTED ? after(expert, weights.x) : weights;
    return !ROUTED || expert != Address(0);
}

// The input row of one of the workgroup's tokens. Those past the end repeat the last.
uint input_row(uint token) {
    return ROUTED ? gl_WorkGroupID.x / SHARING : min(gl_WorkGroupID.x * TOKENS + token, count - 1);
}

void store(uint token, uint row, float total) {
    uint line = gl_WorkGroupID.x * TOKENS + token;
    if (row < rows && (ROUTED || line < count)) FloatsOut(outputs).at[line * stride + row] = settle(total);
}
