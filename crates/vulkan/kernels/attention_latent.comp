#version 460
// Flash attention over a latent, or over lines that are keys and values at once, on float matrix units.
//
// A latent is too wide for its queries to stay in shared memory. So a segment passes through there in tiles of STEP
// patches by all of its positions: once beside the same dimensions of the queries, for the scores, and once more as the
// values. Each subgroup brings one page of a tile. A team of ACROSS subgroups shares M rows, and its members take turns
// in the pages of the scores and in the patches of the values.
//
// A split step has no running results, which leaves registers to hold a segment between its two passes. In any
// other, the second pass finds the segment in the cache.

#include "attention_fragments.glsl"

const uint KEY_TILES = (PATCHES + STEP - 1) / STEP, VALUE_TILES = (VALUE_PATCHES + STEP - 1) / STEP;
const uint TILE_PLANES = 2 * STEP, PITCH = TILE_PLANES + 1;
const uint CELLS = TILE_PLANES * PAGE / LANES, QUERY_CELLS = (ROWS * TILE_PLANES + THREADS - 1) / THREADS;
const uint OWN_PAGES = SEGMENT_PAGES / ACROSS, OWN_STEP = STEP / ACROSS;

// The tile and then the queries; or between the passes, the scores, of which each row turns into its weights.
const uint QUERIES = SEGMENT * PITCH, SCORE_PITCH = SEGMENT / 4 + 1, WEIGHTS = 0, WEIGHT_PITCH = SCORE_PITCH;
shared uvec4 scores[QUERIES + ROWS * PITCH > ROWS * SCORE_PITCH ? QUERIES + ROWS * PITCH : ROWS * SCORE_PITCH];
#define tile scores

#include "attention_weights.glsl"

// Where this thread's cells of a segment are: in one page, or in a line for each of its positions.
const uint PLACES = LISTS > 0 && LANES < PAGE ? PAGE / LANES : 1;
Address head[PLACES], next_head[PLACES];
uvec4 cells[(SPLIT ? KEY_TILES : 1) * CELLS], query_cells[QUERY_CELLS];
Left(float16_t) weights[SEGMENT_PAGES * DEEP];
Fragment(float) own_scores[OWN_PAGES * WIDE], total[SPLIT ? 1 : VALUE_TILES * OWN_STEP * WIDE];
uint segment;

#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#define FIRST_ROW (gl_SubgroupID / ACROSS * M)
#define CELL(index, i) cells[(SPLIT ? (index) * CELLS : 0) + (i)]

// The page or patch that is this member's at an index, and where a fragment of one starts.
uint own(uint index) { return index * ACROSS + gl_SubgroupID % ACROSS; }
uint own_start(uint at) { return own(at / WIDE) * 16 + at % WIDE * N; }

bool has_patch(uint index) { return VALUE_PATCHES % STEP == 0 || own(index) < VALUE_PATCHES; }

// Planes past the end repeat the last, and are never multiplied.
uint plane_of(uint index, uint within) {
    return PLANES % TILE_PLANES == 0 ? index * TILE_PLANES + within : min(index * TILE_PLANES + within, PLANES - 1);
}

void find_next_head(uint next) {
    EACH(i, PLACES) next_head[i] = head_of(next * SEGMENT_PAGES + gl_SubgroupID, (i * LANES + gl_SubgroupInvocationID) % PAGE, 0);
}

void fetch(Address places[PLACES], uint index) {
    EACH(i, CELLS) {
        uint cell = i * LANES + gl_SubgroupInvocationID;
        CELL(index, i) = fetch_cell(places[i % PLACES], KEY_BITS, plane_of(index, cell / PAGE), cell % PAGE);
    }
}

void fetch_to_keep(uint index) { fetch(head, index); }

// An offset that no compiler knows to be zero keeps the queries of all tiles from staying in registers.
void fetch_queries(uint index) {
    EACH(i, QUERY_CELLS) {
        uint cell = i * THREADS + THREAD;
        query_cells[i] = query_cell(cell / TILE_PLANES % ROWS, plane_of(index, cell % TILE_PLANES) + (segment >> 31));
    }
}

void store(uint index) {
    barrier();
    EACH(i, CELLS) {
        uint cell = i * LANES + gl_SubgroupInvocationID, line = gl_SubgroupID * PAGE + cell % PAGE;
        tile[line * PITCH + cell / PAGE] = value_halves(CELL(index, i), plane_of(index, cell / PAGE), segment * SEGMENT + line);
    }
}

