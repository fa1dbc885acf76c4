#version 460
// Chooses a token's best lines, as `scalar::choose_lines` defines it. A workgroup finds the worst score that is chosen,
// a byte at a time, and then writes the lines in order. THREADS is a power of two, and at least 256.

#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "history.glsl"
#include "line_cache.glsl"

ARGUMENTS(uint first_token; uint pitch; Address token_runs; Address scores; Address selection;)

shared uint counts[256];
shared uvec2 sums[THREADS], found;

// A score as an integer of the same order.
uint rank_of(uint line) {
    uint bits = Words(scores).at[GROUP_Y * pitch + line];
    return bits ^ (bits >= 0x80000000u ? 0xffffffffu : 0x80000000u);
}

// The sum over the threads before this one, among the first `threads`.
uvec2 sum_before(uvec2 own, uint threads) {
    uint thread = gl_LocalInvocationID.x;
    uvec2 sum = own;
    for (uint back = 1; back < threads; back *= 2) {
        sums[thread] = sum;
        barrier();
        if (thread >= back) sum += sums[thread - back];
        barrier();
    }
    return sum - own;
}

void main() {
    uint thread = gl_LocalInvocationID.x, token = first_token + GROUP_Y;
    uint lines = lines_seen(token_at(token_runs, token).position);
    if (lines <= CHOSEN) return;

    // The known bytes of the worst rank that is chosen, and how many of the lines that start with them are.
    uint worst = 0, ties = CHOSEN;
    for (uint known = 0; known < 32; known += 8) {
        if (thread < 256) counts[thread] = 0;
        barrier();
        for (uint first = thread; first < lines; first += 8 * THREADS) {
            uint ranks[8];
            EACH(i, 8) ranks[i] = rank_of(min(first + i * THREADS, lines - 1)) >> 24 - known;
            EACH(i, 8) if (first + i * THREADS < lines && ranks[i] >> 8 == worst) {
                atomicAdd(counts[255 - ranks[i] % 256], 1u, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
            }
        }
        barrier();
        uint own = thread < 256 ? counts[thread] : 0, better = sum_before(uvec2(own), 256).x;
        if (better < ties && ties <= better + own) found = uvec2(255 - thread, ties - better);
        barrier();
        worst = worst << 8 | found.x;
        ties = found.y;
    }

    uint share = (lines + THREADS - 1) / THREADS, first = thread * share, end = min(first + share, lines);
    uvec2 own = uvec2(0);  // lines that are better, and lines that tie
    for (uint line = first; line < end; line++) own += uvec2(rank_of(line) > worst, rank_of(line) == worst);
    uvec2 before = sum_before(own, THREADS);
    for (uint line = first; line < end; line++) {
        uvec2 kind = uvec2(rank_of(line) > worst, rank_of(line) == worst && before.y < ties);
        if (kind != uvec2(0)) WordsOut(selection).at[token * CHOSEN + before.x + min(before.y, ties)] = line;
        before += kind;
    }
}
