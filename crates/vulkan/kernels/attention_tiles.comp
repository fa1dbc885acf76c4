#version 460
// Flash attention on float matrix units, for long prompts. A subgroup keeps M rows' queries, scores and results in its
// registers, and all subgroups read one copy of the history, which passes through two tiles of shared memory by turns.
//
// A tile has the keys of STEP pages, or STEP patches of the whole segment's values. Which lane holds which element of a
// fragment is not known, so scores and weights change hands through the subgroup's own corner.

#include "attention_fragments.glsl"

const uint KEY_TILES = SEGMENT_PAGES / STEP, VALUE_TILES = (PATCHES + STEP - 1) / STEP;
const uint KEY_PITCH = PLANES + 1, VALUE_PITCH = 2 * STEP + 1, TILE = SEGMENT * VALUE_PITCH, CORNER_PITCH = 5;
// The threads that fetch from one page, and the cells of each.
const uint KEY_THREADS = THREADS / STEP, KEY_CELLS = (PLANES * PAGE + KEY_THREADS - 1) / KEY_THREADS;
const uint VALUE_THREADS = THREADS / SEGMENT_PAGES, VALUE_CELLS = 2 * STEP * PAGE / VALUE_THREADS;
// The lanes that share a row, and how many of a page's fours each has.
const uint ROW_LANES = LANES / M, FOURS = 4 / ROW_LANES;

shared uvec4 tiles[2 * TILE], corners[ROWS * CORNER_PITCH];

uvec4 next_keys[KEY_CELLS], next_values[VALUE_CELLS];
Left(float16_t) queries[PATCHES * DEEP], weights[SEGMENT_PAGES * DEEP];
Fragment(float) total[PATCHES * WIDE], sum[STEP * WIDE];
vec4 scores[SEGMENT_PAGES * FOURS];
float sums[2 * FOURS];  // of the weights in even pages, and in odd ones
vec2 state = vec2(LOWEST, 0.0);
uint tile = 0;

#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#define FIRST_ROW (gl_SubgroupID * M)
#define ROW (FIRST_ROW + gl_SubgroupInvocationID % M)
#define PART (gl_SubgroupInvocationID / M)

bool has_plane(uint plane) { return PATCHES == 8 || plane < PLANES; }

void fetch_keys(uint segment, uint index) {
    Address side = head_in_page(segment * SEGMENT_PAGES + index * STEP + THREAD / KEY_THREADS, 0);
    EACH(i, KEY_CELLS) {
        uint cell = i * KEY_THREADS + THREAD % KEY_THREADS;
        if (has_plane(cell / PAGE)) next_keys[i] = fetch_cell(side, KEY_BITS, cell / PAGE, cell % PAGE);
    }
}

void fetch_values(uint segment, uint index) {
    Address side = head_in_page(segment * SEGMENT_PAGES + THREAD / VALUE_THREADS, 1);
    EACH(i, VALUE_CELLS) {
        uint cell = i * VALUE_THREADS + THREAD % VALUE_THREADS, plane = 2 * STEP * index + cell / PAGE;
        if (has_plane(plane)) next_values[i] = fetch_cell(side, VALUE_BITS, plane, cell % PAGE);
    }
}

// All subgroups have passed the last tile's barrier, so none still reads the one before.
void share_keys() {
    tile = TILE - tile;
    EACH(i, KEY_CELLS) {
        uint cell = i * KEY_THREADS + THREAD % KEY_THREADS, line = THREAD / KEY_THREADS * PAGE + cell % PAGE;
        if (has_plane(cell / PAGE)) tiles[tile + line * KEY_PITCH + cell / PAGE] = as_halves(next_keys[i], KEY_BITS, cell / PAGE);
    }
    barrier();
}

void share_values(uint segment, uint index) {
    tile = TILE - tile;
    EACH(i, VALUE_CELLS) {
        uint cell = i * VALUE_THREADS + THREAD % VALUE_THREADS, line = THREAD / VALUE_THREADS * PAGE + cell % PAGE;
        uvec4 halves = value_halves(next_values[i], 2 * STEP * index + cell / PAGE, segment * SEGMENT + line);
        tiles[tile + line * VALUE_PITCH + cell / PAGE] = halves;
    }
    barrier();
}

// Two patches at a time.
void load_queries() {
    EACH(pair, (PATCHES + 1) / 2) {
        subgroupBarrier();
        EACH(i, FOURS) {
            uint quad = PART * FOURS + i;
            corners[ROW * CORNER_PITCH + quad] = query_cell(ROW, min(4 * pair + quad, PLANES - 1));
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) if (2 * pair * DEEP + piece < PATCHES * DEEP) {
            uint at = FIRST_ROW * CORNER_PITCH + piece * K / 8;
            coopMatLoad(queries[2 * pair * DEEP + piece], corners, at, CORNER_PITCH, BY_ROW);
        }
    }
}

