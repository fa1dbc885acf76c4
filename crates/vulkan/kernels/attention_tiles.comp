#version 460
// Flash attention on float matrix units, for long prompts. A subgroup keeps M rows' queries, scores and results in its
// registers, and all subgroups read one copy of the KV, which passes through two tiles of shared memory by turns.
//
// A tile has STEP patches of a whole segment's keys or values. While a turn multiplies one tile, the next is stored in
// the other, and the one after that is on its way from memory.
//
// Which lane holds which element of a fragment is not known. So a row's scores are first merged across pages, element
// by element, and only that one page goes to the row's lanes, through the subgroup's own corner of shared memory.
//
// Large heads do not fit one subgroup's registers, so a team of ACROSS = 2 then shares the M rows. Each member scores
// every other page, and sums every other patch of the values.

#include "attention_fragments.glsl"

// The tiles of a segment's keys, which are followed by as many of its values.
const uint TILES = (PATCHES + STEP - 1) / STEP, PITCH = 2 * STEP + 1, TILE = SEGMENT * PITCH;
const uint CORNER_PITCH = 5, POOL_PITCH = SEGMENT / 8 + 1;
// A member's part of a tile, of a segment and of a head.
const uint OWN_STEP = STEP / ACROSS, OWN_PAGES = SEGMENT_PAGES / ACROSS, OWN_PATCHES = (PATCHES + ACROSS - 1) / ACROSS;
// The threads that fetch from one page, and the cells of each.
const uint PAGE_THREADS = THREADS / SEGMENT_PAGES, CELLS = 2 * STEP * PAGE / PAGE_THREADS;
// The lanes that share a row, and how many of a page's fours each has.
const uint ROW_LANES = LANES / M, FOURS = 4 / ROW_LANES;

shared uvec4 tiles[2 * TILE], corners[ACROSS * ROWS * CORNER_PITCH];
shared float spreads[2 * ACROSS * ROWS];

Address head, next_entry;
uvec4 cells[CELLS];
Left(float16_t) queries[PATCHES * DEEP], weights[SEGMENT_PAGES * DEEP];
Fragment(float) total[OWN_PATCHES * WIDE], scores[OWN_PAGES * WIDE];
Fragment(float) origins, sums[2 * WIDE];  // of the weights in even pages, and in odd ones; a member has only one kind
vec2 state = vec2(LOWEST, 0.0);
float maximum;
uint segment;

#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#define MEMBER (gl_SubgroupID % ACROSS)
#define FIRST_ROW (gl_SubgroupID / ACROSS * M)
#define ROW (FIRST_ROW + gl_SubgroupInvocationID % M)
#define PART (gl_SubgroupInvocationID / M)
#define CORNER (gl_SubgroupID * M * CORNER_PITCH)
#define LINE_OF(subgroup) (((subgroup) * M + gl_SubgroupInvocationID % M) * CORNER_PITCH)
#define SPREAD(which) ((2 * gl_SubgroupID + (which)) * M)
// A team's weights take the place of the last tile of keys.
#define POOL ((TILES + 1) % 2 * TILE + FIRST_ROW * POOL_PITCH)

// The page or patch that is this member's at an index.
uint own(uint index) { return index * ACROSS + MEMBER; }

bool has_plane(uint plane) { return PATCHES % STEP == 0 || plane < PLANES; }
bool has_patch(uint index) { return index < OWN_PATCHES && (PATCHES % ACROSS == 0 || own(index) < PATCHES); }

// Where the fragment at an index starts, in positions or dimensions.
uint own_start(uint index) { return own(index / WIDE) * 16 + index % WIDE * N; }

void find_entry(uint of_segment) { next_entry = entry_of(of_segment * SEGMENT_PAGES + THREAD / PAGE_THREADS); }

// Tiles past the segment's last are the next one's.
void fetch(uint tile) {
    if (tile % (2 * TILES) == 0) {
        head = head_at(next_entry, 0);
        find_entry(segment + 1 + tile / (2 * TILES));
    }
    uint side = tile / TILES % 2, bits = side == 0 ? KEY_BITS : VALUE_BITS, lane = THREAD % PAGE_THREADS;
    EACH(i, CELLS) {
        uint first = 2 * STEP * PAGE * (tile % TILES) + i * PAGE_THREADS, cell = first + lane;
        if (!has_plane(cell / PAGE)) continue;
        // One address serves all of a segment's plain cells.
        if (bits == 16) cells[i] = Quads(after(head, 16 * lane)).at[side * KEY_BYTES / 16 + first];
        else cells[i] = fetch_cell(after(head, side * KEY_BYTES), bits, cell / PAGE, cell % PAGE);
    }
}

