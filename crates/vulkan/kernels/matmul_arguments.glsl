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
    Address routing;  // the address of each slot's expert; or for tiles, the list that group.comp makes.
                      // Without a routing, its low word is the run's first row in the matrix
    ROW_OP_ARGUMENTS
)

Address matrix;
// The workgroup makes the run's rows from `first_row` on, but none from `end_row` on, with this part of each input.
uint first_row, end_row, input_part;

// In a grouped matrix, each group's rows start a tile, and the ends of the run may cut one short.
void find_rows(uint tile) {
    first_row = tile * ROWS;
    end_row = rows;
    input_part = 0;
    if (INPUT_PARTS == 1) return;
    uint tiles = (PART_ROWS + ROWS - 1) / ROWS, start = routing.x;
    tile += start / PART_ROWS * tiles + start % PART_ROWS / ROWS;
    input_part = tile / tiles;
    uint first = input_part * PART_ROWS + tile % tiles * ROWS;
    first_row = max(first, start) - start;
    end_row = min(min(first + ROWS, (input_part + 1) * PART_ROWS) - start, rows);
}

// For the kernels of few tokens, where x counts tokens or slots. Returns false for a slot that the CPU has.
bool find_matrix() {
    find_rows(GROUP_Y);
    Address expert = ROUTED ? Pairs(routing).at[gl_WorkGroupID.x] : Address(0);
    matrix = ROUTED ? after(expert, weights.x) : weights;
    return !ROUTED || expert != Address(0);
}

// The input row of one of the workgroup's tokens. Those past the end repeat the last.
uint input_row(uint token) {
    return ROUTED ? gl_WorkGroupID.x / SHARING : min(gl_WorkGroupID.x * TOKENS + token, count - 1) * INPUT_PARTS + input_part;
}

void store(uint token, uint row, float total) {
    uint line = gl_WorkGroupID.x * TOKENS + token;
    if (row < end_row && (ROUTED || line < count)) FloatsOut(outputs).at[line * stride + row] = settle(total);
}

// In a SPLIT matrix, z counts rounds of groups, and each group's sum is left for sum_groups.comp.
void store_group(uint token, uint row, uint group, float sum) {
    uint line = gl_WorkGroupID.x * TOKENS + token;
    if (row < end_row && line < count && group < GROUPS) FloatsOut(outputs).at[(line * GROUPS + group) * stride + row] = sum;
}
