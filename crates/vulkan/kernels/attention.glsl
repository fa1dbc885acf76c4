// What the attention kernels share. A workgroup takes one KV head, ROWS of the query heads that read it, from one
// token or several, and a range of segments. It leaves a maximum, a sum and a vector for the next kernel to finish:
// for the whole range, or if it is SPLIT, for each segment.

#include "common.glsl"
#include "math.glsl"
#include "page.glsl"

ARGUMENTS(
    uint layer_offset;
    uint chunk_start;  // in segments; or if they are split, the one that goes in a token's first slot
    uint chunk_end;
    float scale;
    Address items;
    Address tokens;
    Address pages;
    Address prepared;
    Address vectors;
    Address states;
    Address kv_staging;
)

const uint SEGMENT_PAGES = SEGMENT / PAGE, GQA_RATIO = HEADS / KV_HEADS;
const uint TOKEN_ROWS = GQA_RATIO < ROWS / TOKENS ? GQA_RATIO : ROWS / TOKENS;  // z counts the rest of a token's heads

uint first_token, token_count, first_position, last_position, first_page, first_segment, end_segment;

float greatest(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

uint first_seen(uint position) { return WINDOW == 0 || position < WINDOW ? 0 : position + 1 - WINDOW; }

// Returns false for the empty items that fill a recorded dispatch, and those that end before the chunk.
bool find_item() {
    uvec4 item = Quads(items).at[GROUP_Y];
    first_token = item.x & 0xffffffu;
    token_count = item.x >> 24;
    first_position = item.y;
    last_position = first_position + token_count - 1;
    first_page = item.z;
    first_segment = SPLIT ? item.w & 0xffffffu : max(chunk_start, first_seen(first_position) / SEGMENT);
    end_segment = SPLIT ? first_segment + (item.w >> 24) : min(chunk_end, last_position / SEGMENT + 1);
    return token_count > 0 && first_segment < end_segment;
}

// Whether live rows go on from the results of an earlier chunk.
bool resumes() { return !SPLIT && chunk_start > 0; }

uint row_head_in_group(uint row) { return gl_WorkGroupID.z * TOKEN_ROWS + row % TOKEN_ROWS; }
uint row_head(uint row) { return gl_WorkGroupID.x * GQA_RATIO + row_head_in_group(row); }
uint row_position(uint row) { return first_position + row / TOKEN_ROWS; }

bool row_lives(uint row) {
    return row / TOKEN_ROWS < token_count && row_head_in_group(row) < GQA_RATIO && row_position(row) >= first_segment * SEGMENT;
}

// Where the positions that a row sees start and end, counted from the segment's first.
ivec2 seen_by(uint row, uint segment) {
    uint own = min(row_position(row), last_position);
    return ivec2(WINDOW == 0 ? 0 : int(first_seen(own) - segment * SEGMENT), int(own + 1 - segment * SEGMENT));
}

uvec4 query_cell(uint row, uint plane) {
    uint line = (first_token + row / TOKEN_ROWS) * HEADS + row_head(row);
    return row_lives(row) ? Quads(prepared).at[line * PLANES + plane] : uvec4(0);
}

// A live row's index in `states`, and its line of `vectors`. Each further segment's is HEADS more.
uint row_result(uint row) {
    return (Quads(tokens).at[first_token + row / TOKEN_ROWS].w + (SPLIT ? first_segment - chunk_start : 0)) * HEADS + row_head(row);
}

// Pages past the item's last are not there, so they repeat it.
Address entry_of(uint page) { return Pairs(pages).at[first_page + min(page, last_position / PAGE)]; }

// The head's keys (side 0) or values (side 1).
Address head_at(Address entry, uint side) {
    return after(layer_part(entry, layer_offset, kv_staging), gl_WorkGroupID.x * HEAD_BYTES + side * KEY_BYTES);
}

Address head_in_page(uint page, uint side) { return head_at(entry_of(page), side); }