void store(uint tile) {
    EACH(i, CELLS) {
        uint cell = i * PAGE_THREADS + THREAD % PAGE_THREADS, plane = 2 * STEP * (tile % TILES) + cell / PAGE;
        uint line = THREAD / PAGE_THREADS * PAGE + cell % PAGE;
        tiles[tile % 2 * TILE + line * PITCH + cell / PAGE] =
            tile / TILES == 1 ? value_halves(cells[i], plane, segment * SEGMENT + line) : as_halves(cells[i], KEY_BITS, plane);
    }
}

// All subgroups have passed a barrier since they read the tile before this one.
void start_turn(uint tile) {
    store(tile + 1);
    fetch(tile + 2);
    // This keeps a compiler from putting off the stores, and with them the loads.
    subgroupBarrier();
}

// Two patches at a time.
void load_queries() {
    EACH(pair, (PATCHES + 1) / 2) {
        subgroupBarrier();
        EACH(i, FOURS) {
            uint quad = PART * FOURS + i;
            corners[LINE_OF(gl_SubgroupID) + quad] = query_cell(ROW, min(4 * pair + quad, PLANES - 1));
        }
        subgroupBarrier();
        EACH(piece, 2 * DEEP) if (2 * pair * DEEP + piece < PATCHES * DEEP) {
            coopMatLoad(queries[2 * pair * DEEP + piece], corners, CORNER + piece * K / 8, CORNER_PITCH, BY_ROW);
        }
    }
}

void score_tile(uint tile) {
    if (tile > 0) barrier();
    start_turn(tile);
    uint first = tile * STEP * DEEP;
    if (first == 0) EACH(at, OWN_PAGES * WIDE) scores[at] = Fragment(float)(0.0);
    EACH(piece, STEP * DEEP) if (first + piece < PATCHES * DEEP) EACH(at, OWN_PAGES * WIDE) {
        Right(float16_t) keys;
        coopMatLoad(keys, tiles, tile % 2 * TILE + own_start(at) * PITCH + piece * K / 8, PITCH, BY_COLUMN);
        scores[at] = coopMatMulAdd(queries[first + piece], keys, scores[at]);
    }
}

// Leaves two values of each row where fragments can be loaded from.
void spread(vec2 values) {
    subgroupBarrier();
    if (PART == 0) EACH(which, 2) spreads[SPREAD(which) + gl_SubgroupInvocationID] = values[which];
    subgroupBarrier();
}

// One of this lane's fours of its row, in a member's corner.
vec4 four_of(uint member, uint index) {
    return uintBitsToFloat(corners[LINE_OF(gl_SubgroupID - MEMBER + member) + PART * FOURS + index]);
}

void mask_scores() {
    Fragment(float) first, end, column;
    spread(vec2(seen_by(ROW, segment)));
    LOAD_FOR_ROWS(first, spreads, SPREAD(0));
    LOAD_FOR_ROWS(end, spreads, SPREAD(1));
    LOAD_FOR_COLUMNS(column, iota, 0);
    EACH(at, OWN_PAGES * WIDE) EACH(e, column.length()) {
        float position = column[e] + float(own_start(at));
        scores[at][e] = position < end[e] && (WINDOW == 0 || position >= first[e]) ? scores[at][e] : LOWEST;
    }
}

// Its barrier also ends the last turn of the keys.
void find_maximum() {
    EACH(at, OWN_PAGES * WIDE) EACH(e, origins.length()) {
        precise float scaled = scores[at][e] * scale;
        scores[at][e] = scaled;
    }
    if ((segment + 1) * SEGMENT > first_position + 1 || first_seen(last_position) > segment * SEGMENT) mask_scores();
    EACH(j, WIDE) {
        Fragment(float) maxima = scores[j];
        EACH(page, OWN_PAGES - 1) EACH(e, maxima.length()) maxima[e] = max(maxima[e], scores[(page + 1) * WIDE + j][e]);
        coopMatStore(maxima, corners, CORNER + j * N / 4, CORNER_PITCH, BY_ROW);
    }
    barrier();
    maximum = LOWEST;
    EACH(member, ACROSS) EACH(i, FOURS) maximum = max(maximum, greatest(four_of(member, i)));
    EACH(bit, ROW_LANES / 2) maximum = max(maximum, subgroupShuffleXor(maximum, M << bit));
    spread(vec2(origin_of(maximum, seen_by(ROW, segment))));
    LOAD_FOR_ROWS(origins, spreads, SPREAD(0));
}

