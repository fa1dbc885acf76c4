#version 460
// Flash attention on float matrix units, for long prompts. A subgroup keeps M rows' queries, scores and results in its
// registers, and all subgroups read one copy of the history, which passes through two tiles of shared memory by turns.
//
// A tile has up to 8 patches of the keys of STEP pages, or STEP patches of the whole segment's values. Which lane holds
// which element of a fragment is not known, so scores and weights change hands through the subgroup's own corner.
//
// Large heads do not fit one subgroup's registers, so a team of ACROSS = 2 then shares the M rows. Each member scores
// every other page, and sums every other patch of the values.

#include "attention_fragments.glsl"

const uint KEY_PLANES = PLANES < 16 ? PLANES : 16, DEPTHS = (PATCHES + 7) / 8;
const uint KEY_TILES = SEGMENT_PAGES / STEP * DEPTHS, VALUE_TILES = (PATCHES + STEP - 1) / STEP;
const uint KEY_PITCH = KEY_PLANES + 1, VALUE_PITCH = 2 * STEP + 1, TILE = SEGMENT * VALUE_PITCH;
const uint CORNER_PITCH = 5, WEIGHT_PITCH = SEGMENT / 8 + 1;
// A member's part of a tile, of a segment and of a head.
const uint OWN_STEP = STEP / ACROSS, OWN_PAGES = SEGMENT_PAGES / ACROSS, OWN_PATCHES = (PATCHES + ACROSS - 1) / ACROSS;
// The threads that fetch from one page, and the cells of each.
const uint KEY_THREADS = THREADS / STEP, KEY_CELLS = (KEY_PLANES * PAGE + KEY_THREADS - 1) / KEY_THREADS;
const uint VALUE_THREADS = THREADS / SEGMENT_PAGES, VALUE_CELLS = 2 * STEP * PAGE / VALUE_THREADS;
// The lanes that share a row, and how many of a page's fours each has.
const uint ROW_LANES = LANES / M, FOURS = 4 / ROW_LANES;

shared uvec4 tiles[2 * TILE], corners[ACROSS * ROWS * CORNER_PITCH];

uvec4 next_keys[KEY_CELLS], next_values[VALUE_CELLS];
Left(float16_t) queries[PATCHES * DEEP], weights[SEGMENT_PAGES * DEEP];
Fragment(float) total[OWN_PATCHES * WIDE], sum[OWN_STEP * WIDE];
vec4 scores[OWN_PAGES * FOURS];
float sums[2 * FOURS];  // of the weights in even pages, and in odd ones; a member of a team has only one kind
uvec2 weighed[2 * FOURS];  // two pages of weights
vec2 state = vec2(LOWEST, 0.0);
uint tile = 0;

#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#define MEMBER (gl_SubgroupID % ACROSS)
#define FIRST_ROW (gl_SubgroupID / ACROSS * M)
#define ROW (FIRST_ROW + gl_SubgroupInvocationID % M)
#define PART (gl_SubgroupInvocationID / M)
#define CORNER (gl_SubgroupID * M * CORNER_PITCH)
#define LINE_OF(subgroup) (((subgroup) * M + gl_SubgroupInvocationID % M) * CORNER_PITCH)
#define LINE LINE_OF(gl_SubgroupID)

// The page or patch that is this member's at an index.
uint own(uint index) { return index * ACROSS + MEMBER; }

bool has_plane(uint plane) { return PATCHES % 8 == 0 || plane < PLANES; }
bool has_patch(uint index) { return index < OWN_PATCHES && (PATCHES % ACROSS == 0 || own(index) < PATCHES); }

// Where the fragment at an index starts, in positions or dimensions.
uint own_start(uint index) { return own(index / WIDE) * 16 + index % WIDE * N; }

