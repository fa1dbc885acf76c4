#version 460
// Attention with the scalar code's bits. THREADS is a segment. They form ITEMS teams, which share out the rows, so
// that a thread takes ITEMS positions and then ITEMS dimensions, and uses each word of shared memory so many times.

#include "attention.glsl"

const uint TEAM = THREADS / ITEMS, TEAM_ROWS = ROWS / ITEMS, DIMENSIONS = (VALUE_SIZE + THREADS - 1) / THREADS;
// An odd pitch keeps pages out of each other's banks.
const uint PAGE_PITCH = PAGE / 4 + 1, ROW_PITCH = SEGMENT_PAGES * PAGE_PITCH;
shared vec4 queries[ROWS * PLANES * 2], weights[ROWS * ROW_PITCH], by_page[ROWS * 2];
shared vec2 factors[ROWS];
shared Address listed_values[LISTS > 0 ? SEGMENT : 1];

#define MEMBER (gl_LocalInvocationID.x % TEAM)
#define ROW(row) (gl_LocalInvocationID.x / TEAM * TEAM_ROWS + (row))
#define WEIGHT(row, at) weights[ROW(row) * ROW_PITCH + (at) / PAGE * PAGE_PITCH + (at) % PAGE / 4][(at) % 4]

// Leaves each row's scores in `weights`, and returns with `score` holding this thread's.
float score[ROWS];
void score_segment(uint segment) {
    Address keys[ITEMS];
    uvec4 next[ITEMS * 2];
    EACH(item, ITEMS) {
        uint page = segment * SEGMENT_PAGES + (item * TEAM + MEMBER) / PAGE;
        keys[item] = head_of(page, MEMBER % PAGE, 0);
        if (LISTS > 0 && gl_LocalInvocationID.x < TEAM) listed_values[item * TEAM + MEMBER] = head_of(page, MEMBER % PAGE, 1);
        EACH(i, 2) next[item * 2 + i] = fetch_cell(keys[item], KEY_BITS, i, MEMBER % PAGE);
    }
    precise float sum[ROWS];
    EACH(at, ROWS) sum[at] = 0.0;
    [[dont_unroll]] for (uint first = 0; first < PLANES; first += 2) {
        uvec4 cells[ITEMS * 2];
        EACH(at, ITEMS * 2) cells[at] = next[at];
        if (first + 2 < PLANES) EACH(at, ITEMS * 2) next[at] = fetch_cell(keys[at / 2], KEY_BITS, first + 2 + at % 2, MEMBER % PAGE);
        EACH(four, 4) {
            vec4 key[ITEMS];
            EACH(item, ITEMS) key[item] = cell_values(cells[item * 2 + four / 2], KEY_BITS, first + four / 2, four % 2);
            EACH(row, TEAM_ROWS) {
                vec4 query = queries[(ROW(row) * PLANES + first) * 2 + four];
                EACH(i, 4) EACH(item, ITEMS) sum[row * ITEMS + item] = fma(query[i], key[item][i], sum[row * ITEMS + item]);
            }
        }
    }
    EACH(row, TEAM_ROWS) EACH(item, ITEMS) {
        uint at = row * ITEMS + item;
        int position = int(item * TEAM + MEMBER);
        ivec2 seen = seen_by(ROW(row), segment);
        sum[at] *= scale;
        score[at] = position >= seen.x && position < seen.y ? sum[at] : LOWEST;
        WEIGHT(row, item * TEAM + MEMBER) = score[at];
    }
}

float row_maximum(uint row) { return greatest(max(by_page[2 * row], by_page[2 * row + 1])); }

float add_in_order(float start, vec4 x) {
    precise float sum = start + x.x + x.y + x.z + x.w;
    return sum;
}

// Turns the scores into weights, and folds the segment into the state of row `thread`.
void weigh_segment(inout vec2 state) {
    uint thread = gl_LocalInvocationID.x;
    barrier();
    if (thread < ROWS * SEGMENT_PAGES) {
        float maximum = LOWEST;
        EACH(i, PAGE / 4) maximum = max(maximum, greatest(weights[thread * PAGE_PITCH + i]));
        by_page[thread / 4][thread % 4] = maximum;
    }
    barrier();
    float own_maximum = row_maximum(min(thread, ROWS - 1));
    EACH(row, TEAM_ROWS) {
        float maximum = row_maximum(ROW(row));
        EACH(item, ITEMS) {
            precise float gap = score[row * ITEMS + item] - maximum;
            WEIGHT(row, item * TEAM + MEMBER) = score[row * ITEMS + item] == LOWEST ? 0.0 : round11(exponential(gap));
        }
    }
    barrier();
    if (thread < ROWS * SEGMENT_PAGES) {
        float sum = 0.0;
        EACH(i, PAGE / 4) sum = add_in_order(sum, weights[thread * PAGE_PITCH + i]);
        by_page[thread / 4][thread % 4] = sum;
    }
    barrier();
    if (thread < ROWS) {
        float sum = add_in_order(add_in_order(0.0, by_page[2 * thread]), by_page[2 * thread + 1]);
        factors[thread] = fold(state, vec2(own_maximum, sum));
    }
    barrier();
}

