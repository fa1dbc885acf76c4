// A workgroup's tile of ROWS by TOKENS outputs, in the kernels of many tokens. THREADS is a multiple of ROWS.

#include "matmul_arguments.glsl"

// Each token's row of `outputs`, or -1. These are floats so that matrix units can load them beside the totals.
shared float lines[TOKENS];

uint own_row;     // that this thread fetches: rows past the end repeat the last
uint live_tokens;

// Returns false for a tile with no tokens.
bool find_tile() {
    uint thread = gl_LocalInvocationID.x, first = gl_WorkGroupID.x * TOKENS, end = count;
    matrix = weights;
    find_rows(ROUTED ? gl_WorkGroupID.x : GROUP_Y);
    if (ROUTED) {
        uvec4 tile = Quads(routing).at[GROUP_Y];  // the expert's address, and a range of the sorted slots
        first = tile.z + gl_WorkGroupID.z * TOKENS;
        end = tile.w;
        if (first >= end || tile.xy == Address(0)) return false;
        matrix = after(tile.xy, weights.x);
    }
    own_row = min(first_row + thread % ROWS, rows - 1);
    live_tokens = min(end - first, TOKENS);
    for (uint token = thread; token < TOKENS; token += THREADS) {
        uint at = first + token;
        lines[token] = at >= end ? -1.0 : float(ROUTED ? Words(routing).at[4 * count + at] : at);
    }
    barrier();
    return true;
}

// Tokens past the end read row 0.
uint tile_input_row(uint token) { return uint(max(lines[token], 0.0)) / SHARING * INPUT_PARTS + input_part; }

// Without matrix units: a thread's place in a grid of ROW_STRIDE by TOKEN_STRIDE. Neighbours share a row, and every
// second one a token, since NVIDIA's shared memory serves such pairs at the cost of one.
const uint ROW_STRIDE = ROWS / DOWN, TOKEN_STRIDE = TOKENS / ACROSS;
uint thread_row() { return gl_LocalInvocationID.x / 2 % ROW_STRIDE; }
uint thread_token() { return gl_LocalInvocationID.x / (2 * ROW_STRIDE) * 2 + gl_LocalInvocationID.x % 2; }

void store_total(float line, uint row, float total) {
    if (line >= 0.0 && row < end_row) FloatsOut(outputs).at[uint(line) * stride + row] = settle(total);
}
