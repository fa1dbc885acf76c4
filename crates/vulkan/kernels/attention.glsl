// What the attention kernels share. A workgroup takes one KV head, ROWS of the query heads that read it, from one
// token or several, and a range of segments. It leaves a maximum, a sum and a vector for the next kernel to finish:
// for the whole range, or if it is SPLIT, for each segment.
//
// With LISTS, attention is sparse. A workgroup then takes one token, and the entries of that token's list stand for
// positions. Their lines are read IN_PLACE, or have been GATHERED in the staging buffer.

#include "common.glsl"
#include "math.glsl"
#include "page.glsl"
#include "history.glsl"
#include "line_cache.glsl"

ARGUMENTS(
    uint layer_offset;
    uint chunk_start;  // in segments; or if they are split, the one that goes in a token's first slot
    uint chunk_end;    // or with lists, the most segments of one
    float scale;
    Address items;   // or with lists, the table of tokens that history.glsl describes
    Address tokens;  // which with lists is written here, for the kernel that finishes
    Address pages;
    Address prepared;
    Address vectors;
    Address states;
    Address kv_staging;
    // Only lists have the rest.
    Address selection;
    Address window_lines;
    Address runs;
    uint first_list;  // the token that has it
    uint run_bytes;
    uint window_page;  // as in a History
    uint window_row;
    uint window_rows_a_page;
)

const uint SEGMENT_PAGES = SEGMENT / PAGE, GQA_RATIO = HEADS / KV_HEADS;
const uint TOKEN_ROWS = GQA_RATIO < ROWS / TOKENS ? GQA_RATIO : ROWS / TOKENS;  // z counts the rest of a token's heads

// In a MASKED layer a token may see later ones, and the table of tokens has the last position that each sees.
const bool MASKED = (FLAGS & 1) != 0;

uint first_token, token_count, first_position, last_position, first_page, first_segment, end_segment;