// Of dimension `first + item`, where `first` is a multiple of ITEMS.
float value_at(Address side, uint first, uint item, uint position) {
    uint start = (first / 8 * PAGE * 8 + first % 8) * VALUE_BITS, bit = (position * 8 + item) * VALUE_BITS;
    uint word = Words(after(side, start / 32 * 4)).at[bit / 32], shift = (ITEMS * VALUE_BITS < 32 ? start % 32 : 0) + bit % 32;
    if (VALUE_BITS == 16) return from_half(word >> shift);
    uint scales = Words(scales_of(side, VALUE_BITS)).at[first / 64 * PAGE + position];
    return float(bitfieldExtract(int(word), int(shift), int(VALUE_BITS))) * cell_scale(scales, first / 8);
}

float listed_value(uint entry, uint dimension) {
    return from_half(Words(listed_values[entry]).at[dimension / 2] >> dimension % 2 * 16);
}

uint first_dimension(uint d) { return d * THREADS + MEMBER * ITEMS; }

float total[DIMENSIONS * ROWS];
void sum_values(uint d, uint segment) {
    precise float sum[ROWS];
    EACH(at, ROWS) sum[at] = 0.0;
    [[dont_unroll]] for (uint page = 0; page < SEGMENT_PAGES && segment * SEGMENT + page * PAGE <= last_position; page++) {
        Address side = LISTS > 0 ? Address(0) : head_in_page(segment * SEGMENT_PAGES + page, 1);
        uint last = last_position - segment * SEGMENT - page * PAGE;
        float values[PAGE * ITEMS];
        EACH(at, PAGE * ITEMS) {
            if (LISTS > 0) values[at] = listed_value(page * PAGE + at / ITEMS, first_dimension(d) + at % ITEMS);
            else values[at] = value_at(side, first_dimension(d), at % ITEMS, at / ITEMS);
        }
        if (last < PAGE - 1) EACH(at, PAGE * ITEMS) values[at] = at / ITEMS <= last ? values[at] : 0.0;
        EACH(four, PAGE / 4) EACH(row, TEAM_ROWS) {
            vec4 weight = weights[ROW(row) * ROW_PITCH + page * PAGE_PITCH + four];
            EACH(i, 4) EACH(item, ITEMS) {
                sum[row * ITEMS + item] = fma(weight[i], values[(4 * four + i) * ITEMS + item], sum[row * ITEMS + item]);
            }
        }
    }
    EACH(at, ROWS) {
        vec2 factor = factors[ROW(at / ITEMS)];
        precise float next = total[d * ROWS + at] * factor.x + sum[at] * factor.y;
        total[d * ROWS + at] = next;
    }
}

// Stores the live rows' results, or loads them.
void carry(inout vec2 state, bool loads, uint further) {
    uint thread = gl_LocalInvocationID.x;
    if (thread < ROWS && row_lives(thread)) {
        if (loads) state = Vec2s(states).at[row_result(thread)];
        else Vec2sOut(states).at[row_result(thread) + further] = state;
    }
    EACH(row, TEAM_ROWS) if (row_lives(ROW(row))) EACH(d, DIMENSIONS) if (first_dimension(d) < VALUE_SIZE) EACH(item, ITEMS) {
        uint at = (row_result(ROW(row)) + further) * VALUE_SIZE + first_dimension(d) + item;
        if (loads) total[d * ROWS + row * ITEMS + item] = Floats(vectors).at[at];
        else FloatsOut(vectors).at[at] = total[d * ROWS + row * ITEMS + item];
    }
}

void main() {
    if (!find_item()) return;
    for (uint at = gl_LocalInvocationID.x; at < ROWS * PLANES; at += THREADS) {
        uvec4 cell = query_cell(at / PLANES, at % PLANES);
        EACH(i, 2) queries[2 * at + i] = vec4(from_halves(cell[2 * i]), from_halves(cell[2 * i + 1]));
    }
    vec2 state = vec2(LOWEST, 0.0);
    EACH(at, DIMENSIONS * ROWS) total[at] = 0.0;
    if (resumes()) carry(state, true, 0);

    for (uint segment = first_segment; segment < end_segment; segment++) {
        barrier();
        score_segment(segment);
        weigh_segment(state);
        EACH(d, DIMENSIONS) if (first_dimension(d) < VALUE_SIZE) sum_values(d, segment);
        if (!SPLIT) continue;
        carry(state, false, (segment - first_segment) * HEADS);
        state = vec2(LOWEST, 0.0);
        EACH(at, DIMENSIONS * ROWS) total[at] = 0.0;
    }
    if (!SPLIT) carry(state, false, 0);
}
