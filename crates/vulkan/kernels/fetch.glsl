// Deals with a layer's missing experts, with no trip to the host. It is part of route.comp.
//
// Misses are ranked by their uses, in this step and before. The CPU takes the last of them if it has a SHARE, as far as
// it ends before PCIe would. With FETCH, the first are copied into the slots of victims. Kernels read the rest in place.
// A miss with a null address is in pageable RAM. It ranks last, and is the CPU's whatever that costs.

const uint MAX_VICTIMS = 32, NO_EXPERT = 0xffffffffu, PCIE_COST = 256;
const uint PAGEABLE = 1u << 31;  // marks an expert in the list of misses
// In an entry of the expert table, xy is the address, z the score's bits, and w one of these states.
const uint IN_RAM = 0, IN_VRAM = 1, FIRST_VICTIM = 2;
// A victim is two quads: the addresses of its slot and of its host copy; and its expert and its score's bits.
const uint VICTIM_WORDS = 8, SCORE_WORD = 5;
const bool DECIDES = FETCH || SHARE;

shared uint missed[DECIDES ? (CHOOSE ? USED : WIDTH) : 1], miss_count;
shared uvec4 own_victims[FETCH ? 2 * MAX_VICTIMS : 1];
shared Address sources[FETCH ? MAX_VICTIMS : 1];
shared uint usable, claimed;  // a bit for each victim

// Without CHOOSE, `ranks` counts the slots that have chosen each expert.
uint uses(uint expert) { return CHOOSE ? uint(ranks[expert] < USED) : ranks[expert]; }
float priority(uint expert) { return uintBitsToFloat(entry_details[expert].x) + float(uses(expert)); }

// A priority's bits, which have its order. With REREADS, a miss that several slots share goes before all others, and
// takes any victim's slot: it would cross PCIe at least once more, and the victim will at most once more.
uint urgency(uint expert) { return floatBitsToUint(priority(expert)) | (REREADS && uses(expert) > 1 ? 1u << 31 : 0u); }

// The index of a mask's set bit that has `count` below it, or -1.
int nth_bit(uint mask, uint count) {
    if (count >= bitCount(mask)) return -1;
    for (uint i = 0; i < count; i++) mask &= mask - 1;
    return findLSB(mask);
}

void load_victims() {
    uint thread = gl_LocalInvocationID.x;
    if (FETCH) for (uint quad = thread; quad < 2 * MAX_VICTIMS; quad += THREADS) {
        own_victims[quad] = Quads(victims).at[2 * first_victim + quad];
    }
    if (thread == 0) miss_count = usable = claimed = 0;
}

// The order of the list differs between workgroups, and nothing depends on it.
void list_misses() {
    for (uint slot = gl_LocalInvocationID.x; slot < slots; slot += THREADS) {
        uint expert = slot_expert(slot);
        bool is_first_use = !GIVEN || ranks[expert] == slot;
        if (!CHOOSE) is_first_use = ATOMIC(atomicAdd, ranks[expert], 1u) == 0;
        if (is_first_use && entry_details[expert].y == IN_RAM) {
            missed[ATOMIC(atomicAdd, miss_count, 1u)] = entry_addresses[expert] == Address(0) ? expert | PAGEABLE : expert;
        }
    }
}

void find_usable_victims() {
    uint thread = gl_LocalInvocationID.x;
    for (uint victim = thread; victim < MAX_VICTIMS; victim += THREADS) {
        uint expert = own_victims[2 * victim + 1].x - first_expert;
        bool is_chosen = expert < WIDTH && uses(expert) > 0;
        if (own_victims[2 * victim].xy != Address(0) && !is_chosen) ATOMIC(atomicOr, usable, 1u << victim);
    }
    // This step's uses count for the victims of later layers too.
    if (gl_WorkGroupID.x == 0) for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        uint victim = entry_details[expert].y - FIRST_VICTIM;
        if (entry_details[expert].y >= FIRST_VICTIM && victim >= first_victim + MAX_VICTIMS && uses(expert) > 0) {
            FloatsOut(victims).at[victim * VICTIM_WORDS + SCORE_WORD] = priority(expert);
        }
    }
}

void claim(uint expert, uint victim) {
    uvec4 places = own_victims[2 * victim];
    uvec2 loser = own_victims[2 * victim + 1].xy;
    if (urgency(expert) <= loser.y) return;
    sources[victim] = entry_addresses[expert];
    entry_addresses[expert] = places.xy;
    ATOMIC(atomicOr, claimed, 1u << victim);
    if (gl_WorkGroupID.x != 0) return;
    WordsOut(claims).at[victim] = first_expert + expert;
    // This step is done with the entries of this layer, and of those before it.
    if (loser.x != NO_EXPERT && loser.x >= first_expert + WIDTH) QuadsOut(entries).at[loser.x] = uvec4(places.zw, loser.y, IN_RAM);
}

// `cpu` has the CPU's costs: to start, to read an expert, and for each further token. Their sums are exact in any order.
// Its last word is how many misses are spared.
void decide(uint miss, uvec4 cpu) {
    uint expert = miss & ~PAGEABLE, rank = 0, cpu_cost = cpu.x;
    uint own = urgency(expert);
    for (uint i = 0; i < miss_count; i++) {
        uint other = missed[i] & ~PAGEABLE;
        if (missed[i] < PAGEABLE && (urgency(other) > own || urgency(other) == own && other < expert)) rank++;
        else cpu_cost += cpu.y + cpu.z * (uses(other) - 1);
    }
    bool is_for_cpu = SHARE && (miss >= PAGEABLE || rank >= cpu.w && cpu_cost < (rank + 1) * PCIE_COST);
    if (!LOCATE) WordsOut(for_cpu).at[expert] = uint(is_for_cpu);
    else if (is_for_cpu) entry_addresses[expert] = Address(0);
    else if (FETCH && rank < bitCount(usable)) claim(expert, nth_bit(usable, rank));
}

void decide_misses(uvec4 cpu) {
    list_misses();
    if (!CHOOSE) barrier();
    if (FETCH) find_usable_victims();
    barrier();
    for (uint at = gl_LocalInvocationID.x; at < miss_count; at += THREADS) decide(missed[at], cpu);
    barrier();
}

void copy_claims() {
    const uint AHEAD = 4;  // loads in flight
    uint chunks = (expert_quads + THREADS * AHEAD - 1) / (THREADS * AHEAD);
    for (uint chunk = gl_WorkGroupID.x; chunk < bitCount(claimed) * chunks; chunk += gl_NumWorkGroups.x) {
        uint victim = nth_bit(claimed, chunk / chunks), first = chunk % chunks * THREADS * AHEAD + gl_LocalInvocationID.x;
        Address source = sources[victim], target = own_victims[2 * victim].xy;
        uvec4 quads[AHEAD];
        EACH(i, AHEAD) if (first + i * THREADS < expert_quads) quads[i] = Quads(source).at[first + i * THREADS];
        EACH(i, AHEAD) if (first + i * THREADS < expert_quads) QuadsOut(target).at[first + i * THREADS] = quads[i];
    }
}
