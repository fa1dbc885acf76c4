// A recurrent layer's matrix, in registers. A column is summed in four parts, of the rows that are equal modulo 4, and
// a thread holds one part. A workgroup takes the WHOLE matrix; or to ADVANCE on more cores, the columns that z names.

const uint COLUMNS = THREADS / 4, PART_FOURS = FOURS / 4, SHARED_TOKENS = WHOLE || ADVANCE ? TOKENS : 1;
// The line whose answer the delta rule compares with the value.
const uint ASKED = PER_CHANNEL ? DECAYED_KEY : KEY;
const uint LINE_ITEMS = (SHARED_TOKENS * LINES * FOURS + THREADS - 1) / THREADS;
shared vec4 lines[ADVANCE ? LINE_ITEMS * THREADS : LINES * FOURS];  // each token's, in parts
shared vec2 rates[SHARED_TOKENS];
// What each part gives for a key, and for a query. Tokens take the halves of `known` by turns, and so one barrier each.
shared float values[SHARED_TOKENS * COLUMNS], known[2 * THREADS], found[SHARED_TOKENS * THREADS];

vec4 cells[PART_FOURS];
float skip;

#define PART (thread / COLUMNS)
#define COLUMN (gl_WorkGroupID.z * COLUMNS + thread % COLUMNS)

uint in_parts(uint row) { return row % 4 * FOURS + row / 4; }
uint cell_at(uint four, uint i) { return (16 * four + 4 * i + PART) * VALUE_SIZE + COLUMN; }
uint part_at(uint line, uint part) { return line * THREADS + part * COLUMNS + thread % COLUMNS; }
vec4 line_beside(uint four, uint token, uint line) { return lines[(LINES * token + line) * FOURS + PART * PART_FOURS + four]; }
float value_beside(uint token) { return values[token * COLUMNS + thread % COLUMNS]; }

void load_cells() {
    EACH(four, PART_FOURS) EACH(i, 4) cells[four][i] = is_fresh ? 0.0 : Floats(state).at[cell_at(four, i)];
    if (MAMBA) skip = Floats(result_weights).at[head];
}

void store_cells(Address target) {
    EACH(four, PART_FOURS) EACH(i, 4) FloatsOut(target).at[cell_at(four, i)] = cells[four][i];
}

float recall(uint token, uint line) {
    precise float sum = 0.0;
    EACH(four, PART_FOURS) {
        vec4 beside = line_beside(four, token, line);
        EACH(i, 4) sum += cells[four][i] * beside[i];
    }
    return sum;
}

void learn(uint token) {
    vec2 rate = rates[token];
    precise float change = value_beside(token);
    if (DELTA) {
        vec4 parts;
        EACH(part, 4) parts[part] = known[part_at(token % 2, part)];
        change -= sum_by_pairs(parts) * rate.x;
    }
    change *= rate.y;
    change = settle(change);
    EACH(four, PART_FOURS) {
        vec4 decay = PER_CHANNEL ? line_beside(four, token, DECAYS) : vec4(rate.x);
        precise vec4 next = cells[four] * decay + line_beside(four, token, KEY) * change;
        cells[four] = settle(next);
    }
}

float result(uint token) {
    vec4 parts;
    EACH(part, 4) parts[part] = found[part_at(token, part)];
    precise float sum = sum_by_pairs(parts);
    if (MAMBA) sum += value_beside(token) * skip;
    return settle(sum);
}

// A tile of prepared tokens comes by way of registers that are filled a tile ahead. Each part brings the values of every
// fourth token, and later writes their results.
const uint VALUE_ITEMS = ADVANCE ? TOKENS / 4 : 1;
vec4 next_lines[LINE_ITEMS];
float next_values[VALUE_ITEMS];
vec2 next_rates;

void fetch(uint first) {
    EACH(i, LINE_ITEMS) {
        uint item = i * THREADS + thread, line = item / FOURS;
        next_lines[i] = Vec4s(AT(prepared)).at[prepared_line(min(first + line / LINES, token_count - 1), line % LINES) + item % FOURS];
    }
    EACH(i, VALUE_ITEMS) {
        uint token = first + 4 * i + PART;
        next_values[i] = token < token_count ? Floats(AT(outputs)).at[head_of(token) * VALUE_SIZE + COLUMN] : 0.0;
    }
    next_rates = Vec2s(AT(prepared)).at[prepared_rates(min(first + thread % TOKENS, token_count - 1))];
}

void advance() {
    load_cells();
    fetch(0);
    for (uint done = 0; done < token_count;) {
        uint stop = done < captured_tokens ? captured_tokens : (done < kept_tokens ? kept_tokens : token_count);
        uint count = min(TOKENS, stop - done);
        EACH(i, LINE_ITEMS) lines[i * THREADS + thread] = next_lines[i];
        EACH(i, VALUE_ITEMS) values[i * THREADS + thread] = next_values[i];
        if (thread < TOKENS) rates[thread] = next_rates;
        barrier();
        fetch(done + count);
        if (DELTA) {
            known[thread] = recall(0, ASKED);
            barrier();
        }
        // One token's sum for its query overlaps the next one's for its key. Under Mamba's rule no part needs another's
        // sum, so a whole tile passes without a barrier.
        [[dont_unroll]] for (uint token = 0; token < count; token++) {
            learn(token);
            vec2 sums = vec2(recall(token, QUERY), DELTA ? recall((token + 1) % TOKENS, ASKED) : 0.0);
            found[token * THREADS + thread] = sums.x;
            if (DELTA) {
                known[(token + 1) % 2 * THREADS + thread] = sums.y;
                barrier();
            }
        }
        if (MAMBA) barrier();
        EACH(i, VALUE_ITEMS) if (4 * i + PART < count) {
            FloatsOut(AT(outputs)).at[head_of(done + 4 * i + PART) * VALUE_SIZE + COLUMN] = result(4 * i + PART);
        }
        done += count;
        if (done == captured_tokens || done == kept_tokens) store_cells(done == kept_tokens ? state : capture);
    }
}
