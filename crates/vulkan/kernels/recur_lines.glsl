// What comes before and after a delta net's matrix, for TOKENS at a time. A thread takes one channel each of the query,
// the key and the value. Any beyond the head's size only meet the barriers.

#define HAS_CHANNEL (THREADS == HEAD_SIZE || thread < HEAD_SIZE)

const uint LINE_BLOCKS = HEAD_SIZE / BLOCK, SPAN = RECENT + TOKENS, NORMED = ADVANCE ? 1 : 2 * TOKENS;
// A four of padding keeps blocks out of each other's banks.
shared vec4 normed[NORMED * LINE_BLOCKS * 9];
shared float squares[NORMED * LINE_BLOCKS];

float inputs[3 * SPAN], own_gates[TOKENS], own_weight;
float own[2 * TOKENS];  // queries and then keys; or results
vec4 own_taps[3];

// The recent inputs move along in place, so their loads and stores must keep their order.
layout(buffer_reference, buffer_reference_align = 4) buffer Recent { float at[]; };
uint recent_at(uint side, uint i) { return (HEAD_SIZE + side * RECENT + i) * HEAD_SIZE + channel; }

// With the RECENT ones before them. Tokens past the end repeat the last.
void load_inputs(uint first) {
    EACH(side, 3) if (!PREPARE || side == VALUE || head < KV_HEADS) {
        uint column = (side * KV_HEADS + (side == VALUE ? head : head % KV_HEADS)) * HEAD_SIZE + channel;
        own_taps[side] = Vec4s(taps).at[column];
        EACH(i, SPAN) {
            uint at = first + i, token = first_token + min(at - RECENT, token_count - 1);
            if (at >= RECENT) inputs[side * SPAN + i] = Floats(mixed).at[token * (2 * KV_HEADS + HEADS) * HEAD_SIZE + column];
            else inputs[side * SPAN + i] = is_fresh ? 0.0 : Recent(state).at[recent_at(side, at)];
        }
    }
}

// Leaves a state's inputs as they are after the first of the loaded tokens.
void store_recent(Address target) {
    EACH(side, 3) EACH(i, RECENT) Recent(target).at[recent_at(side, i)] = inputs[side * SPAN + 1 + i];
}

void load_gates(uint first) {
    own_weight = Floats(norm_weight).at[channel];
    EACH(token, TOKENS) own_gates[token] = Floats(gates).at[head_of(min(first + token, token_count - 1)) * HEAD_SIZE + channel];
}

// The decay and the step.
vec2 find_rates(uint token) {
    precise float biased = Floats(decays).at[head_of(token)] + Floats(decay_biases).at[head];
    precise float exponent = Floats(decay_rates).at[head] * softplus(biased);
    return vec2(exponential(exponent), sigmoid(Floats(steps).at[head_of(token)]));
}

float convolved(uint side, uint token) {
    vec4 w = own_taps[side];
    uint at = side * SPAN + token;
    precise float sum = inputs[at] * w.x + inputs[at + 1] * w.y + inputs[at + 2] * w.z + inputs[at + 3] * w.w;
    return settle(silu(sum));
}

// Of so many lines of `own`, which are at most 32.
void sum_squares(uint count) {
    if (HAS_CHANNEL) EACH(line, count) normed[(line * LINE_BLOCKS + channel / BLOCK) * 9 + channel % BLOCK / 4][channel % 4] = own[line];
    barrier();
    if (thread < count * LINE_BLOCKS) {
        precise float sum = 0.0;
        EACH(i, 8) sum += sum_of_squares(normed[thread * 9 + i]);
        squares[thread] = sum;
    }
    barrier();
}

float line_factor(uint line, vec2 norm) {
    precise float sum = 0.0;
    EACH(block, LINE_BLOCKS) sum += squares[line * LINE_BLOCKS + block];
    return norm_factor(sum, vec3(norm, inverse_size));
}

void make_queries_and_keys() {
    if (HAS_CHANNEL) EACH(line, 2 * TOKENS) own[line] = convolved(line / TOKENS, line % TOKENS);
    sum_squares(2 * TOKENS);
    if (HAS_CHANNEL) EACH(line, 2 * TOKENS) {
        precise float x = own[line] * line_factor(line, vec2(unit_epsilon, line / TOKENS == QUERY ? query_gain : key_gain));
        own[line] = settle(x);
    }
}

void store_results(uint first) {
    sum_squares(TOKENS);
    if (HAS_CHANNEL) EACH(token, TOKENS) if (first + token < token_count) {
        precise float x = own[token] * line_factor(token, vec2(epsilon, gain)) * own_weight;
        FloatsOut(outputs).at[head_of(first + token) * HEAD_SIZE + channel] = settle(glu(own_gates[token], x));
    }
}
