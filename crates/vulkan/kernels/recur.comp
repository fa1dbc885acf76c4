#version 460
// The mirror of `outcore_ops::scalar::recur`. A workgroup takes one head through one run, TOKENS at a time. A thread
// keeps a column of the head's matrix in registers, and convolves one channel each of the query, the key and the value.

#include "common.glsl"
#include "math.glsl"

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
    Address runs;  // for each: its first token, their count, its first position, and how many it keeps; and then its pages
    Address outputs;
)

const uint FOURS = HEAD_SIZE / 4, PARTS = HEAD_SIZE / BLOCK, LINES = 2 * KV_HEADS + HEADS, RECENT = 3;
const uint QUERY = 0, KEY = 1, VALUE = 2;

// The results take the values' place.
shared float lines[3 * TOKENS * HEAD_SIZE];
shared float squares[3 * TOKENS * PARTS];
shared vec2 rates[TOKENS];

#define LINE(side, token) ((side) * TOKENS + (token))
#define OWN(side, token) lines[LINE(side, token) * HEAD_SIZE + gl_LocalInvocationID.x]

vec4 four_at(uint at) { return vec4(lines[4 * at], lines[4 * at + 1], lines[4 * at + 2], lines[4 * at + 3]); }

void sum_squares(uint first_side, uint sides) {
    barrier();
    for (uint at = first_side * TOKENS * PARTS + gl_LocalInvocationID.x; at < (first_side + sides) * TOKENS * PARTS; at += THREADS) {
        precise float sum = 0.0;
        EACH(i, 8) sum += sum_of_squares(four_at(at * 8 + i));
        squares[at] = sum;
    }
    barrier();
}

float line_factor(uint line, vec2 norm) {
    precise float sum = 0.0;
    EACH(part, PARTS) sum += squares[line * PARTS + part];
    return norm_factor(sum, vec3(norm, inverse_size));
}

void main() {
    uint thread = gl_LocalInvocationID.x, head = gl_WorkGroupID.x, number = first_head + head;
    Address row = after(runs, GROUP_Y * run_bytes);
    uvec4 run = Quads(row).at[0];
    Address state = after(Pairs(row).at[2 + number / ITEMS], number % ITEMS * HEAD_SIZE * (HEAD_SIZE + 3 * RECENT) * 4 + thread * 4);
    uvec3 channels = uvec3(head % KV_HEADS, KV_HEADS + head % KV_HEADS, 2 * KV_HEADS + head) * HEAD_SIZE + thread;

    precise vec4 column[FOURS];
    vec3 recent[3];
    vec4 weights[3];
    EACH(four, FOURS) EACH(i, 4) column[four][i] = run.z == 0 ? 0.0 : Floats(state).at[(4 * four + i) * HEAD_SIZE];
    EACH(side, 3) {
        EACH(i, RECENT) recent[side][i] = run.z == 0 ? 0.0 : Floats(state).at[(HEAD_SIZE + side * RECENT + i) * HEAD_SIZE];
        weights[side] = Vec4s(taps).at[channels[side]];
    }
    float own_weight = Floats(norm_weight).at[thread];

    for (uint done = 0; done < run.y;) {
        uint first = run.x + done, count = min(TOKENS, (done < run.w ? run.w : run.y) - done);
        vec4 loaded[TOKENS];
        EACH(token, TOKENS) {
            uint at = first + min(token, count - 1);
            EACH(side, 3) loaded[token][side] = Floats(mixed).at[at * LINES * HEAD_SIZE + channels[side]];
            loaded[token].w = Floats(gates).at[(at * HEADS + head) * HEAD_SIZE + thread];
        }
        if (thread < count) {
            uint at = (first + thread) * HEADS + head;
            precise float biased = Floats(decays).at[at] + Floats(decay_biases).at[head];
            precise float exponent = Floats(decay_rates).at[head] * softplus(biased);
            rates[thread] = vec2(exponential(exponent), sigmoid(Floats(steps).at[at]));
        }
        EACH(token, TOKENS) EACH(side, 3) {
            vec4 x = vec4(recent[side], loaded[token][side]), w = weights[side];
            precise float sum = x.x * w.x + x.y * w.y + x.z * w.z + x.w * w.w;
            if (token < count) recent[side] = x.yzw;
            OWN(side, token) = settle(silu(sum));
        }
        sum_squares(QUERY, 2);
        EACH(token, TOKENS) EACH(side, 2) {
            precise float x = OWN(side, token) * line_factor(LINE(side, token), vec2(unit_epsilon, side == QUERY ? query_gain : key_gain));
            OWN(side, token) = settle(x);
        }
        barrier();

        [[dont_unroll]] for (uint token = 0; token < count; token++) {
            vec2 rate = rates[token];
            precise vec4 known = vec4(0.0), found = vec4(0.0);
            EACH(four, FOURS) known += column[four] * four_at(LINE(KEY, token) * FOURS + four);
            precise float change = (OWN(VALUE, token) - ((known.x + known.y) + (known.z + known.w)) * rate.x) * rate.y;
            change = settle(change);
            EACH(four, FOURS) {
                precise vec4 next = column[four] * rate.x + four_at(LINE(KEY, token) * FOURS + four) * change;
                column[four] = settle(next);
                found += column[four] * four_at(LINE(QUERY, token) * FOURS + four);
            }
            precise float result = (found.x + found.y) + (found.z + found.w);
            OWN(VALUE, token) = settle(result);
        }

        sum_squares(VALUE, 1);
        EACH(token, TOKENS) if (token < count) {
            precise float x = OWN(VALUE, token) * line_factor(LINE(VALUE, token), vec2(epsilon, gain)) * own_weight * silu(loaded[token].w);
            FloatsOut(outputs).at[((first + token) * HEADS + head) * HEAD_SIZE + thread] = settle(x);
        }
        done += count;
        if (done != run.w) continue;
        EACH(four, FOURS) EACH(i, 4) FloatsOut(state).at[(4 * four + i) * HEAD_SIZE] = column[four][i];
        EACH(side, 3) EACH(i, RECENT) FloatsOut(state).at[(HEAD_SIZE + side * RECENT + i) * HEAD_SIZE] = recent[side][i];
    }
}
