// What comes before and after a recurrent layer's matrix, for TOKENS at a time. A thread takes one channel each of the
// query, the key and the value. Any beyond their sizes only meet the barriers.

#define HAS_CHANNEL(size) (THREADS == (size) || thread < (size))
#define HAS_KEY HAS_CHANNEL(KEY_SIZE)
#define HAS_VALUE HAS_CHANNEL(VALUE_SIZE)
#define SIZE_OF(side) ((side) == VALUE ? VALUE_SIZE : KEY_SIZE)

const uint SPAN = RECENT + TOKENS;
const uint NORMED_BLOCKS = ADVANCE || MAMBA ? 1 : TOKENS * (2 * KEY_SIZE > VALUE_SIZE ? 2 * KEY_SIZE : VALUE_SIZE) / BLOCK;
// A four of padding keeps blocks out of each other's banks.
shared vec4 normed[NORMED_BLOCKS * 9];
shared float squares[NORMED_BLOCKS];

float inputs[3 * SPAN], own_biases[3], own_gates[TOKENS], own_weight;
float own[4 * TOKENS];  // each of the LINES; or results
vec4 own_taps[3];

// The recent inputs move along in place, so their loads and stores must keep their order.
layout(buffer_reference, buffer_reference_align = 4) buffer Recent { float at[]; };
uint recent_at(uint side, uint i) { return (VALUE_SIZE + side * RECENT) * KEY_SIZE + i * SIZE_OF(side) + thread; }

// With the RECENT ones before them. Tokens past the end repeat the last.
void load_inputs(uint first) {
    EACH(side, 3) if (HAS_CHANNEL(SIZE_OF(side)) && (!PREPARE || side == VALUE || prepares_key())) {
        uint start = side == QUERY ? QUERY_COLUMN : side == KEY ? KEY_COLUMN : VALUE_COLUMN;
        uint column = start + (side == VALUE ? head : key_head) * SIZE_OF(side) + thread;
        Floats source = Floats(AT(side == QUERY ? query_inputs : side == KEY ? key_inputs : value_inputs));
        own_taps[side] = Vec4s(side == QUERY ? query_taps : side == KEY ? key_taps : value_taps).at[column];
        if (MAMBA) own_biases[side] = conv_biases == Address(0) ? 0.0 : Floats(conv_biases).at[column];
        EACH(i, SPAN) {
            uint at = first + i, token = first_token + min(at - RECENT, token_count - 1);
            if (at >= RECENT) inputs[side * SPAN + i] = source.at[token * WIDTH + column];
            else inputs[side * SPAN + i] = is_fresh ? 0.0 : Recent(state).at[recent_at(side, at)];
        }
    }
}

// Leaves a state's inputs as they are after the first of the loaded tokens.
void store_recent(Address target) {
    EACH(side, 3) if (HAS_CHANNEL(SIZE_OF(side))) {
        EACH(i, RECENT) Recent(target).at[recent_at(side, i)] = inputs[side * SPAN + 1 + i];
    }
}

void load_gates(uint first) {
    if (!HAS_VALUE) return;
    own_weight = Floats(result_weights).at[thread];
    EACH(token, TOKENS) own_gates[token] = Floats(AT(gates)).at[head_of(min(first + token, token_count - 1)) * VALUE_SIZE + thread];
}

// The head's decay, and its step.
vec2 find_rates(uint token) {
    float step = DELTA ? sigmoid(Floats(AT(steps)).at[head_of(token)]) : 0.0;
    if (PER_CHANNEL) return vec2(1.0, step);
    precise float biased = Floats(AT(decays)).at[head_of(token)] + Floats(decay_biases).at[head];
    float time = softplus(biased);
    precise float exponent = Floats(decay_rates).at[head] * time;
    return vec2(exponential(exponent), DELTA ? step : time);
}

void make_decays(uint first) {
    if (!HAS_KEY) return;
    float rate = Floats(decay_rates).at[head], bias = Floats(decay_biases).at[head * KEY_SIZE + thread];
    EACH(token, TOKENS) {
        precise float biased = Floats(AT(decays)).at[head_of(min(first + token, token_count - 1)) * KEY_SIZE + thread] + bias;
        precise float logit = -rate * biased;
        precise float exponent = DECAY_BOUND == 0 ? rate * softplus(biased) : uintBitsToFloat(DECAY_BOUND) * sigmoid(logit);
        own[DECAYS * TOKENS + token] = exponential(exponent);
    }
}

float convolved(uint side, uint token) {
    vec4 w = own_taps[side];
    uint at = side * SPAN + token;
    precise float sum = inputs[at] * w.x + inputs[at + 1] * w.y + inputs[at + 2] * w.z + inputs[at + 3] * w.w;
    if (MAMBA) sum += own_biases[side];
    return settle(silu(sum));
}

// Of so many lines of `own`, which are at most 32, and of this size.
void sum_squares(uint count, uint size) {
    uint blocks = size / BLOCK;
    if (HAS_CHANNEL(size)) EACH(line, count) normed[(line * blocks + thread / BLOCK) * 9 + thread % BLOCK / 4][thread % 4] = own[line];
    barrier();
    if (thread < count * blocks) {
        precise float sum = 0.0;
        EACH(i, 8) sum += sum_of_squares(normed[thread * 9 + i]);
        squares[thread] = sum;
    }
    barrier();
}

// `norm` is as for norm_factor.
float line_factor(uint line, uint size, vec3 norm) {
    precise float sum = 0.0;
    EACH(block, size / BLOCK) sum += squares[line * (size / BLOCK) + block];
    return norm_factor(sum, norm);
}

void make_queries_and_keys() {
    if (HAS_KEY) EACH(line, 2 * TOKENS) own[line] = convolved(line / TOKENS, line % TOKENS);
    if (MAMBA) return;
    sum_squares(2 * TOKENS, KEY_SIZE);
    precise float unit_epsilon = 1.0e-6 * query_gain;
    if (HAS_KEY) EACH(line, 2 * TOKENS) {
        vec3 norm = vec3(unit_epsilon, line / TOKENS == QUERY ? query_gain : key_gain, query_gain);
        precise float x = own[line] * line_factor(line, KEY_SIZE, norm);
        own[line] = settle(x);
    }
    if (PER_CHANNEL && HAS_KEY) EACH(token, TOKENS) {
        precise float x = own[KEY * TOKENS + token] * own[DECAYS * TOKENS + token];
        own[DECAYED_KEY * TOKENS + token] = settle(x);
    }
}

void store_results(uint first) {
    sum_squares(TOKENS, VALUE_SIZE);
    if (HAS_VALUE) EACH(token, TOKENS) if (first + token < token_count) {
        vec3 norm = vec3(epsilon, gain, uintBitsToFloat(INVERSE_WIDTH));
        precise float x = own[token] * line_factor(token, VALUE_SIZE, norm) * own_weight;
        FloatsOut(AT(outputs)).at[head_of(first + token) * VALUE_SIZE + thread] = settle(glu(own_gates[token], x));
    }
}
