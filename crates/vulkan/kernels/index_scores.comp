#version 460
// An indexer's scores, with the scalar code's bits. A workgroup takes LINES lines through TOKENS tokens. Its threads form
// teams with a thread for each line, and each team takes ROWS of a token's heads at a time. Lines come through shared
// memory, so that they are read in long pieces.

#include "common.glsl"
#include "math.glsl"
#include "history.glsl"
#include "line_cache.glsl"

ARGUMENTS(
    uint first_token;
    uint token_count;
    uint pitch;  // scores for each token
    uint cache_offset;
    Address token_runs;
    Address pages;
    Address kv_staging;
    Address queries;
    Address weights;  // or null
    Address scores;
)

const uint LINES = 64, TEAMS = THREADS / LINES, PLANES = HEAD_SIZE / 8, FOURS = HEAD_SIZE / 4;
shared uvec4 keys[LINES * (PLANES + 1)];
shared vec4 heads[TEAMS * ROWS * FOURS];
shared float terms[TEAMS > 1 ? TEAMS * ROWS * LINES : 1];

// Lines past the last repeat it.
void load_keys(Token entry, uint first_line, uint lines) {
    uvec4 cells[PLANES / TEAMS];
    EACH(i, PLANES / TEAMS) {
        uint at = i * THREADS + gl_LocalInvocationID.x, line = min(first_line + at / PLANES, lines - 1);
        cells[i] = Quads(cached_line(after(pages, 8 * entry.first_page), line, cache_offset, kv_staging)).at[at % PLANES];
    }
    EACH(i, PLANES / TEAMS) {
        uint at = i * THREADS + gl_LocalInvocationID.x;
        keys[at / PLANES * (PLANES + 1) + at % PLANES] = cells[i];
    }
}

float add_heads(float start, uint first_head) {
    uint line = gl_LocalInvocationID.x % LINES, first_row = gl_LocalInvocationID.x / LINES * ROWS;
    for (uint at = gl_LocalInvocationID.x; at < TEAMS * ROWS * FOURS; at += THREADS) {
        vec4 four = Vec4s(queries).at[first_head * FOURS + at];
        heads[at] = vec4(round11(four.x), round11(four.y), round11(four.z), round11(four.w));
    }
    barrier();
    precise float dots[ROWS], score = start;
    EACH(row, ROWS) dots[row] = 0.0;
    [[dont_unroll]] for (uint plane = 0; plane < PLANES; plane++) {
        uvec4 cell = keys[line * (PLANES + 1) + plane];
        EACH(four, 2) {
            vec4 key = vec4(from_halves(cell[2 * four]), from_halves(cell[2 * four + 1]));
            EACH(row, ROWS) {
                vec4 query = heads[(first_row + row) * FOURS + 2 * plane + four];
                EACH(i, 4) dots[row] = fma(query[i], key[i], dots[row]);
            }
        }
    }
    EACH(row, ROWS) {
        precise float weighed = dots[row] * (FLAGS != 0 ? Floats(weights).at[first_head + first_row + row] : 1.0);
        float term = dots[row] > 0.0 ? settle(weighed) : 0.0;
        if (TEAMS > 1) terms[(first_row + row) * LINES + line] = term;
        else score += term;
    }
    barrier();
    if (TEAMS > 1) EACH(row, TEAMS * ROWS) score += terms[row * LINES + line];
    return score;
}

void main() {
    uint first_line = gl_WorkGroupID.x * LINES;
    uvec2 loaded = uvec2(0);  // a run, and the end of its lines that `keys` has
    for (uint row = GROUP_Y * TOKENS; row < min(token_count, (GROUP_Y + 1) * TOKENS); row++) {
        Token entry = token_at(token_runs, first_token + row);
        uint lines = lines_seen(entry.position);
        if (lines <= CHOSEN || lines <= first_line) continue;
        uvec2 wanted = uvec2(entry.run, min(lines, first_line + LINES));
        if (wanted != loaded) load_keys(entry, first_line, lines);
        loaded = wanted;
        float score = 0.0;
        for (uint head = 0; head < HEADS; head += TEAMS * ROWS) score = add_heads(score, (first_token + row) * HEADS + head);
        if (gl_LocalInvocationID.x < LINES) FloatsOut(scores).at[row * pitch + first_line + gl_LocalInvocationID.x] = score;
    }
}
