// The mirror of `outcore_ops::History`, and of the tables through which a token finds its run.

struct History {
    uint slots;
    uint row_bytes;
    uint first_page;
    uint first_row;
    uint rows_a_page;
};

// An entry of the table of tokens.
struct Token {
    uint first_page;  // of its run, in the table of pages
    uint position;
    uint run;
    uint index;  // in its run
};

Token token_at(Address token_runs, uint token) {
    uvec4 entry = Quads(token_runs).at[token];
    return Token(entry.x, entry.y, entry.z, entry.w);
}

// A position's slot in a run's ring, and in the copy that the step captures. `run` is its row in the table of runs,
// which recur.comp describes.
uvec4 slots_of(History history, Address run, uint position) {
    uint row = history.first_row + position % history.slots, offset = row % history.rows_a_page * history.row_bytes;
    uvec4 pages = Quads(run).at[2 + history.first_page + row / history.rows_a_page];
    return uvec4(after(pages.xy, offset), after(pages.zw, offset));
}

// The row so many positions before a token's. `rows` are the step's own.
Address recall(History history, Address rows, Address run, uint token, Token entry, uint back) {
    if (back <= entry.index) return after(rows, (token - back) * history.row_bytes);
    return slots_of(history, run, entry.position - back).xy;
}
