#version 460
// The mirror of `outcore_ops::scalar::recur`. A workgroup takes one head of one run.
//
// One dispatch group can do the WHOLE of one token. Of more, only the matrices have to ADVANCE token by token. A
// dispatch group to PREPARE comes before that one, and a dispatch group to FINISH after it, and in those z shares out
// the tokens.

#include "common.glsl"
#include "math.glsl"

const bool WHOLE = FLAGS == 0, PREPARE = FLAGS == 1, ADVANCE = FLAGS == 2, FINISH = FLAGS == 3;

ARGUMENTS(
    uint first_head;  // among those of all layers, of which a page has ITEMS
    uint run_bytes;
    float unit_epsilon;
    float query_gain;
    float key_gain;
    float epsilon;
    float gain;
    float inverse_size;
    Address mixed;
    Address gates;
    Address decays;
    Address steps;
    Address taps;
    Address decay_biases;
    Address decay_rates;
    Address norm_weight;
    Address runs;      // for each: its first token, their count, its first position, and how many it keeps; how many come
                       // before its capture, or 0; and then each of its pages with the capture's
    Address prepared;  // for each token: its queries and keys, in parts; and then each head's two rates
    Address outputs;   // which hold the values until they hold the results
)

const uint FOURS = HEAD_SIZE / 4, RECENT = 3, QUERY = 0, KEY = 1, VALUE = 2;
const uint PREPARED_RATES = 2 * KV_HEADS * FOURS, PREPARED_FOURS = PREPARED_RATES + (HEADS + 1) / 2;

uint thread, channel, head, first_token, token_count, kept_tokens, captured_tokens;
bool is_fresh;
Address state, capture;

// Here tokens count from the run's first.
uint head_of(uint token) { return (first_token + token) * HEADS + head; }
uint prepared_line(uint token, uint side) { return (first_token + token) * PREPARED_FOURS + (side * KV_HEADS + head % KV_HEADS) * FOURS; }
uint prepared_rates(uint token) { return 2 * ((first_token + token) * PREPARED_FOURS + PREPARED_RATES) + head; }

#include "recur_lines.glsl"
#include "recur_matrix.glsl"

void whole() {
    load_cells();
    if (HAS_CHANNEL) {
        load_inputs(0);
        load_gates(0);
        if (thread == 0) rates[0] = find_rates(0);
        values[channel] = convolved(VALUE, 0);
    }
    make_queries_and_keys();
    if (HAS_CHANNEL) EACH(side, 2) lines[side * FOURS + in_parts(channel) / 4][in_parts(channel) % 4] = own[side];
    barrier();
    known[thread] = recall(0, KEY);
    barrier();
    learn(0);
    found[thread] = recall(0, QUERY);
    if (kept_tokens > 0) store_cells(state);
    barrier();
    own[0] = result(0);
    store_results(0);
    if (kept_tokens > 0 && HAS_CHANNEL) store_recent(state);
}

void prepare(uint first) {
    uint count = min(TOKENS, token_count - first);
    load_inputs(first);
    if (thread < count) Vec2sOut(prepared).at[prepared_rates(first + thread)] = find_rates(first + thread);
    EACH(token, TOKENS) if (token < count) FloatsOut(outputs).at[head_of(first + token) * HEAD_SIZE + channel] = convolved(VALUE, token);
    if (head >= KV_HEADS) return;  // its query and key are those of an earlier head
    make_queries_and_keys();
    EACH(token, TOKENS) if (token < count) EACH(side, 2) {
        FloatsOut(prepared).at[4 * prepared_line(first + token, side) + in_parts(channel)] = own[side * TOKENS + token];
    }
}

void finish(uint first) {
    if (first == 0 && captured_tokens > 0) {
        load_inputs(captured_tokens - 1);
        store_recent(capture);
    }
    bool keeps = first == 0 && kept_tokens > 0;
    if (keeps) load_inputs(kept_tokens - 1);
    load_gates(first);
    EACH(token, TOKENS) own[token] = first + token < token_count ? Floats(outputs).at[head_of(first + token) * HEAD_SIZE + channel] : 0.0;
    store_results(first);
    if (keeps) store_recent(state);
}

void main() {
    thread = gl_LocalInvocationID.x;
    channel = thread % HEAD_SIZE;
    head = gl_WorkGroupID.x;
    Address row = after(runs, GROUP_Y * run_bytes);
    uvec4 run = Quads(row).at[0];
    first_token = run.x;
    token_count = run.y;
    is_fresh = run.z == 0;
    kept_tokens = run.w;
    uint number = first_head + head;
    uint offset = number % ITEMS * HEAD_SIZE * (HEAD_SIZE + 3 * RECENT) * 4;
    uvec4 pages = Quads(row).at[2 + number / ITEMS];
    state = after(pages.xy, offset);
    if (!WHOLE) {
        captured_tokens = Quads(row).at[1].x;
        capture = after(pages.zw, offset);
    }

    if (WHOLE) whole();
    else if (ADVANCE) advance();
    else for (uint first = gl_WorkGroupID.z * TOKENS; first < token_count; first += gl_NumWorkGroups.z * TOKENS) {
        if (PREPARE) prepare(first);
        if (FINISH) finish(first);
    }
}