// A subgroup alone takes weights through its corner, two pages at a time, unless they can stay in their lanes.
void weigh_page(uint page) {
    if (ACROSS == 1 && !SAME_LAYOUT && page % 2 == 0) subgroupBarrier();
    EACH(j, WIDE) {
        uint at = page * WIDE + j, kind = at % (2 / ACROSS * WIDE);
        Fragment(float) weighed = scores[at];
        EACH(e, weighed.length()) {
            weighed[e] = weight_of(weighed[e], origins[e]);
            precise float next = at == kind ? weighed[e] : sums[kind][e] + weighed[e];
            sums[kind][e] = next;
        }
        if (ACROSS > 1) coopMatStore(Fragment(float16_t)(weighed), tiles, POOL + own_start(at) / 8, POOL_PITCH, BY_ROW);
        else if (SAME_LAYOUT) EACH(e, weighed.length()) weights[at][e] = float16_t(weighed[e]);
        else coopMatStore(Fragment(float16_t)(weighed), corners, CORNER + kind * N / 8, CORNER_PITCH, BY_ROW);
    }
    if (ACROSS == 1 && !SAME_LAYOUT && page % 2 == 1) {
        subgroupBarrier();
        EACH(piece, 2 * DEEP) coopMatLoad(weights[(page - 1) * DEEP + piece], corners, CORNER + piece * K / 8, CORNER_PITCH, BY_ROW);
    }
}

void offer_sums() {
    EACH(j, WIDE) {
        if (ACROSS == 1) EACH(e, origins.length()) {
            precise float both = sums[j][e] + sums[WIDE + j][e];
            sums[j][e] = both;
        }
        coopMatStore(sums[j], corners, CORNER + j * N / 4, CORNER_PITCH, BY_ROW);
    }
}

void pool_weights() {
    barrier();
    offer_sums();
    EACH(piece, SEGMENT_PAGES * DEEP) coopMatLoad(weights[piece], tiles, POOL + piece * K / 8, POOL_PITCH, BY_ROW);
    barrier();
}

// Spreads the factors of the old results and of the segment's.
void fold_rows() {
    if (ACROSS == 1) {
        subgroupBarrier();
        offer_sums();
        subgroupBarrier();
    }
    vec4 fours = vec4(0.0);
    EACH(i, FOURS) {
        precise vec4 four = ACROSS > 1 ? four_of(0, i) + four_of(1, i) : four_of(0, i);
        fours[i] = sum_by_pairs(four);
    }
    precise float weight_sum = sum_by_pairs(fours);
    EACH(bit, ROW_LANES / 2) weight_sum += subgroupShuffleXor(weight_sum, M << bit);
    spread(fold(state, vec2(maximum, weight_sum)));
}

void sum_tile(uint index) {
    start_turn(TILES + index);
    Fragment(float) sum[OWN_STEP * WIDE], old_factor, new_factor;
    EACH(at, OWN_STEP * WIDE) sum[at] = Fragment(float)(0.0);
    EACH(piece, SEGMENT_PAGES * DEEP) EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        Right(float16_t) values;
        coopMatLoad(values, tiles, (TILES + index) % 2 * TILE + piece * K * PITCH + own_start(at) / 8, PITCH, BY_ROW);
        sum[at] = coopMatMulAdd(weights[piece], values, sum[at]);
    }
    // No sooner, so that the first products can overlap the exponentials.
    if (index == 0) fold_rows();
    LOAD_FOR_ROWS(old_factor, spreads, SPREAD(0));
    LOAD_FOR_ROWS(new_factor, spreads, SPREAD(1));
    EACH(at, OWN_STEP * WIDE) if (has_patch(index * OWN_STEP + at / WIDE)) {
        fold_fragment(total[index * OWN_STEP * WIDE + at], sum[at], old_factor, new_factor);
    }
    barrier();
}

void carry(bool loads) {
    carry_state(state, ROW, loads, PART + MEMBER == 0, 0);
    EACH(at, OWN_PATCHES * WIDE) if (has_patch(at / WIDE)) carry_fragment(total[at], FIRST_ROW, own_start(at), loads, 0);
}

void main() {
    if (!find_item()) return;
    segment = first_segment;
    find_entry(segment);
    fetch(0);
    find_results(THREAD);
    load_queries();
    store(0);
    fetch(1);
    EACH(at, OWN_PATCHES * WIDE) total[at] = Fragment(float)(0.0);
    barrier();
    if (resumes()) carry(true);

    for (; segment < end_segment; segment++) {
        CALL_FOR(TILES, score_tile);
        find_maximum();
        CALL_FOR(OWN_PAGES, weigh_page);
        if (ACROSS > 1) pool_weights();
        CALL_FOR(TILES, sum_tile);
    }
    carry(false);
}
