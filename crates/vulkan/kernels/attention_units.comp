#version 460
// Flash attention on float matrix units, for any step that attention_tiles.comp does not take.
//
// Each of 8 subgroups scores one page of a segment, and then sums 16 dimensions of the values over all of it. So
// every key and value is loaded once, and passes only through its own subgroup's corner of shared memory.

#include "attention_fragments.glsl"

// A corner holds two patches side by side.
const uint COLUMNS = (PATCHES + 7) / 8, SHARES = (32 + LANES - 1) / LANES;
const uint CORNER_PITCH = 5, QUERY_PITCH = PLANES + 1, SCORE_PITCH = SEGMENT / 4 + 1;
// Large heads leave little room, so a row's weights then take the place of its scores, at the cost of a barrier.
const bool IN_PLACE = HEAD_SIZE > 128;
const uint WEIGHTS = IN_PLACE ? 0 : ROWS * SCORE_PITCH, WEIGHT_PITCH = IN_PLACE ? SCORE_PITCH : SEGMENT / 8 + 1;
const uint TALL = ROWS / M;

shared uvec4 queries[ROWS * QUERY_PITCH], corners[8 * PAGE * CORNER_PITCH];
shared uvec4 scores[WEIGHTS + ROWS * WEIGHT_PITCH];

#include "attention_weights.glsl"

uvec4 keys[PATCHES * SHARES], values[COLUMNS * SEGMENT_PAGES * SHARES];
Fragment(float) total[COLUMNS * TALL * WIDE], sum[TALL * WIDE];

#define QUAD(share) (((share) * LANES + gl_SubgroupInvocationID) % 32)
#define CORNER (gl_SubgroupID * PAGE * CORNER_PITCH)

uint own_patch(uint c) { return min(c * 8 + gl_SubgroupID, PATCHES - 1); }

void fetch_keys(uint segment) {
    EACH(s, SHARES) {
        Address side = head_of(segment * SEGMENT_PAGES + gl_SubgroupID, QUAD(s) % PAGE, 0);
        EACH(p, PATCHES) keys[p * SHARES + s] = fetch_cell(side, KEY_BITS, 2 * p + QUAD(s) / PAGE, QUAD(s) % PAGE);
    }
}

void fetch_values(uint segment) {
    EACH(c, COLUMNS) EACH(page, SEGMENT_PAGES) EACH(s, SHARES) {
        Address side = head_of(segment * SEGMENT_PAGES + page, QUAD(s) % PAGE, 1);
        uint plane = 2 * own_patch(c) + QUAD(s) / PAGE;
        values[(c * SEGMENT_PAGES + page) * SHARES + s] = fetch_cell(side, VALUE_BITS, plane, QUAD(s) % PAGE);
    }
}

void put(uint side, uint share, uvec4 cell) {
    if (LANES <= 32 || gl_SubgroupInvocationID < 32) corners[CORNER + QUAD(share) % PAGE * CORNER_PITCH + 2 * side + QUAD(share) / PAGE] = cell;
}

