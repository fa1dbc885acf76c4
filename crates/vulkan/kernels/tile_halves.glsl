// Brings 16-bit weights, raw or packed, into `weight_tile` as f16. A thread takes CELLS consecutive cells of a row:
// a power of two, within one group, and whole blocks if they are packed. `first` counts cells from the row's start.

const uint OWN_BLOCKS = (CELLS + 3) / 4, OWN_CODES = (OWN_BLOCKS + 3) / 4 * 3;

uvec4 next_cells[CELLS];  // raw; or if packed, half as many plain ones
uvec4 next_codes[OWN_CODES];
uvec2 next_header, later_header;
Exceptions next_exceptions;

// Cells start at a multiple of CELLS, so most widths need one test for all of them.
bool in_row(uint first, uint cell) { return first + (BLOCKS * 4 % CELLS == 0 ? 0 : cell) < BLOCKS * 4; }

// Exceptions are found through a header, so that goes one fetch earlier and nothing waits for it.
void fetch_early(uint row, uint first) {
    if (PACKED && in_row(first, 0)) later_header = fetch_packing_header(matrix, row, first / 32);
}

bool ends_with_fourth(uint first) { return OWN_BLOCKS >= 4 || (first / 4 + OWN_BLOCKS) % 4 == 0; }

// The next call's `first` is greater by `stride`.
void fetch_weights(uint row, uint first, uint stride) {
    if (!in_row(first, 0)) return;
    uint block = first / 4 % 8;
    Address cell = cell_of(matrix, row, first / 32);
    Quads planes = Quads(after(cell, (PACKED ? HEADER_PLANES + block * BLOCK_PLANES : first % 32) * STRIP * 16));
    EACH(i, PACKED ? CELLS / 2 : CELLS) if (in_row(first, PACKED ? 2 * i : i)) next_cells[i] = planes.at[i * STRIP];
    if (!PACKED) return;
    // Each three planes of codes are rotated so that the thread's first block comes first.
    EACH(i, OWN_CODES) if (i < OWN_BLOCKS || ends_with_fourth(first)) {
        next_codes[i] = Quads(cell).at[((block / 4 + i / 3) * 3 + (block % 4 + i) % 3) * STRIP];
    }
    next_header = later_header;
    fetch_early(row, first + stride);
    next_exceptions = fetch_exceptions(matrix, row, next_header, block, block + OWN_BLOCKS - 1);
}

uvec4 as_halves(uvec4 cell) {
    if (KIND == F16) return cell;
    vec4 low = clamp(unpack_floats(cell, 0), -65504.0, 65504.0), high = clamp(unpack_floats(cell, 1), -65504.0, 65504.0);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

// Writes what was last fetched, from `weight_tile[at]` on.
void share_weights(uint first, uint at) {
    if (!in_row(first, 0)) return;
    if (!PACKED) {
        EACH(i, CELLS) weight_tile[at + i] = as_halves(next_cells[i]);
        return;
    }
    EACH(block, OWN_BLOCKS) {
        uint three = block / 4 * 3, turn = block % 4;
        uvec4 codes = next_codes[three + turn % 3];
        if ((turn == 3 || block + 1 == OWN_BLOCKS) && ends_with_fourth(first)) {
            codes = fourth_codes(codes, next_codes[three + (turn + 1) % 3], next_codes[three + (turn + 2) % 3]);
        }
        EACH(plane, 4) {
            weight_tile[at + block * 4 + plane] = expand_cell(next_cells[block * 2 + plane / 2], codes, next_header, plane);
        }
    }
    // Shared memory can be indexed, where registers would need a selection for each word.
    while (next_exceptions.at < next_exceptions.end) {
        uvec2 exception = take_exception(next_exceptions);
        uint cell = exception.x / 8 - first % 32, word = exception.x / 2 % 4;
        if (cell < CELLS) weight_tile[at + cell][word] = with_exception(weight_tile[at + cell][word], exception);
    }
    if (KIND == BF16) EACH(i, CELLS) weight_tile[at + i] = as_halves(weight_tile[at + i]);
}
