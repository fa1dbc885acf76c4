// Brings STEP blocks of a quantized tile into shared memory, by way of registers that are filled a step ahead.

// A block's quads in a line. Each piece that a matrix unit loads must start a quad, and where a unit takes a whole
// block whose halves have their own scales, a zero quad between the halves gives both half-zeroed operands.
const bool SPREAD = K == 8, GAPPED = K == 32 && HAS_HALVES;
const uint INPUT_QUADS = SPREAD ? 4 : 2, DIGIT_QUADS = GAPPED ? 3 : INPUT_QUADS, WEIGHT_QUADS = DIGITS * DIGIT_QUADS;
// An odd pitch keeps eight lines out of each other's banks.
const uint INPUT_PITCH = STEP * INPUT_QUADS + 1, WEIGHT_PITCH = STEP * WEIGHT_QUADS + 1;
const uint STEPS = (BLOCKS + STEP - 1) / STEP;

shared uvec4 weight_tile[ROWS * WEIGHT_PITCH], input_tile[TOKENS * INPUT_PITCH];
// Planes of [block][row]: scales, then minimums or the two halves' scales. Planes of [block][token]: scales, then sums.
const uint WEIGHT_FACTORS = HAS_HALVES ? 3 : 1 + MINIMUMS, INPUT_FACTORS = 1 + MINIMUMS;
// The sums of halves are not among the encoded inputs, and are made here.
const uint FETCHED_FACTORS = MINIMUMS == 1 ? 2 : 1;
shared float weight_factors[WEIGHT_FACTORS * STEP * ROWS], input_factors[INPUT_FACTORS * STEP * TOKENS];

const uint WEIGHT_ITEMS = (ROWS * STEP + THREADS - 1) / THREADS;
const uint INPUT_ITEMS = (TOKENS * STEP * 2 + THREADS - 1) / THREADS;
const uint FACTOR_ITEMS = (TOKENS * FETCHED_FACTORS + THREADS - 1) / THREADS;

Header next_header;
Body next_bodies[WEIGHT_ITEMS];
uvec4 next_inputs[INPUT_ITEMS], next_factors[FACTOR_ITEMS];
uint input_starts[INPUT_ITEMS], factor_starts[FACTOR_ITEMS];  // bytes

bool in_matrix(uint block) { return BLOCKS % STEP == 0 || block < BLOCKS; }
bool within(uint item, uint items) { return items % THREADS == 0 || item < items; }

void find_inputs() {
    uint thread = gl_LocalInvocationID.x;
    EACH(i, INPUT_ITEMS) {
        uint item = i * THREADS + thread, token = item / (STEP * 2) % TOKENS;
        input_starts[i] = tile_input_row(token) * GROUPS * INT8_GROUP_BYTES + item % (STEP * 2) * 16;
    }
    EACH(i, FACTOR_ITEMS) {
        uint item = i * THREADS + thread, plane = item / TOKENS % FETCHED_FACTORS;
        factor_starts[i] = tile_input_row(item % TOKENS) * GROUPS * INT8_GROUP_BYTES + (INT8_SCALES + 2 * plane) * 16;
    }
}

// STEP is 1, 2 or 4, so a step's input scales are in one quad.
void fetch(uint step) {
    uint thread = gl_LocalInvocationID.x, group = step * STEP / 8, first = step * STEP % 8;
    Address cell = cell_of(matrix, own_row, group), x = after(inputs, group * INT8_GROUP_BYTES);
    next_header = fetch_header(cell, own_row, group);
    EACH(i, WEIGHT_ITEMS) {
        uint block = thread / ROWS * WEIGHT_ITEMS + i;
        if (within(i * THREADS + thread, ROWS * STEP) && in_matrix(step * STEP + block)) {
            next_bodies[i] = fetch_body(cell, first + block);
        }
    }
    EACH(i, INPUT_ITEMS) next_inputs[i] = Quads(after(x, input_starts[i] + first * BLOCK)).at[0];
    EACH(i, FACTOR_ITEMS) next_factors[i] = Quads(after(x, factor_starts[i] + first / 4 * 16)).at[0];
}

void share_digit(uint at, uvec4 low, uvec4 high) {
    weight_tile[at] = low;
    weight_tile[at + (SPREAD || GAPPED ? 2 : 1)] = high;
    if (GAPPED) weight_tile[at + 1] = uvec4(0);
    if (SPREAD) {
        weight_tile[at + 1] = low.zwzw;
        weight_tile[at + 3] = high.zwzw;
    }
}

void share(uint step) {
    uint thread = gl_LocalInvocationID.x, row = thread % ROWS, first = step * STEP % 8;
    EACH(i, WEIGHT_ITEMS) if (within(i * THREADS + thread, ROWS * STEP)) {
        uint block = thread / ROWS * WEIGHT_ITEMS + i, at = row * WEIGHT_PITCH + block * WEIGHT_QUADS;
        Block unpacked = unpack(next_header, next_bodies[i], own_row, first + block);
        share_digit(at, unpacked.low, unpacked.high);
        if (DIGITS > 1) {
            share_digit(at + DIGIT_QUADS, unpacked.second_low, unpacked.second_high);
            share_digit(at + 2 * DIGIT_QUADS, unpacked.third_low, unpacked.third_high);
        }
        vec3 factors = vec3(unpacked.scale, HAS_HALVES && KIND != NVFP4 ? vec2(unpacked.halves) : unpacked.minimums);
        EACH(plane, WEIGHT_FACTORS) weight_factors[(plane * STEP + block) * ROWS + row] = factors[plane];
    }
    EACH(i, INPUT_ITEMS) if (within(i * THREADS + thread, TOKENS * STEP * 2)) {
        uint item = i * THREADS + thread, at = item / (STEP * 2) * INPUT_PITCH + item % (STEP * 2) * (INPUT_QUADS / 2);
        input_tile[at] = next_inputs[i];
        if (SPREAD) input_tile[at + 1] = next_inputs[i].zwzw;
        uint sums = (1 + item % 2) * STEP + item / 2 % STEP;
        if (MINIMUMS == 2) input_factors[sums * TOKENS + item / (STEP * 2)] = sum16(next_inputs[i]);
    }
    EACH(i, FACTOR_ITEMS) if (within(i * THREADS + thread, TOKENS * FETCHED_FACTORS)) {
        uint item = i * THREADS + thread;
        EACH(block, STEP) {
            uint bits = word_at(next_factors[i], STEP == 4 ? block : first % 4 + block);
            input_factors[(item / TOKENS * STEP + block) * TOKENS + item % TOKENS] = uintBitsToFloat(bits);
        }
    }
}