float greatest(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

uint first_seen(uint position) { return WINDOW == 0 || position < WINDOW ? 0 : position + 1 - WINDOW; }

const uint GATHERED = 2;
Token list_token;
uint recent_entries, dropped_lines;

// These two mirror `outcore_ops::Lists`.
void find_list(uint index) {
    first_token = first_list + index;
    token_count = 1;
    list_token = token_at(items, first_token);
    uint lines = lines_seen(list_token.position);
    recent_entries = min(LIST_WINDOW, list_token.position + 1);
    dropped_lines = CHOSEN > 0 ? (max(lines / GROUP_LINES, CHOSEN) - CHOSEN) * GROUP_LINES : 0;
    first_position = last_position = recent_entries + lines - dropped_lines - 1;
}

Address listed_line(uint entry) {
    if (LIST_WINDOW > 0 && (LINE_STRIDE == 0 || entry < recent_entries)) {
        History history = History(LIST_WINDOW, LINE_BYTES, window_page, window_row, window_rows_a_page);
        Address run = after(runs, list_token.run * run_bytes);
        return recall(history, window_lines, run, first_token, list_token, recent_entries - 1 - entry);
    }
    uint index = entry - recent_entries, line = index + dropped_lines;
    if (dropped_lines > 0 && index < CHOSEN * GROUP_LINES) {
        line = Words(selection).at[first_token * CHOSEN + index / GROUP_LINES] * GROUP_LINES + index % GROUP_LINES;
    }
    return cached_line(after(pages, 8 * list_token.first_page), line, layer_offset, kv_staging);
}

Address gathered_line(uint entry) {
    return after(kv_staging, ((first_token - first_list) * chunk_end * SEGMENT + entry) * LINE_BYTES);
}

// A token's first slot of results.
uint slot_of(uint token) { return LISTS == 0 ? Quads(tokens).at[token].w : token * (SPLIT ? chunk_end : 1); }

bool find_segments_of_list() {
    find_list(SPLIT ? GROUP_Y / chunk_end : GROUP_Y);
    first_segment = SPLIT ? GROUP_Y % chunk_end : 0;
    end_segment = SPLIT ? first_segment + 1 : last_position / SEGMENT + 1;
    if (first_segment + gl_WorkGroupID.x + gl_WorkGroupID.z + gl_LocalInvocationID.x == 0) {
        QuadsOut(tokens).at[first_token] = uvec4(0, 0, last_position, slot_of(first_token));
    }
    return first_segment * SEGMENT <= last_position;
}

// Returns false for the empty items that fill a recorded dispatch, and those that end before the chunk.
bool find_item() {
    if (LISTS > 0) return find_segments_of_list();
    uvec4 item = Quads(items).at[GROUP_Y];
    first_token = item.x & 0xffffffu;
    token_count = item.x >> 24;
    first_position = item.y;
    last_position = first_position + token_count - 1;
    if (MASKED && token_count > 0) last_position = Quads(tokens).at[first_token + token_count - 1].z;
    first_page = item.z;
    first_segment = SPLIT ? item.w & 0xffffffu : max(chunk_start, first_seen(first_position) / SEGMENT);
    end_segment = SPLIT ? first_segment + (item.w >> 24) : min(chunk_end, last_position / SEGMENT + 1);
    // Runs that share these segments differ in their later pages.
    if (MASKED && SPLIT) last_position = min(last_position, end_segment * SEGMENT - 1);
    return token_count > 0 && first_segment < end_segment;
}

// Whether live rows go on from the results of an earlier chunk.
bool resumes() { return !SPLIT && chunk_start > 0; }

uint row_head_in_group(uint row) { return gl_WorkGroupID.z * TOKEN_ROWS + row % TOKEN_ROWS; }
uint row_head(uint row) { return gl_WorkGroupID.x * GQA_RATIO + row_head_in_group(row); }
uint row_position(uint row) { return first_position + row / TOKEN_ROWS; }

uint row_last_seen(uint row) {
    return MASKED ? Quads(tokens).at[first_token + min(row / TOKEN_ROWS, token_count - 1)].z : row_position(row);
}

bool row_lives(uint row) {
    return row / TOKEN_ROWS < token_count && row_head_in_group(row) < GQA_RATIO && row_last_seen(row) >= first_segment * SEGMENT;
}

// Where the positions that a row sees start and end, counted from the segment's first.
ivec2 seen_by(uint row, uint segment) {
    uint last = min(row_last_seen(row), last_position);
    uint own = MASKED ? min(row_position(row), first_position + token_count - 1) : last;
    return ivec2(WINDOW == 0 ? 0 : int(first_seen(own) - segment * SEGMENT), int(last + 1 - segment * SEGMENT));
}

uvec4 query_cell(uint row, uint plane) {
    uint line = (first_token + row / TOKEN_ROWS) * HEADS + row_head(row);
    return row_lives(row) ? Quads(prepared).at[line * PLANES + plane] : uvec4(0);
}

// A live row's index in `states`, and its line of `vectors`. Each further segment's is HEADS more.
uint row_result(uint row) {
    return (slot_of(first_token + row / TOKEN_ROWS) + (SPLIT ? first_segment - chunk_start : 0)) * HEADS + row_head(row);
}

// Pages past the item's last are not there, so they repeat it.
Address entry_of(uint page) { return Pairs(pages).at[first_page + min(page, last_position / PAGE)]; }

// The head's keys (side 0) or values (side 1).
Address head_at(Address entry, uint side) {
    return after(layer_part(entry, layer_offset, kv_staging), gl_WorkGroupID.x * HEAD_BYTES + side * VALUE_START);
}

Address head_in_page(uint page, uint side) { return head_at(entry_of(page), side); }

// What `fetch_cell` takes for one position of a page. Entries past a list's last repeat it.
Address head_of(uint page, uint position, uint side) {
    if (LISTS == 0) return head_in_page(page, side);
    uint entry = min(page * PAGE + position, last_position);
    uint offset = gl_WorkGroupID.x * HEAD_SIZE * 2 + side * (LINE_BYTES - KV_HEADS * HEAD_SIZE * 2);
    return after(LISTS == GATHERED ? gathered_line(entry) : listed_line(entry), offset);
}