void fetch_keys(uint segment, uint index) {
    Address side = head_in_page(segment * SEGMENT_PAGES + index / DEPTHS * STEP + THREAD / KEY_THREADS, 0);
    EACH(i, KEY_CELLS) {
        uint cell = i * KEY_THREADS + THREAD % KEY_THREADS, plane = index % DEPTHS * 16 + cell / PAGE;
        if (has_plane(plane)) next_keys[i] = fetch_cell(side, KEY_BITS, plane, cell % PAGE);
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
void share_keys(uint index) {
    tile = TILE - tile;
    EACH(i, KEY_CELLS) {
        uint cell = i * KEY_THREADS + THREAD % KEY_THREADS, line = THREAD / KEY_THREADS * PAGE + cell % PAGE;
        uint plane = index % DEPTHS * 16 + cell / PAGE;
        if (has_plane(plane)) tiles[tile + line * KEY_PITCH + cell / PAGE] = as_halves(next_keys[i], KEY_BITS, plane);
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
            corners[LINE + quad] = query_cell(ROW, min(4 * pair + quad, PLANES - 1));
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) if (2 * pair * DEEP + piece < PATCHES * DEEP) {
            coopMatLoad(queries[2 * pair * DEEP + piece], corners, CORNER + piece * K / 8, CORNER_PITCH, BY_ROW);
        }
    }
}

void score_tile(uint index) {
    uint first = index % DEPTHS * 8 * DEEP;
    if (first == 0) EACH(at, OWN_STEP * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(piece, KEY_PLANES / 2 * DEEP) if (first + piece < PATCHES * DEEP) EACH(at, OWN_STEP * WIDE) {
        Right(float16_t) keys;
        coopMatLoad(keys, tiles, tile + own_start(at) * KEY_PITCH + piece * K / 8, KEY_PITCH, BY_COLUMN);
        sum[at] = coopMatMulAdd(queries[first + piece], keys, sum[at]);
    }
    if (index % DEPTHS == DEPTHS - 1) EACH(page, OWN_STEP) {
        subgroupBarrier();
        EACH(j, WIDE) coopMatStore(sum[page * WIDE + j], corners, CORNER + j * N / 4, CORNER_PITCH, BY_ROW);
        subgroupBarrier();
        EACH(i, FOURS) {
            precise vec4 scaled = uintBitsToFloat(corners[LINE + PART * FOURS + i]) * scale;
            scores[(index / DEPTHS * OWN_STEP + page) * FOURS + i] = scaled;
        }
    }
}

// Trades a row's value with the other member, through a word of the spare quad that ends a line of a corner.
float trade(float value, uint word) {
    if (PART == 0) corners[LINE + 4][word] = floatBitsToUint(value);
    barrier();
    return uintBitsToFloat(corners[LINE_OF(gl_SubgroupID ^ 1) + 4][word]);
}

// Adds by pairs the sums of a page's fours, of which this lane has those from `first` on.
float sum_of_page(uint first) {
    precise float result = sums[first];
    if (FOURS > 1) result += sums[first + 1 % FOURS];
    if (FOURS > 2) result += sums[first + 2 % FOURS] + sums[first + 3 % FOURS];
    EACH(bit, ROW_LANES / 2) result += subgroupShuffleXor(result, M << bit);
    return result;
}

// Which of a segment's fours is at an index of `scores`.
uint own_four(uint index) { return own(index / FOURS) * 4 + PART * FOURS + index % FOURS; }

// A subgroup alone takes two pages' weights through its corner.
void keep_weights(uint pair) {
    subgroupBarrier();
    EACH(at, 2 * FOURS) {
        uint four = own_four(at), quad = LINE + four / 2;
        if (FOURS == 1) EACH(word, 2) corners[quad][four % 2 * 2 + word] = weighed[at][word];
        else if (at % 2 == 1) corners[quad] = uvec4(weighed[at & ~1u], weighed[at]);
    }
    subgroupBarrier();
    EACH(piece, 2 * DEEP) coopMatLoad(weights[2 * pair * DEEP + piece], corners, CORNER + piece * K / 8, CORNER_PITCH, BY_ROW);
}

// A team pools its weights in the tiles, which nobody reads once the maxima are traded.
void pool_weights(uint pair) {
    EACH(at, 2 * FOURS) {
        uint four = own_four(2 * pair * FOURS + at), quad = ROW * WEIGHT_PITCH + four / 2;
        if (FOURS == 1) EACH(word, 2) tiles[quad][four % 2 * 2 + word] = weighed[at][word];
        else if (at % 2 == 1) tiles[quad] = uvec4(weighed[at & ~1u], weighed[at]);
    }
}

void weigh_segment(uint segment) {
    ivec2 seen = seen_by(ROW, segment);
    if (!sees_all(seen)) EACH(at, OWN_PAGES * FOURS) scores[at] = masked(scores[at], own_four(at), seen);
    float maximum = LOWEST;
    EACH(at, OWN_PAGES * FOURS) maximum = max(maximum, greatest(scores[at]));
    EACH(bit, ROW_LANES / 2) maximum = max(maximum, subgroupShuffleXor(maximum, M << bit));
    if (ACROSS > 1) maximum = max(maximum, trade(maximum, 0));
    EACH(at, 2 * FOURS) sums[at] = 0.0;
    EACH(pair, OWN_PAGES / 2) {
        EACH(at, 2 * FOURS) weighed[at] = weigh(scores[2 * pair * FOURS + at], maximum, seen, sums[at % (2 * FOURS / ACROSS)]);
        if (ACROSS > 1) pool_weights(pair);
        else keep_weights(pair);
    }
    precise float weight_sum = sum_of_page(0);
    if (ACROSS > 1) {
        weight_sum += trade(weight_sum, 1);
        EACH(piece, SEGMENT_PAGES * DEEP) {
            coopMatLoad(weights[piece], tiles, FIRST_ROW * WEIGHT_PITCH + piece * K / 8, WEIGHT_PITCH, BY_ROW);
        }
        barrier();
    } else {
        weight_sum += sum_of_page(FOURS);
    }
    fold_row(state, vec2(maximum, weight_sum), ROW, PART + MEMBER == 0);
}

void sum_tile(uint index) {
    EACH(at, OWN_STEP * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(piece, SEGMENT_PAGES * DEEP) EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        Right(float16_t) values;
        coopMatLoad(values, tiles, tile + piece * K * VALUE_PITCH + own_start(at) / 8, VALUE_PITCH, BY_ROW);
        sum[at] = coopMatMulAdd(weights[piece], values, sum[at]);
    }
    Fragment(float) old_factor, new_factor;
    LOAD_FOR_ROWS(old_factor, old_factors, FIRST_ROW);
    LOAD_FOR_ROWS(new_factor, new_factors, FIRST_ROW);
    EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        fold_fragment(total[index * OWN_STEP * WIDE + at], sum[at], old_factor, new_factor);
    }
}

void carry(bool loads) {
    carry_state(state, ROW, loads, PART + MEMBER == 0, 0);
    EACH(at, OWN_PATCHES * WIDE) if (has_patch(at / WIDE)) carry_fragment(total[at], FIRST_ROW, own_start(at), loads, 0);
}

void main() {
    if (!find_item()) return;
    fetch_keys(first_segment, 0);
    find_results(THREAD);
    load_queries();
    EACH(at, OWN_PATCHES * WIDE) total[at] = Fragment(float)(0.0);
    barrier();
    if (resumes()) carry(true);

    for (uint segment = first_segment; segment < end_segment; segment++) {
        EACH(index, KEY_TILES) {
            share_keys(index);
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
