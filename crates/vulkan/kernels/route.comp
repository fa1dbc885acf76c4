#version 460
// Chooses a token's experts, of WIDTH, and finds where they are. Either half can run alone.
//
// With FETCH or SHARE a workgroup takes the whole step, which is one token if it is also to CHOOSE. With FETCH, those
// along x each come to the same claims and copy a part of them, and the first writes all else. It writes nothing that
// another reads. SHARE without LOCATE only tells the host which misses are the CPU's.

#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "math.glsl"

const bool CHOOSE = (FLAGS & 1) != 0, LOCATE = (FLAGS & 2) != 0, FETCH = (FLAGS & 4) != 0, LOG = (FLAGS & 8) != 0;
const bool BIASED = (FLAGS & 16) != 0, SHARE = (FLAGS & 32) != 0, READS_TABLE = LOCATE || SHARE;
const bool SELECTION_BIASED = (FLAGS & 64) != 0, NORMALIZED = (FLAGS & 128) != 0, SUMS_TWO = (FLAGS & 256) != 0;
const bool REREADS = (FLAGS & 512) != 0;  // each slot will read its expert for itself
const bool GIVEN = CHOOSE && SOURCE_WIDTH > 0;

ARGUMENTS(
    uint slots;  // that a workgroup takes
    uint first_expert;
    uint expert_quads;
    uint first_victim;
    float scale;
    Address logits;
    Address biases;
    Address selection_biases;
    Address given;      // the experts' numbers, in rows of SOURCE_WIDTH
    Address choices;
    Address log;        // the choices again, for the host
    Address addresses;  // for each slot
    Address entries;    // see expert_table.rs, for these five
    Address victims;
    Address claims;
    Address cpu_costs;
    Address for_cpu;
)

shared int keys[CHOOSE ? WIDTH : 1], bests[USED];
shared uint finalists[CHOOSE ? WIDTH : 1], finalist_count;
shared uint ranks[WIDTH], experts[USED];
shared float weights[USED];
// The two halves of the layer's entries.
shared uvec2 entry_addresses[READS_TABLE ? WIDTH : 1], entry_details[READS_TABLE ? WIDTH : 1];

#include "scores.glsl"

#define ATOMIC(operation, word, value) operation(word, value, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed)

// The experts fall into USED heats. One that is worse than the best of every heat cannot be chosen. That leaves a few
// finalists, and a finalist's rank is the number of those that beat it.
void choose() {
    uint thread = gl_LocalInvocationID.x;
    for (uint expert = thread; expert < WIDTH; expert += THREADS) ATOMIC(atomicMax, bests[expert % USED], keys[expert]);
    barrier();
    int bar = bests[0];
    EACH(heat, USED) bar = min(bar, bests[heat]);
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        if (keys[expert] >= bar) finalists[ATOMIC(atomicAdd, finalist_count, 1u)] = expert;
    }
    barrier();
    for (uint pair = thread; pair < finalist_count * finalist_count; pair += THREADS) {
        uint expert = finalists[pair % finalist_count], other = finalists[pair / finalist_count];
        if (keys[other] > keys[expert] || keys[other] == keys[expert] && other < expert) ATOMIC(atomicAdd, ranks[expert], 1u);
    }
    barrier();
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        if (keys[expert] < bar) ranks[expert] = USED;
        else if (ranks[expert] < USED) experts[ranks[expert]] = expert;
    }
    barrier();
}

// An expert that is given twice has the first of its ranks.
void take_given() {
    uint thread = gl_LocalInvocationID.x;
    if (thread < USED) {
        float number = Floats(given).at[GROUP_Y * SOURCE_WIDTH + thread];
        uint expert = number > 0.0 ? uint(min(number, float(WIDTH - 1))) : 0;
        experts[thread] = expert;
        ATOMIC(atomicMin, ranks[expert], thread);
    }
    barrier();
}

void weigh() {
    uint thread = gl_LocalInvocationID.x;
    if (thread < USED) {
        precise float gap = value_of(keys[experts[thread]]) - value_of(keys[experts[0]]);
        weights[thread] = SCORING == LOGITS ? exponential(gap) : scores[experts[thread]];
    }
    barrier();
    if (thread < USED && gl_WorkGroupID.x == 0) {
        precise float sum = 1e-20;
        EACH(rank, USED) sum += weights[rank];
        precise float weight = weights[thread] * (NORMALIZED ? reciprocal(sum) * scale : scale);
        uvec2 choice = uvec2(experts[thread], floatBitsToUint(weight));
        PairsOut(choices).at[GROUP_Y * USED + thread] = choice;
        if (LOG) PairsOut(log).at[GROUP_Y * USED + thread] = choice;
    }
}

uint slot_expert(uint slot) { return CHOOSE ? experts[slot] : Pairs(choices).at[GROUP_Y * slots + slot].x; }

#include "fetch.glsl"

void main() {
    uint thread = gl_LocalInvocationID.x;
    uvec4 cpu = uvec4(0);
    if (SHARE) cpu = Quads(cpu_costs).at[0];
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        if (CHOOSE) load_score(expert);
        if (READS_TABLE) {
            uvec4 entry = Quads(entries).at[first_expert + expert];
            entry_addresses[expert] = entry.xy;
            entry_details[expert] = entry.zw;
        }
        ranks[expert] = GIVEN ? USED : 0;
    }
    if (thread < USED) bests[thread] = LEAST_KEY;
    if (thread == 0) finalist_count = 0;
    if (DECIDES) load_victims();
    barrier();
    if (CHOOSE) {
        if (SCORING == SOFTMAX_SCORES) softmax();
        if (EXPERT_GROUPS > 1 && !GIVEN) keep_best_groups();
        if (GIVEN) take_given();
        else choose();
        weigh();
    }
    if (DECIDES) decide_misses(cpu);
    if (LOCATE && gl_WorkGroupID.x == 0) for (uint slot = thread; slot < slots; slot += THREADS) {
        PairsOut(addresses).at[GROUP_Y * slots + slot] = entry_addresses[slot_expert(slot)];
    }
    if (FETCH) copy_claims();
}
