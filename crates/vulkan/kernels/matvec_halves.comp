#version 460
// A 16-bit matrix and a few tokens on float matrix units, with the bits of matmul_halves.comp. A workgroup takes M
// rows. To keep many loads in flight, each subgroup takes another group of a round, and their sums are added in order.

#include "units.glsl"
#include "tile.glsl"

const uint ROUND = THREADS / LANES, LINE = GROUP / 8, PITCH = LINE + 1, COLUMNS = ACROSS * N;
// Four packed blocks share their planes of codes, so one thread takes them all.
const uint LEAST = PACKED ? 16 : 1, SHARE = M * LINE / LANES, CELLS = SHARE < LEAST ? LEAST : SHARE, PARTS = LINE / CELLS;
const uint INPUT_ITEMS = (TOKENS * LINE + LANES - 1) / LANES, SCALE_ITEMS = (TOKENS + LANES - 1) / LANES;
const uint OUTPUTS = (TOKENS * M + THREADS - 1) / THREADS;

// Lines of inputs, then of weights. A fragment wider than TOKENS reads on into them, for columns that nobody uses.
const uint INPUT_LINES = ROUND * TOKENS + (N > M ? N - M : 0);
shared uvec4 weight_tile[(INPUT_LINES + ROUND * M) * PITCH];
shared float scales[ROUND * COLUMNS], sums[ROUND * COLUMNS * M];

#include "tile_halves.glsl"

uvec4 next_inputs[INPUT_ITEMS];
float next_scales[SCALE_ITEMS];

Address input_of(uint token, uint group) {
    return after(inputs, (tile_input_row(token) * GROUPS + group) * HALF_GROUP_BYTES);
}

void fetch_inputs(uint group) {
    if (group >= GROUPS) return;
    EACH(i, INPUT_ITEMS) {
        uint item = i * LANES + gl_SubgroupInvocationID;
        if (item / LINE < live_tokens) next_inputs[i] = Quads(input_of(item / LINE, group)).at[item % LINE];
    }
    EACH(i, SCALE_ITEMS) {
        uint token = i * LANES + gl_SubgroupInvocationID;
        if (token < live_tokens) next_scales[i] = Floats(input_of(token, group)).at[HALF_SCALE * 4];
    }
}

void share_inputs() {
    EACH(i, INPUT_ITEMS) {
        uint item = i * LANES + gl_SubgroupInvocationID, line = gl_SubgroupID * TOKENS + item / LINE;
        if (item / LINE < live_tokens) weight_tile[line * PITCH + item % LINE] = next_inputs[i];
    }
    EACH(i, SCALE_ITEMS) {
        uint token = i * LANES + gl_SubgroupInvocationID;
        if (token < live_tokens) scales[gl_SubgroupID * COLUMNS + token] = next_scales[i];
    }
}

void multiply(uint group) {
    uint own = gl_SubgroupID;
    EACH(j, ACROSS) {
        Fragment(float) partial = Fragment(float)(0.0), scale;
        EACH(piece, GROUP / K) if (WIDTH % GROUP == 0 || group * GROUP + piece * K < WIDTH) {
            Left(float16_t) left;
            Right(float16_t) right;
            coopMatLoad(left, weight_tile, (INPUT_LINES + own * M) * PITCH + piece * K / 8, PITCH, BY_ROW);
            coopMatLoad(right, weight_tile, (own * TOKENS + j * N) * PITCH + piece * K / 8, PITCH, BY_COLUMN);
            partial = coopMatMulAdd(left, right, partial);
        }
        LOAD_FOR_COLUMNS(scale, scales, own * COLUMNS + j * N);
        EACH(e, scale.length()) {
            precise float scaled = partial[e] * scale[e];
            partial[e] = scaled;
        }
        coopMatStore(partial, sums, (own * COLUMNS + j * N) * M, M, BY_COLUMN);
    }
}

void main() {
    if (!find_tile()) return;
    // Neighbours stay in one strip, where the headers and exceptions of consecutive groups share lines.
    uint thread = gl_LocalInvocationID.x, part = thread / STRIP % (ROUND * PARTS);
    uint line = thread / (STRIP * ROUND * PARTS) * STRIP + thread % STRIP, row = min(first_row + line, rows - 1);
    uint start = SPLIT ? gl_WorkGroupID.z * ROUND : 0, first = line < M ? start * LINE + part * CELLS : GROUPS * LINE;
    uint at = (INPUT_LINES + part / PARTS * M + line) * PITCH + part % PARTS * CELLS;
    precise float total[OUTPUTS];
    EACH(i, OUTPUTS) total[i] = 0.0;

    fetch_early(row, first);
    fetch_inputs(start + gl_SubgroupID);
    fetch_weights(row, first, ROUND * LINE);
    for (uint group = start; group < (SPLIT ? start + ROUND : GROUPS); group += ROUND) {
        share_inputs();
        share_weights(first, at);
        first += ROUND * LINE;
        if (!SPLIT) fetch_inputs(group + ROUND + gl_SubgroupID);
        if (!SPLIT) fetch_weights(row, first, ROUND * LINE);
        barrier();
        if (group + gl_SubgroupID < GROUPS) multiply(group + gl_SubgroupID);
        barrier();
        EACH(i, OUTPUTS) EACH(own, ROUND) {
            uint item = i * THREADS + thread;
            if (item >= TOKENS * M || group + own >= GROUPS) continue;
            if (SPLIT) store_group(item / M, first_row + item % M, group + own, sums[own * COLUMNS * M + item]);
            else total[i] += sums[own * COLUMNS * M + item];
        }
    }
    EACH(i, OUTPUTS) {
        uint item = i * THREADS + thread;
        if (!SPLIT && item < TOKENS * M) store_total(lines[item / M], first_row + item % M, total[i]);
    }
}
