// The softmax of a segment whose scores are in shared memory. A kernel declares `scores`, with SCORE_PITCH quads for
// each row. The weights go there too, as f16, from WEIGHTS on and with WEIGHT_PITCH quads for each row.

const uint ROW_ITEMS = (ROWS * 8 + THREADS - 1) / THREADS;
shared float old_factors[ROWS], new_factors[ROWS];
vec2 state[ROW_ITEMS];

vec4 masked(vec4 four, uint index, ivec2 seen) {
    ivec4 positions = 4 * int(index) + ivec4(0, 1, 2, 3);
    return mix(mix(vec4(LOWEST), four, lessThan(positions, seen.yyyy)), vec4(LOWEST), lessThan(positions, seen.xxxx));
}

// Eight lanes share a row.
void weigh_row(uint item, uint row, uint lane, uint segment) {
    ivec2 seen = seen_by(row, segment);
    precise vec4 score[4];
    EACH(i, 4) score[i] = uintBitsToFloat(scores[row * SCORE_PITCH + i * 8 + lane]) * scale;
    if (seen.x > 0 || seen.y < int(SEGMENT)) EACH(i, 4) score[i] = masked(score[i], i * 8 + lane, seen);
    float maximum = LOWEST;
    EACH(i, 4) maximum = max(maximum, greatest(score[i]));
    EACH(bit, 3) maximum = max(maximum, subgroupShuffleXor(maximum, 1u << bit));
    precise vec4 sums = vec4(0.0);
    EACH(i, 4) {
        vec4 weights;
        EACH(e, 4) weights[e] = weight_of(score[i][e], origin_of(maximum, seen));
        sums += weights;
        uvec2 halves = uvec2(packFloat2x16(f16vec2(weights.xy)), packFloat2x16(f16vec2(weights.zw)));
        EACH(word, 2) scores[WEIGHTS + row * WEIGHT_PITCH + i * 4 + lane / 2][lane % 2 * 2 + word] = halves[word];
    }
    sums += subgroupShuffleXor(sums, 4);
    precise float weight_sum = sum_by_pairs(sums);
    EACH(bit, 2) weight_sum += subgroupShuffleXor(weight_sum, 1u << bit);
    if (SPLIT) state[item] = vec2(LOWEST, 0.0);
    vec2 factors = fold(state[item], vec2(maximum, weight_sum));
    if (lane == 0) {
        old_factors[row] = factors.x;
        new_factors[row] = factors.y;
    }
}

void weigh_rows(uint thread, uint segment) {
    EACH(item, ROW_ITEMS) if (item * THREADS + thread < ROWS * 8) {
        weigh_row(item, (item * THREADS + thread) / 8, thread % 8, segment);
    }
}

void carry_states(uint thread, bool loads, uint further) {
    EACH(item, ROW_ITEMS) if (item * THREADS + thread < ROWS * 8) {
        carry_state(state[item], (item * THREADS + thread) / 8, loads, thread % 8 == 0, further);
    }
}