void score_tile(uint index) {
    EACH(at, STEP * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(piece, PATCHES * DEEP) EACH(at, STEP * WIDE) {
        Right(float16_t) keys;
        coopMatLoad(keys, tiles, tile + at * N * KEY_PITCH + piece * K / 8, KEY_PITCH, BY_COLUMN);
        sum[at] = coopMatMulAdd(queries[piece], keys, sum[at]);
    }
    EACH(page, STEP) {
        subgroupBarrier();
        EACH(j, WIDE) coopMatStore(sum[page * WIDE + j], corners, FIRST_ROW * CORNER_PITCH + j * N / 4, CORNER_PITCH, BY_ROW);
        subgroupBarrier();
        EACH(i, FOURS) {
            precise vec4 scaled = uintBitsToFloat(corners[ROW * CORNER_PITCH + PART * FOURS + i]) * scale;
            scores[(index * STEP + page) * FOURS + i] = scaled;
        }
    }
}

// Adds by pairs the sums of a page's fours, of which this lane has those from `first` on.
float sum_of_page(uint first) {
    precise float result = sums[first];
    if (FOURS > 1) result += sums[first + 1 % FOURS];
    if (FOURS > 2) result += sums[first + 2 % FOURS] + sums[first + 3 % FOURS];
    EACH(bit, ROW_LANES / 2) result += subgroupShuffleXor(result, M << bit);
    return result;
}

void weigh_segment(uint segment) {
    ivec2 seen = seen_by(ROW, segment);
    if (!sees_all(seen)) EACH(at, SEGMENT_PAGES * FOURS) {
        scores[at] = masked(scores[at], at / FOURS * 4 + PART * FOURS + at % FOURS, seen);
    }
    float maximum = LOWEST;
    EACH(at, SEGMENT_PAGES * FOURS) maximum = max(maximum, greatest(scores[at]));
    EACH(bit, ROW_LANES / 2) maximum = max(maximum, subgroupShuffleXor(maximum, M << bit));
    EACH(at, 2 * FOURS) sums[at] = 0.0;
    EACH(pair, SEGMENT_PAGES / 2) {
        uvec2 halves[2 * FOURS];
        EACH(at, 2 * FOURS) halves[at] = weigh(scores[2 * pair * FOURS + at], maximum, seen, sums[at]);
        subgroupBarrier();
        EACH(at, 2 * FOURS) {
            uint four = at / FOURS * 4 + PART * FOURS + at % FOURS, quad = ROW * CORNER_PITCH + four / 2;
            if (FOURS == 1) EACH(word, 2) corners[quad][four % 2 * 2 + word] = halves[at][word];
            else if (at % 2 == 1) corners[quad] = uvec4(halves[at & ~1u], halves[at]);
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) {
            uint at = FIRST_ROW * CORNER_PITCH + piece * K / 8;
            coopMatLoad(weights[2 * pair * DEEP + piece], corners, at, CORNER_PITCH, BY_ROW);
        }
    }
    precise float weight_sum = sum_of_page(0) + sum_of_page(FOURS);
    fold_row(state, vec2(maximum, weight_sum), ROW, PART == 0);
}

void sum_tile(uint index) {
    EACH(at, STEP * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(piece, SEGMENT_PAGES * DEEP) EACH(at, STEP * WIDE) if (index * STEP + at / WIDE < PATCHES) {
        Right(float16_t) values;
        coopMatLoad(values, tiles, tile + piece * K * VALUE_PITCH + at * N / 8, VALUE_PITCH, BY_ROW);
        sum[at] = coopMatMulAdd(weights[piece], values, sum[at]);
    }
    Fragment(float) old_factor, new_factor;
    LOAD_FOR_ROWS(old_factor, old_factors, FIRST_ROW);
    LOAD_FOR_ROWS(new_factor, new_factors, FIRST_ROW);
    EACH(at, STEP * WIDE) if (index * STEP + at / WIDE < PATCHES) {
        fold_fragment(total[index * STEP * WIDE + at], sum[at], old_factor, new_factor);
    }
}

void carry(bool loads) {
    carry_state(state, ROW, loads, PART == 0, 0);
    EACH(at, PATCHES * WIDE) carry_fragment(total[at], FIRST_ROW, at * N, loads, 0);
}

void main() {
    if (!find_item()) return;
    fetch_keys(first_segment, 0);
    find_results(THREAD);
    load_queries();
    EACH(at, PATCHES * WIDE) total[at] = Fragment(float)(0.0);
    barrier();
    if (resumes()) carry(true);

    for (uint segment = first_segment; segment < end_segment; segment++) {
        EACH(index, KEY_TILES) {
            share_keys();
            if (index + 1 < KEY_TILES) fetch_keys(segment, index + 1);
            else fetch_values(segment, 0);
            score_tile(index);
        }
        weigh_segment(segment);
        EACH(index, VALUE_TILES) {
            share_values(segment, index);
            if (index + 1 < VALUE_TILES) fetch_values(segment, index + 1);
            else fetch_keys(segment + 1, 0);
            sum_tile(index);
        }
    }
    carry(false);
}
