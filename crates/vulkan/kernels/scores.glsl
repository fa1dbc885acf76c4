// A token's scores, and the keys by which its experts are chosen. It is part of route.comp, and mirrors scalar/route.rs.

// With LOGITS, as `RoutingRule::ranks_logits` allows, the logits are the keys and there are no scores.
const uint SOFTMAX_SCORES = 0, SIGMOID_SCORES = 1, SQRT_SOFTPLUS_SCORES = 2, LOGITS = 3;
const uint GROUP_SIZE = WIDTH / EXPERT_GROUPS;
const int LEAST_KEY = 1 << 31;

shared float scores[CHOOSE && SCORING != LOGITS ? WIDTH : 1], block_sums[BLOCKS];
shared int block_bests[BLOCKS], group_keys[EXPERT_GROUPS];

// Maps a float's bits to an integer with the total order, and back.
int ordered(int bits) { return bits ^ int(uint(bits >> 31) >> 1); }
int key_of(float x) { return ordered(floatBitsToInt(x)); }
float value_of(int key) { return intBitsToFloat(ordered(key)); }

void set_score(uint expert, float score) {
    scores[expert] = score;
    precise float key = score;
    if (SELECTION_BIASED) key += Floats(selection_biases).at[expert];
    keys[expert] = key_of(SELECTION_BIASED ? settle(key) : key);
}

// A softmax needs all logits first, so they stand in as keys until `softmax` has run.
void load_score(uint expert) {
    precise float x = Floats(logits).at[GROUP_Y * WIDTH + expert];
    if (BIASED) x += Floats(biases).at[expert];
    if (BIASED) x = settle(x);
    if (SCORING == SIGMOID_SCORES) {
        set_score(expert, sigmoid(x));
    } else if (SCORING == SQRT_SOFTPLUS_SCORES) {
        float square = softplus(x);
        precise float root = square * reciprocal_root(square);
        set_score(expert, root);
    } else {
        keys[expert] = key_of(x);
    }
}

void softmax() {
    uint thread = gl_LocalInvocationID.x;
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        int best = LEAST_KEY;
        for (uint expert = block * BLOCK; expert < min(block * BLOCK + BLOCK, WIDTH); expert++) best = max(best, keys[expert]);
        block_bests[block] = best;
    }
    barrier();
    int best = LEAST_KEY;
    for (uint block = 0; block < BLOCKS; block++) best = max(best, block_bests[block]);
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        precise float gap = value_of(keys[expert]) - value_of(best);
        scores[expert] = exponential(gap);
    }
    barrier();
    for (uint block = thread; block < BLOCKS; block += THREADS) {
        precise float sum = 0.0;
        for (uint expert = block * BLOCK; expert < min(block * BLOCK + BLOCK, WIDTH); expert++) sum += scores[expert];
        block_sums[block] = sum;
    }
    barrier();
    precise float sum = 0.0;
    for (uint block = 0; block < BLOCKS; block++) sum += block_sums[block];
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        precise float score = scores[expert] * reciprocal(sum);
        set_score(expert, score);
    }
    barrier();
}

void keep_best_groups() {
    uint thread = gl_LocalInvocationID.x;
    for (uint group = thread; group < EXPERT_GROUPS; group += THREADS) {
        int best = LEAST_KEY, second = LEAST_KEY;
        for (uint i = 0; i < GROUP_SIZE; i++) {
            int key = keys[group * GROUP_SIZE + i];
            second = max(second, min(best, key));
            best = max(best, key);
        }
        precise float sum = value_of(best) + (SUMS_TWO ? value_of(second) : 0.0);
        group_keys[group] = key_of(sum);
    }
    barrier();
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        uint group = expert / GROUP_SIZE, rank = 0;
        for (uint other = 0; other < EXPERT_GROUPS; other++) {
            rank += uint(group_keys[other] > group_keys[group] || group_keys[other] == group_keys[group] && other < group);
        }
        if (rank >= USED_GROUPS) keys[expert] = ordered(int(0xff800000u));  // minus infinity
    }
    barrier();
}
