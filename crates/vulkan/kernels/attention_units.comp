#version 460
// Flash attention on float matrix units, for one token or thousands: a row's bits do not depend on the other rows.
//
// Each of 8 subgroups scores one page of a segment, and then sums 16 dimensions of the values over all of it. So
// every key and value is loaded once, and passes only through its own subgroup's corner of shared memory.

#extension GL_KHR_shader_subgroup_shuffle : require
#include "units.glsl"
#include "attention.glsl"

// A patch is 16 positions by 16 dimensions: 32 consecutive quads of a page. Two are staged side by side.
const uint PATCHES = HEAD_SIZE / 16, COLUMNS = (PATCHES + 7) / 8, SHARES = (32 + LANES - 1) / LANES;
const uint STAGE_PITCH = 5, QUERY_PITCH = PLANES + 1, SCORE_PITCH = SEGMENT / 4 + 1;
// Large heads leave little room, so a row's weights then take the place of its scores, at the cost of a barrier.
const bool IN_PLACE = HEAD_SIZE > 128;
const uint WEIGHTS = IN_PLACE ? 0 : ROWS * SCORE_PITCH, WEIGHT_PITCH = IN_PLACE ? SCORE_PITCH : SEGMENT / 8 + 1;
const uint TALL = ROWS / M, WIDE = 16 / N, DEEP = 16 / K, ROW_ITEMS = (ROWS * 8 + THREADS - 1) / THREADS;

shared uvec4 queries[ROWS * QUERY_PITCH], stage[8 * PAGE * STAGE_PITCH];
shared uvec4 scores[WEIGHTS + ROWS * WEIGHT_PITCH];
shared float old_factors[ROWS], new_factors[ROWS], results[ROWS], iota[16];

uvec4 keys[PATCHES * SHARES], values[COLUMNS * SEGMENT_PAGES * SHARES];
Fragment(float) total[COLUMNS * TALL * WIDE], sum[TALL * WIDE];
vec2 state[ROW_ITEMS];

#define QUAD(share) (((share) * LANES + gl_SubgroupInvocationID) % 32)
#define CORNER (gl_SubgroupID * PAGE * STAGE_PITCH)

uint own_patch(uint c) { return min(c * 8 + gl_SubgroupID, PATCHES - 1); }

