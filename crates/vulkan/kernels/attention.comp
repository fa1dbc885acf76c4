#version 460
// Attention with the scalar code's bits. THREADS is a segment: a thread takes a position, and then dimensions.

#include "attention.glsl"

const uint DIMENSIONS = (HEAD_SIZE + THREADS - 1) / THREADS;
shared vec4 queries[ROWS * PLANES * 2], factors[ROWS];
shared float weights[ROWS * SEGMENT], by_page[ROWS * SEGMENT_PAGES];

// Leaves each row's scores in `weights`, and returns with `score` holding this thread's.
float score[ROWS];
void score_segment(uint segment) {
    uint thread = gl_LocalInvocationID.x, position = segment * SEGMENT + thread;
    Address keys = head_in_page(position / PAGE, 0);
    precise float sum[ROWS];
    EACH(row, ROWS) sum[row] = 0.0;
    for (uint first = 0; first < PLANES; first += 2) EACH(four, 4) {
        uint plane = first + four / 2;
        vec4 key = cell_values(fetch_cell(keys, KEY_BITS, plane, position % PAGE), KEY_BITS, plane, four % 2);
        EACH(row, ROWS) {
            vec4 query = queries[(row * PLANES + first) * 2 + four];
            EACH(i, 4) sum[row] = fma(query[i], key[i], sum[row]);
        }
    }
    EACH(row, ROWS) {
        sum[row] *= scale;
        uint own = min(row_position(row), last_position);
        score[row] = position <= own && position >= first_seen(own) ? sum[row] : LOWEST;
        weights[row * SEGMENT + thread] = score[row];
    }
}

// Turns the scores into weights, and folds the segment into the state of row `thread`.
void weigh_segment(inout vec2 state) {
    uint thread = gl_LocalInvocationID.x;
    barrier();
    if (thread < ROWS * SEGMENT_PAGES) {
        float maximum = LOWEST;
        EACH(i, PAGE) maximum = max(maximum, weights[thread * PAGE + (i + thread / 2) % PAGE]);
        by_page[thread] = maximum;
    }
    barrier();
    vec2 segment = vec2(LOWEST, 0.0);
    EACH(row, ROWS) {
        float maximum = LOWEST;
        EACH(page, SEGMENT_PAGES) maximum = max(maximum, by_page[row * SEGMENT_PAGES + page]);
        precise float gap = score[row] - maximum;
        weights[row * SEGMENT + thread] = score[row] == LOWEST ? 0.0 : round11(exponential(gap));
        if (row == thread) segment.x = maximum;
    }
    barrier();
    if (thread < ROWS * SEGMENT_PAGES) {
        precise float sum = 0.0;
        EACH(i, PAGE) sum += weights[thread * PAGE + i];
        by_page[thread] = sum;
    }
    barrier();
    if (thread < ROWS) {
        precise float sum = 0.0;
        EACH(page, SEGMENT_PAGES) sum += by_page[thread * SEGMENT_PAGES + page];
        factors[thread].xy = fold(state, vec2(segment.x, sum));
    }
    barrier();
}

float value_at(Address side, uint dimension, uint position) {
    uint bit = (dimension / 8 * PAGE + position) * 8 * VALUE_BITS + dimension % 8 * VALUE_BITS;
    uint word = Words(side).at[bit / 32];
    if (VALUE_BITS == 16) return from_half(word >> bit % 32);
    uint scales = Words(scales_of(side, VALUE_BITS)).at[dimension / 64 * PAGE + position];
    return float(bitfieldExtract(int(word), int(bit % 32), int(VALUE_BITS))) * cell_scale(scales, dimension / 8);
}

void main() {
    if (!find_item()) return;
    uint thread = gl_LocalInvocationID.x;
    for (uint at = thread; at < ROWS * PLANES; at += THREADS) {
        uvec4 cell = query_cell(at / PLANES, at % PLANES);
        EACH(i, 2) queries[2 * at + i] = vec4(from_halves(cell[2 * i]), from_halves(cell[2 * i + 1]));
    }
    vec2 state = vec2(LOWEST, 0.0);
    precise float total[DIMENSIONS * ROWS];
    EACH(at, DIMENSIONS * ROWS) total[at] = 0.0;
    if (resumes()) {
        if (thread < ROWS && row_lives(thread)) state = Vec2s(states).at[row_result(thread)];
        EACH(row, ROWS) EACH(d, DIMENSIONS) if (row_lives(row) && d * THREADS + thread < HEAD_SIZE) {
            total[d * ROWS + row] = Floats(vectors).at[row_result(row) * HEAD_SIZE + d * THREADS + thread];
        }
    }

    for (uint segment = first_segment; segment < end_segment; segment++) {
        barrier();
        score_segment(segment);
        weigh_segment(state);
        EACH(d, DIMENSIONS) if (d * THREADS + thread < HEAD_SIZE) {
            uint dimension = d * THREADS + thread, first = segment * SEGMENT;
            precise float sum[ROWS];
            EACH(row, ROWS) sum[row] = 0.0;
            for (uint at = 0; at < SEGMENT && first + at <= last_position; at += PAGE) {
                Address values = head_in_page((first + at) / PAGE, 1);
                EACH(i, PAGE) {
                    float stored = value_at(values, dimension, i), value = first + at + i <= last_position ? stored : 0.0;
                    EACH(row, ROWS) sum[row] = fma(weights[row * SEGMENT + at + i], value, sum[row]);
                }
            }
            EACH(row, ROWS) total[d * ROWS + row] = total[d * ROWS + row] * factors[row].x + sum[row] * factors[row].y;
        }
        if (!SPLIT && segment + 1 < end_segment) continue;
        uint further = SPLIT ? (segment - first_segment) * HEADS : 0;
        if (thread < ROWS && row_lives(thread)) Vec2sOut(states).at[row_result(thread) + further] = state;
        EACH(row, ROWS) EACH(d, DIMENSIONS) if (row_lives(row) && d * THREADS + thread < HEAD_SIZE) {
            FloatsOut(vectors).at[(row_result(row) + further) * HEAD_SIZE + d * THREADS + thread] = total[d * ROWS + row];
        }
        state = vec2(LOWEST, 0.0);
        EACH(at, DIMENSIONS * ROWS) total[at] = 0.0;
    }
}
