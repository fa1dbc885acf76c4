#version 460
// The mirror of `outcore_ops::scalar::recur`. A workgroup takes one head of one run.
//
// One dispatch group can do the WHOLE of one token. Of more, only the matrices have to ADVANCE token by token. A
// dispatch group to PREPARE comes before that one, and a dispatch group to FINISH after it, and in those z shares out
// the tokens. Mamba's results need no norm or gate, and nobody reads those of the journal's rows. There the last
// group only has to REMEMBER the convolution's inputs.

#include "common.glsl"
#include "math.glsl"

const bool WHOLE = FLAGS == 0, PREPARE = FLAGS == 1, ADVANCE = FLAGS == 2, FINISH = FLAGS == 3, REMEMBER = FLAGS == 4;
// The delta rule has one decay for a head, or one PER_CHANNEL of its key.
const bool PER_CHANNEL = RULE == 1, MAMBA = RULE == 2, DELTA = !MAMBA;

// Buffers are offsets in scratch memory, so that all arguments fit. The inputs of the three lines have WIDTH columns.
ARGUMENTS(
    uint first_head;  // among those of all layers, of which a page has ITEMS
    uint run_bytes;
    uint query_inputs;
    uint key_inputs;
    uint value_inputs;
    uint decays;
    uint steps;
    uint gates;
    uint runs;      // for each: its first token, their count, its first position, and how many it keeps; how many come
                    // before its capture, or 0, and its first row in the journal; and then each of its pages with the capture's
    uint prepared;  // for each token: its LINES, in parts; and then each head's two rates
    uint outputs;   // which hold the values until they hold the results
    float query_gain;  // which is one over KEY_SIZE
    float key_gain;
    float epsilon;
    float gain;
    Address scratch;
    Address query_taps;
    Address key_taps;
    Address value_taps;
    Address conv_biases;  // if it is not null
    Address decay_biases;
    Address decay_rates;
    Address result_weights;  // the norm's, or each head's skip
)

#define AT(offset) after(scratch, offset)

const uint KEY_SIZE = HEAD_SIZE, VALUE_SIZE = VALUE_HEAD_SIZE, FOURS = KEY_SIZE / 4, RECENT = 3;
// The lines that are convolved, and the LINES that a matrix reads with a float for each row.
const uint QUERY = 0, KEY = 1, VALUE = 2;
const uint DECAYS = 2, DECAYED_KEY = 3, LINES = PER_CHANNEL ? 4 : 2;
const uint PREPARED_RATES = LINES * KV_HEADS * FOURS, PREPARED_FOURS = PREPARED_RATES + (HEADS + 1) / 2;
const uint HEAD_FLOATS = KEY_SIZE * VALUE_SIZE + RECENT * (2 * KEY_SIZE + VALUE_SIZE);

uint thread, head, key_head, first_token, token_count, kept_tokens, captured_tokens;
bool is_fresh;
Address state, capture;

// Here tokens count from the run's first.
uint head_of(uint token) { return (first_token + token) * HEADS + head; }
uint prepared_line(uint token, uint line) { return (first_token + token) * PREPARED_FOURS + (line * KV_HEADS + key_head) * FOURS; }
uint prepared_rates(uint token) { return 2 * ((first_token + token) * PREPARED_FOURS + PREPARED_RATES) + head; }

// Of the heads that share a key, the first prepares it.
bool prepares_key() { return TILED_HEADS ? head < KV_HEADS : head % (HEADS / KV_HEADS) == 0; }

#include "recur_lines.glsl"
#include "recur_matrix.glsl"

void whole() {
    load_cells();
    load_inputs(0);
    if (DELTA) load_gates(0);
    if (PER_CHANNEL) make_decays(0);
    if (thread == 0) rates[0] = find_rates(0);
    if (HAS_VALUE) values[thread] = convolved(VALUE, 0);
    make_queries_and_keys();
    if (HAS_KEY) EACH(line, LINES) lines[line * FOURS + in_parts(thread) / 4][in_parts(thread) % 4] = own[line];
    barrier();
    if (DELTA) {
        known[thread] = recall(0, ASKED);
        barrier();
    }
    learn(0);
    found[thread] = recall(0, QUERY);
    if (kept_tokens > 0) store_cells(state);
    barrier();
    own[0] = result(0);
    if (DELTA) store_results(0);
    else if (HAS_VALUE) FloatsOut(AT(outputs)).at[head_of(0) * VALUE_SIZE + thread] = own[0];
    if (kept_tokens > 0) store_recent(state);
}

void prepare(uint first) {
    uint count = min(TOKENS, token_count - first);
    load_inputs(first);
    if (PER_CHANNEL) make_decays(first);
    if (thread < count) Vec2sOut(AT(prepared)).at[prepared_rates(first + thread)] = find_rates(first + thread);
    if (HAS_VALUE) EACH(token, TOKENS) if (token < count) {
        FloatsOut(AT(outputs)).at[head_of(first + token) * VALUE_SIZE + thread] = convolved(VALUE, token);
    }
    if (!prepares_key()) return;
    make_queries_and_keys();
    if (HAS_KEY) EACH(token, TOKENS) if (token < count) EACH(line, LINES) {
        FloatsOut(AT(prepared)).at[4 * prepared_line(first + token, line) + in_parts(thread)] = own[line * TOKENS + token];
    }
}

void finish(uint first) {
    if (first == 0 && captured_tokens > 0) {
        load_inputs(captured_tokens - 1);
        store_recent(capture);
    }
    bool keeps = first == 0 && kept_tokens > 0;
    if (keeps) load_inputs(kept_tokens - 1);
    if (DELTA && FINISH) {
        load_gates(first);
        if (HAS_VALUE) EACH(token, TOKENS) {
            own[token] = first + token < token_count ? Floats(AT(outputs)).at[head_of(first + token) * VALUE_SIZE + thread] : 0.0;
        }
        store_results(first);
    }
    if (keeps) store_recent(state);
}

void main() {
    thread = gl_LocalInvocationID.x;
    head = gl_WorkGroupID.x;
    key_head = TILED_HEADS ? head % KV_HEADS : head / (HEADS / KV_HEADS);
    Address row = AT(runs + GROUP_Y * run_bytes);
    uvec4 run = Quads(row).at[0];
    first_token = run.x;
    token_count = run.y;
    is_fresh = run.z == 0;
    kept_tokens = run.w;
    uint number = first_head + head;
    uint offset = number % ITEMS * HEAD_FLOATS * 4;
    uvec4 pages = Quads(row).at[2 + number / ITEMS];
    state = after(pages.xy, offset);
    if (!WHOLE) {
        captured_tokens = Quads(row).at[1].x;
        capture = after(pages.zw, offset);
    }

    if (WHOLE) whole();
    else if (ADVANCE) advance();
    else if (REMEMBER) finish(0);
    else for (uint first = gl_WorkGroupID.z * TOKENS; first < token_count; first += gl_NumWorkGroups.z * TOKENS) {
        if (PREPARE) prepare(first);
        if (FINISH) finish(first);
    }
}
