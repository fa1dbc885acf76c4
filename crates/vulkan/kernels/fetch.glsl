// Brings a layer's missing experts into the slots of victims, with no trip to the host. It is part of route.comp.

const uint MAX_CLAIMS = 128, NO_VICTIM = 0xffffffffu, SPARED = 0x7f800000u;
// In an entry of the expert table, xy is the address, z the score's bits, and w one of these states.
const uint IN_RAM = 0, IN_VRAM = 1, FIRST_VICTIM = 2;
const uint VICTIM_WORDS = 8, SLOT = 0, HOST_COPY = 2, EXPERT = 4, SCORE = 5;
shared uvec4 copies[FETCH ? MAX_CLAIMS : 1];  // from, to
shared uint claim_count, misses;

#define SET(word, value) atomicStore(word, value, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed)

uint victim_word(uint victim, uint word) { return Words(victims).at[victim * VICTIM_WORDS + word]; }
Address victim_address(uint victim, uint word) { return Pairs(victims).at[(victim * VICTIM_WORDS + word) / 2]; }

// Returns the victim to go on from.
uint claim(uint victim) {
    for (uint slot = 0; slot < slots && claim_count < MAX_CLAIMS; slot++) {
        uint expert = slot_expert(slot), loser, score = SPARED;
        if (expert_table[expert].w != IN_RAM) continue;
        for (; (loser = victim_word(victim, EXPERT)) != NO_VICTIM; victim++) {
            if (!is_chosen(loser - first_expert) && (score = victim_word(victim, SCORE)) != SPARED) break;
        }
        // Scores are not negative, so their bits have their order.
        if (expert_table[expert].z <= score) continue;
        Address target = victim_address(victim, SLOT);
        copies[claim_count++] = uvec4(expert_table[expert].xy, target);
        expert_table[expert] = uvec4(target, 0, IN_VRAM);
        if (gl_WorkGroupID.x == 0) {
            WordsOut(claims).at[victim] = first_expert + expert;
            // This step is done with the entries of this layer, and of those before it.
            if (loser >= first_expert + WIDTH) {
                QuadsOut(entries).at[loser] = uvec4(victim_address(victim, HOST_COPY), floatBitsToUint(uintBitsToFloat(score) + 1.0), IN_RAM);
            }
        }
        victim++;
    }
    return victim;
}

void fetch(uint first_victim) {
    uint thread = gl_LocalInvocationID.x;
    for (uint slot = thread; slot < slots; slot += THREADS) {
        uint expert = slot_expert(slot), state = expert_table[expert].w;
        if (!CHOOSE) SET(ranks[expert], 0u);
        if (state == IN_RAM) SET(misses, 1u);
    }
    barrier();
    // A victim that turns out to be chosen keeps its slot through the layers after this.
    if (gl_WorkGroupID.x == 0) for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        uint state = expert_table[expert].w;
        if (is_chosen(expert) && state >= FIRST_VICTIM) WordsOut(victims).at[(state - FIRST_VICTIM) * VICTIM_WORDS + SCORE] = SPARED;
    }
    barrier();
    if (thread == 0) {
        uint next = misses == 0 ? first_victim : claim(first_victim);
        if (gl_WorkGroupID.x == 0) WordsOut(next_cursor).at[0] = next;
    }
    barrier();

    const uint AHEAD = 4;  // loads in flight
    uint chunks = (expert_quads + THREADS * AHEAD - 1) / (THREADS * AHEAD);
    for (uint chunk = gl_WorkGroupID.x; chunk < claim_count * chunks; chunk += gl_NumWorkGroups.x) {
        uvec4 copy = copies[chunk / chunks], quads[AHEAD];
        uint first = chunk % chunks * THREADS * AHEAD + thread;
        EACH(i, AHEAD) if (first + i * THREADS < expert_quads) quads[i] = Quads(copy.xy).at[first + i * THREADS];
        EACH(i, AHEAD) if (first + i * THREADS < expert_quads) QuadsOut(copy.zw).at[first + i * THREADS] = quads[i];
    }
}