void score_tile(uint index) {
    store(index);
    EACH(i, QUERY_CELLS) {
        uint cell = i * THREADS + THREAD;
        if (cell < ROWS * TILE_PLANES) tile[QUERIES + cell / TILE_PLANES * PITCH + cell % TILE_PLANES] = query_cells[i];
    }
    if (!SPLIT) fetch(head, (index + 1) % KEY_TILES);
    if (index + 1 < KEY_TILES) fetch_queries(index + 1);
    barrier();
    EACH(piece, STEP * DEEP) if (index * STEP * DEEP + piece < PATCHES * DEEP) {
        Left(float16_t) queries;
        coopMatLoad(queries, tile, QUERIES + FIRST_ROW * PITCH + piece * K / 8, PITCH, BY_ROW);
        EACH(at, OWN_PAGES * WIDE) {
            Right(float16_t) keys;
            coopMatLoad(keys, tile, own_start(at) * PITCH + piece * K / 8, PITCH, BY_COLUMN);
            own_scores[at] = coopMatMulAdd(queries, keys, own_scores[at]);
        }
    }
}

void weigh_segment() {
    barrier();
    EACH(at, OWN_PAGES * WIDE) {
        coopMatStore(own_scores[at], scores, FIRST_ROW * SCORE_PITCH + own_start(at) / 4, SCORE_PITCH, BY_ROW);
    }
    barrier();
    weigh_rows(THREAD, segment);
    barrier();
    EACH(piece, SEGMENT_PAGES * DEEP) {
        coopMatLoad(weights[piece], scores, FIRST_ROW * WEIGHT_PITCH + piece * K / 8, WEIGHT_PITCH, BY_ROW);
    }
}

void sum_tile(uint index) {
    store(index);
    bool is_last = index + 1 == VALUE_TILES;
    if (!SPLIT && !is_last) fetch(head, index + 1);
    if (!SPLIT && is_last && segment + 1 < end_segment) fetch(next_head, 0);
    if (is_last) fetch_queries(0);
    barrier();
    EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        Fragment(float) sum = Fragment(float)(0.0), old_factor, new_factor;
        EACH(piece, SEGMENT_PAGES * DEEP) {
            Right(float16_t) values;
            coopMatLoad(values, tile, piece * K * PITCH + own_start(at) / 8, PITCH, BY_ROW);
            sum = coopMatMulAdd(weights[piece], values, sum);
        }
        if (SPLIT) {
            carry_fragment(sum, FIRST_ROW, index * STEP * 16 + own_start(at), false, (segment - first_segment) * HEADS);
        } else {
            LOAD_FOR_ROWS(old_factor, old_factors, FIRST_ROW);
            LOAD_FOR_ROWS(new_factor, new_factors, FIRST_ROW);
            fold_fragment(total[SPLIT ? 0 : index * OWN_STEP * WIDE + at], sum, old_factor, new_factor);
        }
    }
}

void carry_tile(uint index, bool loads) {
    EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        carry_fragment(total[SPLIT ? 0 : index * OWN_STEP * WIDE + at], FIRST_ROW, index * STEP * 16 + own_start(at), loads, 0);
    }
}

void start_totals(uint index) {
    EACH(at, OWN_STEP * WIDE) total[SPLIT ? 0 : index * OWN_STEP * WIDE + at] = Fragment(float)(0.0);
    if (resumes()) carry_tile(index, true);
}

void store_totals(uint index) { carry_tile(index, false); }

void main() {
    if (!find_item()) return;
    segment = first_segment;
    find_next_head(first_segment);
    EACH(i, PLACES) head[i] = next_head[i];
    if (!SPLIT) fetch(head, 0);
    fetch_queries(0);
    find_results(THREAD);
    EACH(item, ROW_ITEMS) state[item] = vec2(LOWEST, 0.0);
    barrier();
    if (resumes()) carry_states(THREAD, true, 0);
    if (!SPLIT) { CALL_FOR(VALUE_TILES, start_totals); }

    for (; segment < end_segment; segment++) {
        if (segment + 1 < end_segment) find_next_head(segment + 1);
        EACH(at, OWN_PAGES * WIDE) own_scores[at] = Fragment(float)(0.0);
        if (SPLIT) {
            CALL_FOR(KEY_TILES, fetch_to_keep);
            CALL_FOR(KEY_TILES, score_tile);
        } else {
            [[dont_unroll]] for (uint index = 0; index < KEY_TILES; index++) score_tile(index);
        }
        weigh_segment();
        CALL_FOR(VALUE_TILES, sum_tile);
        if (SPLIT) carry_states(THREAD, false, (segment - first_segment) * HEADS);
        EACH(i, PLACES) head[i] = next_head[i];
    }
    if (SPLIT) return;
    carry_states(THREAD, false, 0);
    CALL_FOR(VALUE_TILES, store_totals);
}