void score_page() {
    EACH(at, TALL * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(pair, (PATCHES + 1) / 2) {
        subgroupBarrier();
        EACH(side, 2) EACH(s, SHARES) {
            uint p = min(2 * pair + side, PATCHES - 1);
            put(side, s, as_halves(keys[p * SHARES + s], KEY_BITS, 2 * p));
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) if (pair * 32 + piece * K < HEAD_SIZE) EACH(j, WIDE) {
            Left(float16_t) left;
            Right(float16_t) right;
            coopMatLoad(right, corners, CORNER + j * N * CORNER_PITCH + piece * K / 8, CORNER_PITCH, BY_COLUMN);
            EACH(i, TALL) {
                coopMatLoad(left, queries, i * M * QUERY_PITCH + pair * 4 + piece * K / 8, QUERY_PITCH, BY_ROW);
                sum[j * TALL + i] = coopMatMulAdd(left, right, sum[j * TALL + i]);
            }
        }
    }
    if (IN_PLACE) barrier();
    EACH(j, WIDE) EACH(i, TALL) {
        coopMatStore(sum[j * TALL + i], scores, i * M * SCORE_PITCH + gl_SubgroupID * 4 + j * N / 4, SCORE_PITCH, BY_ROW);
    }
}

bool has_patch(uint c) { return PATCHES % 8 == 0 || c * 8 + gl_SubgroupID < PATCHES; }

// A subgroup with no patch still meets the barriers: lavapipe counts a subgroup's barrier as the workgroup's.
void sum_values(uint c, uint segment) {
    EACH(at, TALL * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(pair, SEGMENT_PAGES / 2) {
        subgroupBarrier();
        EACH(side, 2) EACH(s, SHARES) {
            uint position = segment * SEGMENT + (2 * pair + side) * PAGE + QUAD(s) % PAGE;
            uvec4 cell = values[(c * SEGMENT_PAGES + 2 * pair + side) * SHARES + s];
            put(side, s, value_halves(cell, 2 * own_patch(c), position));
        }
        subgroupBarrier();
        if (has_patch(c)) EACH(side, 2) EACH(piece, DEEP) EACH(j, WIDE) {
            Left(float16_t) left;
            Right(float16_t) right;
            coopMatLoad(right, corners, CORNER + piece * K * CORNER_PITCH + 2 * side + j * N / 8, CORNER_PITCH, BY_ROW);
            EACH(i, TALL) {
                uint at = WEIGHTS + i * M * WEIGHT_PITCH + ((2 * pair + side) * PAGE + piece * K) / 8;
                coopMatLoad(left, scores, at, WEIGHT_PITCH, BY_ROW);
                sum[j * TALL + i] = coopMatMulAdd(left, right, sum[j * TALL + i]);
            }
        }
    }
    if (SPLIT) EACH(at, WIDE * TALL) total[c * WIDE * TALL + at] = sum[at];
    else EACH(i, TALL) {
        Fragment(float) old_factor, new_factor;
        LOAD_FOR_ROWS(old_factor, old_factors, i * M);
        LOAD_FOR_ROWS(new_factor, new_factors, i * M);
        EACH(j, WIDE) fold_fragment(total[(c * WIDE + j) * TALL + i], sum[j * TALL + i], old_factor, new_factor);
    }
}

void carry(uint thread, bool loads, uint further) {
    carry_states(thread, loads, further);
    EACH(c, COLUMNS) if (has_patch(c)) EACH(j, WIDE) EACH(i, TALL) {
        carry_fragment(total[(c * WIDE + j) * TALL + i], i * M, (c * 8 + gl_SubgroupID) * 16 + j * N, loads, further);
    }
}

void main() {
    if (!find_item()) return;
    uint thread = gl_SubgroupID * LANES + gl_SubgroupInvocationID;
    fetch_keys(first_segment);
    for (uint at = thread; at < ROWS * PLANES; at += THREADS) {
        queries[at / PLANES * QUERY_PITCH + at % PLANES] = query_cell(at / PLANES, at % PLANES);
    }
    if (SPLIT) fetch_values(first_segment);
    find_results(thread);
    EACH(item, ROW_ITEMS) state[item] = vec2(LOWEST, 0.0);
    EACH(at, COLUMNS * TALL * WIDE) total[at] = Fragment(float)(0.0);
    barrier();
    if (resumes()) carry(thread, true, 0);

    for (uint segment = first_segment; segment < end_segment; segment++) {
        score_page();
        // A split step waits for memory, so it keeps both sides on their way. Any other needs the registers.
        bool ahead = SPLIT && segment + 1 < end_segment;
        if (ahead) fetch_keys(segment + 1);
        if (!SPLIT) fetch_values(segment);
        barrier();
        weigh_rows(thread, segment);
        if (!SPLIT) fetch_keys(segment + 1);
        barrier();
        EACH(c, COLUMNS) sum_values(c, segment);
        if (ahead) fetch_values(segment + 1);
        if (SPLIT) carry(thread, false, (segment - first_segment) * HEADS);
    }
    if (!SPLIT) carry(thread, false, 0);
}
