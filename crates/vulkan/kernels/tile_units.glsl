// A subgroup's part of a tile on matrix units: DOWN by ACROSS fragments.

const uint SUBGROUPS_DOWN = ROWS / (DOWN * M);
shared float iota[M];
Fragment(float) total[DOWN * ACROSS], partial[DOWN * ACROSS];
uint part_row, part_token;

void find_part() {
    part_row = gl_SubgroupID % SUBGROUPS_DOWN * DOWN * M;
    part_token = gl_SubgroupID / SUBGROUPS_DOWN * ACROSS * N;
    if (gl_LocalInvocationID.x < M) iota[gl_LocalInvocationID.x] = float(gl_LocalInvocationID.x);
    EACH(at, DOWN * ACROSS) total[at] = partial[at] = Fragment(float)(0.0);
}

void store_part() {
    Fragment(float) row, line;
    LOAD_FOR_ROWS(row, iota, 0);
    EACH(j, ACROSS) {
        LOAD_FOR_COLUMNS(line, lines, part_token + j * N);
        EACH(i, DOWN) EACH(e, row.length()) {
            store_total(line[e], first_row + part_row + i * M + uint(row[e]), total[j * DOWN + i][e]);
        }
    }
}
