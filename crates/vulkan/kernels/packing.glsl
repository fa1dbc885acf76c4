// Reads F16 and BF16 weights as `outcore_ops::packing` stores them.

const uint HEADERS_START = (GROUPS * 6 + BLOCKS * 2) * STRIP * 16, POOL_START = HEADERS_START + GROUPS * STRIP * 8;

uvec2 fetch_packing_header(Address matrix, uint row, uint group) {
    return Pairs(after(matrix, row / STRIP * STRIP_BYTES + HEADERS_START)).at[group * STRIP + row % STRIP];
}

// The codes of a fourth block, from the three planes that it shares.
uvec4 fourth_codes(uvec4 first, uvec4 second, uvec4 third) {
    return (first >> 12 & 0x000f000fu) | (second >> 8 & 0x00f000f0u) | (third >> 4 & 0x0f000f00u);
}

// One of a block's four raw cells, but for its exceptions. `plain` is from the block's plain plane `plane / 2`.
uvec4 expand_cell(uvec4 plain, uvec4 codes, uvec2 header, uint plane) {
    uint bases = (header.x >> 24) * 0x00800080u;
    if (plane % 2 == 1) plain = plain << 8 | plain >> 24;
    codes = (plane == 3 ? codes >> 2 : codes << 7 - 3 * plane) & 0x03800380u;
    if (KIND == BF16) return (codes | (plain & 0x807f807fu)) + bases;
    return ((codes | (plain & 0x007f007fu)) * 8 + bases * 8) | (plain & 0x80008000u);
}

// A range of a strip's pool, with its first two quads fetched: it is rarely longer.
struct Exceptions {
    Address pool;
    uint at, end;
    uvec4 quad, next;
};

// Those of the pairs of blocks that hold a group's blocks `first` to `last`.
Exceptions fetch_exceptions(Address matrix, uint row, uvec2 header, uint first, uint last) {
    Address pool = after(matrix, row / STRIP * STRIP_BYTES + POOL_START);
    uint start = header.x & 0xffffffu;
    uint at = start + (header.y << 8 >> first / 2 * 8 & 0xffu), end = start + (header.y >> last / 2 * 8 & 0xffu);
    Exceptions list = Exceptions(pool, at, end, uvec4(0), uvec4(0));
    if (at < end) list.quad = Quads(pool).at[at / 8];
    if ((at | 7) + 1 < end) list.next = Quads(pool).at[at / 8 + 1];
    return list;
}

// An exception's index in its group, and its rank.
uvec2 take_exception(inout Exceptions list) {
    uint bits = word_at(list.quad, list.at / 2 % 4) >> list.at % 2 * 16;
    if (++list.at % 8 == 0) {
        list.quad = list.next;
        if (list.at + 8 < list.end) list.next = Quads(list.pool).at[list.at / 8 + 1];
    }
    return uvec2(bits, bits >> 8) & 0xffu;
}

// Corrects the raw word that holds an exception.
uint with_exception(uint word, uvec2 exception) {
    uint rank = exception.y, shift = exception.x % 2 * 16, mask = (KIND == F16 ? 0x7c07u : 0x7f80u) << shift;
    return (word & ~mask) | ((KIND == F16 ? rank << 10 | rank >> 5 : rank << 7) << shift & mask);
}

// A row's block, for the kernels that unpack into registers.
struct PackedBlock {
    uvec2 header;
    uvec4 codes, low, high;
    Exceptions exceptions;
};

PackedBlock fetch_packed(Address matrix, uint row, uint block) {
    uint own = block % 8, plane = HEADER_PLANES + own * BLOCK_PLANES;
    uvec2 header = fetch_packing_header(matrix, row, block / 8);
    Quads planes = Quads(cell_of(matrix, row, block / 8));
    // The threads of four blocks ask for the same planes, which then cross the bus once.
    uvec4 codes[3], low = planes.at[plane * STRIP], high = planes.at[(plane + 1) * STRIP];
    EACH(i, 3) codes[i] = planes.at[(own / 4 * 3 + i) * STRIP];
    uvec4 fourth = fourth_codes(codes[0], codes[1], codes[2]);
    uvec4 chosen = own % 4 < 2 ? (own % 4 == 0 ? codes[0] : codes[1]) : (own % 4 == 2 ? codes[2] : fourth);
    return PackedBlock(header, chosen, low, high, fetch_exceptions(matrix, row, header, own, own));
}

uvec4 raw_cell(PackedBlock stored, uint block, uint plane) {
    uvec4 cell = expand_cell(plane < 2 ? stored.low : stored.high, stored.codes, stored.header, plane);
    while (stored.exceptions.at < stored.exceptions.end) {
        uvec2 exception = take_exception(stored.exceptions);
        uint word = exception.x / 2 - (block % 8 * 4 + plane) * 4;
        cell = mix(cell, uvec4(with_exception(word_at(cell, word), exception)), equal(uvec4(word), uvec4(0, 1, 2, 3)));
    }
    return cell;
}