uvec4 as_halves(uvec4 cell, uint bits, uint patch_index) {
    if (bits == 16) return cell;
    vec4 low = cell_values(cell, bits, 2 * patch_index, 0), high = cell_values(cell, bits, 2 * patch_index, 1);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

void fetch_keys(uint segment) {
    Address page = head_in_page(segment * SEGMENT_PAGES + gl_SubgroupID, 0);
    EACH(s, SHARES) EACH(p, PATCHES) {
        keys[p * SHARES + s] = fetch_cell(page, KEY_BITS, 2 * p + QUAD(s) / PAGE, QUAD(s) % PAGE);
    }
}

void fetch_values(uint segment) {
    EACH(c, COLUMNS) EACH(page, SEGMENT_PAGES) EACH(s, SHARES) {
        Address side = head_in_page(segment * SEGMENT_PAGES + page, 1);
        uint plane = 2 * own_patch(c) + QUAD(s) / PAGE;
        values[(c * SEGMENT_PAGES + page) * SHARES + s] = fetch_cell(side, VALUE_BITS, plane, QUAD(s) % PAGE);
    }
}

void put(uint side, uint share, uvec4 cell) {
    if (LANES <= 32 || gl_SubgroupInvocationID < 32) stage[CORNER + QUAD(share) % PAGE * STAGE_PITCH + 2 * side + QUAD(share) / PAGE] = cell;
}

void score_page() {
    EACH(at, TALL * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(pair, (PATCHES + 1) / 2) {
        subgroupBarrier();
        EACH(side, 2) EACH(s, SHARES) {
            uint p = min(2 * pair + side, PATCHES - 1);
            put(side, s, as_halves(keys[p * SHARES + s], KEY_BITS, p));
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) if (pair * 32 + piece * K < HEAD_SIZE) EACH(j, WIDE) {
            Left(float16_t) left;
            Right(float16_t) right;
            coopMatLoad(right, stage, CORNER + j * N * STAGE_PITCH + piece * K / 8, STAGE_PITCH, BY_COLUMN);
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

// Eight lanes share a row.
void weigh_row(uint item, uint row, uint lane, uint segment) {
    uint own = min(row_position(row), last_position);
    int visible = int(own + 1 - segment * SEGMENT), hidden = WINDOW == 0 ? 0 : int(first_seen(own) - segment * SEGMENT);
    precise vec4 score[4];
    float maximum = LOWEST;
    EACH(i, 4) {
        uint four = i * 8 + lane;
        score[i] = uintBitsToFloat(scores[row * SCORE_PITCH + four]) * scale;
        if (visible < int(SEGMENT)) score[i] = mix(vec4(LOWEST), score[i], lessThan(4 * int(four) + ivec4(0, 1, 2, 3), ivec4(visible)));
        if (hidden > 0) score[i] = mix(score[i], vec4(LOWEST), lessThan(4 * int(four) + ivec4(0, 1, 2, 3), ivec4(hidden)));
        maximum = max(maximum, max(max(score[i].x, score[i].y), max(score[i].z, score[i].w)));
    }
    EACH(bit, 3) maximum = max(maximum, subgroupShuffleXor(maximum, 1u << bit));
    precise float weight_sum = 0.0;
    EACH(i, 4) {
        precise vec4 gap = (score[i] - (visible > 0 && hidden < int(SEGMENT) ? maximum : 0.0)) * 1.44269504;
        vec4 weight = exp2(gap);
        weight_sum += (weight.x + weight.y) + (weight.z + weight.w);
        uint at = WEIGHTS + row * WEIGHT_PITCH + i * 4 + lane / 2;
        scores[at][lane % 2 * 2] = packHalf2x16(weight.xy);
        scores[at][lane % 2 * 2 + 1] = packHalf2x16(weight.zw);
    }
    EACH(bit, 3) weight_sum += subgroupShuffleXor(weight_sum, 1u << bit);
    if (SPLIT) state[item] = vec2(LOWEST, 0.0);
    vec2 factors = fold(state[item], vec2(maximum, weight_sum));
    if (lane == 0) {
        old_factors[row] = factors.x;
        new_factors[row] = factors.y;
    }
}

bool has_patch(uint c) { return PATCHES % 8 == 0 || c * 8 + gl_SubgroupID < PATCHES; }

// A subgroup with no patch still meets the barriers: lavapipe counts a subgroup's barrier as the workgroup's.
void sum_values(uint c, uint segment) {
    EACH(at, TALL * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(pair, SEGMENT_PAGES / 2) {
        subgroupBarrier();
        EACH(side, 2) EACH(s, SHARES) {
            // A position that was never written may hold a NaN, which a weight of zero would not cancel.
            bool written = segment * SEGMENT + (2 * pair + side) * PAGE + QUAD(s) % PAGE <= last_position;
            uvec4 cell = values[(c * SEGMENT_PAGES + 2 * pair + side) * SHARES + s];
            put(side, s, written ? as_halves(cell, VALUE_BITS, own_patch(c)) : uvec4(0));
        }
        subgroupBarrier();
        if (has_patch(c)) EACH(side, 2) EACH(piece, DEEP) EACH(j, WIDE) {
            Left(float16_t) left;
            Right(float16_t) right;
            coopMatLoad(right, stage, CORNER + piece * K * STAGE_PITCH + 2 * side + j * N / 8, STAGE_PITCH, BY_ROW);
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
        EACH(j, WIDE) EACH(e, old_factor.length()) {
            precise float next = total[(c * WIDE + j) * TALL + i][e] * old_factor[e] + sum[j * TALL + i][e] * new_factor[e];
            total[(c * WIDE + j) * TALL + i][e] = next;
        }
    }
}

// Stores the live rows' results, or loads them.
void carry(uint thread, bool loads, uint further) {
    EACH(item, ROW_ITEMS) {
        uint row = (item * THREADS + thread) / 8;
        if (row >= ROWS || results[row] < 0.0) continue;
        if (loads) state[item] = Vec2s(states).at[uint(results[row])];
        else if (thread % 8 == 0) Vec2sOut(states).at[uint(results[row]) + further] = state[item];
    }
    EACH(c, COLUMNS) if (has_patch(c)) EACH(j, WIDE) EACH(i, TALL) {
        Fragment(float) result, column;
        LOAD_FOR_ROWS(result, results, i * M);
        LOAD_FOR_COLUMNS(column, iota, j * N);
        EACH(e, result.length()) if (result[e] >= 0.0) {
            uint at = (uint(result[e]) + further) * HEAD_SIZE + (c * 8 + gl_SubgroupID) * 16 + uint(column[e]);
            if (loads) total[(c * WIDE + j) * TALL + i][e] = Floats(vectors).at[at];
            else FloatsOut(vectors).at[at] = total[(c * WIDE + j) * TALL + i][e];
        }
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
    if (thread < ROWS) results[thread] = row_lives(thread) ? float(row_result(thread)) : -1.0;
    if (thread < 16) iota[thread] = float(thread);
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
        EACH(item, ROW_ITEMS) if (item * THREADS + thread < ROWS * 8) {
            weigh_row(item, (item * THREADS + thread) / 8, thread % 8, segment);
        }
        if (!SPLIT) fetch_keys(segment + 1);
        barrier();
        EACH(c, COLUMNS) sum_values(c, segment);
        if (ahead) fetch_values(segment + 1);
        if (SPLIT) carry(thread, false, (segment - first_segment) * HEADS);
    }
    if (!SPLIT) carry(thread, false, 0);
}
