// The mirror of `outcore_ops::LineCache`.

const uint CACHE_STRIDE = LINE_STRIDE > 0 ? LINE_STRIDE : 1;
const uint CACHE_PART_BYTES = (PAGE + CACHE_STRIDE - 1) / CACHE_STRIDE * LINE_BYTES;

uint lines_seen(uint position) { return LINE_STRIDE > 0 ? (position + 1) / CACHE_STRIDE : 0; }

// `pages` are a run's entries in the table. An entry's lowest bit marks a row of the staging buffer, and the next an
// address that is the cache's part already.
Address cached_line(Address pages, uint line, uint cache_offset, Address kv_staging) {
    uint position = (line + 1) * CACHE_STRIDE - 1, offset = position % PAGE / CACHE_STRIDE * LINE_BYTES;
    Address entry = Pairs(pages).at[position / PAGE];
    if ((entry.x & 1) != 0) return after(kv_staging, entry.y * CACHE_PART_BYTES + offset);
    return after(Address(entry.x & ~2u, entry.y), (entry.x & 2) != 0 ? offset : cache_offset + offset);
}
