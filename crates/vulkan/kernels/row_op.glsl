// A row op is everything between two matrices, in one go over a row: a source, then a residual sum, a norm, and the
// encodings that the next matrices take. A thread holds fours of values. With a norm, one workgroup holds the whole
// row, or one of its NORM_GROUPS.
//
// A kernel that goes on to use the row itself defines KEEP_INT8 or KEEP_FLOATS. Of the workgroups that then compute
// one row, only one writes it out.

const uint LOAD = 0, SELECT_ROWS = 1, GLU = 2, MOE_COMBINE = 3, FOLD = 4, SLICE = 5, BIAS = 6, EXPERT_BIAS = 7, CAP = 8;
const uint PLACE_ROWS = 9, CONCAT = 10, CONVOLVE_OUTPUTS = 11;
const uint ROTATE = 20, REPEAT = 21, SUM = 22, GATED_MIX = 23, WEIGHED_MIX = 24, GATED_SPREAD = 25, WEIGHED_SPREAD = 26;
const bool ADD = (FLAGS & 1) != 0, KEEP = (FLAGS & 2) != 0, NORM = (FLAGS & 4) != 0;
const bool FLOATS = (FLAGS & 8) != 0, ROUNDED = (FLAGS & 16) != 0, INT8 = (FLAGS & 32) != 0, HALF = (FLAGS & 64) != 0;
const bool VECTOR = (FLAGS & 128) != 0;
const uint FOURS = WIDTH / 4, NORM_FOURS = FOURS / NORM_GROUPS, NORM_BLOCKS = BLOCKS / NORM_GROUPS;
const bool HAS_ROW_OP = ROW_OP_ITEMS > 0;

#define AT(offset) after(row_op.scratch, row_op.offset)

// A term for each four, and then a sum for each block. A wide row has room for only one of each thread's fours at a time.
const bool IN_ROUNDS = NORM_FOURS > 4096;
const uint TERMS = IN_ROUNDS ? THREADS : NORM_FOURS;
shared float squares[NORM ? TERMS + NORM_BLOCKS : 1];
shared uint largest[HAS_ROW_OP ? THREADS : 1];
shared int value_sums[HAS_ROW_OP ? THREADS : 1];
#ifdef KEEP_INT8
shared uvec4 kept_int8[HAS_ROW_OP || COPY_INPUT ? GROUPS * INT8_GROUP_BYTES / 16 : 1];
#endif
#ifdef KEEP_FLOATS
shared vec4 kept_floats[FOURS];
#endif

// Returns the factor of the head's vector.
float add_sink(inout vec2 state, uint head) { return VECTOR ? fold(state, vec2(Floats(row_op.vector).at[head], 1.0)).x : 1.0; }

// What is left of attention where one workgroup went through all of a token's KV. Otherwise see fold.comp.
vec4 folded(uint token, uint four) {
    uint slot = Quads(AT(detail)).at[token].w;
    vec2 state = vec2(LOWEST, 0.0);
    vec2 factors = fold(state, Vec2s(AT(second)).at[slot * (WIDTH / HEAD_SIZE) + four * 4 / HEAD_SIZE]);
    float kept = add_sink(state, four * 4 / HEAD_SIZE);
    precise vec4 vector = Vec4s(AT(first)).at[slot * FOURS + four] * factors.y * kept * reciprocal(state.y);
    return settle(vector);
}

// SOURCE_WIDTH is that of a token's cosines and sines.
vec4 rotated(uint row, uint four) {
    uint turned = four % (HEAD_SIZE / 4) - row_op.detail, start = row * FOURS + four - turned;
    precise vec4 own = Vec4s(AT(first)).at[row * FOURS + four];
    if (turned >= TURNED / 4) return own;
    Vec4s turns = Vec4s(after(AT(second), row * SOURCE_WIDTH * 4));
    if (HALVES) {
        vec4 a = turns.at[turned % (TURNED / 8) * 2], b = turns.at[turned % (TURNED / 8) * 2 + 1];
        vec4 other = Vec4s(AT(first)).at[start + (turned + TURNED / 8) % (TURNED / 4)], sines = vec4(a.yw, b.yw);
        own = own * vec4(a.xz, b.xz) + other * (turned < TURNED / 8 ? -sines : sines);
    } else {
        vec4 a = turns.at[turned];
        own = own * a.xxzz + own.yxwz * vec4(-a.y, a.y, -a.w, a.w);
    }
    return own;
}

// These two mirror `scalar::streams`. SOURCE_WIDTH is that of a token's weights.
vec4 mixed(uint row, uint four) {
    precise vec4 x = vec4(0.0);
    EACH(stream, STREAMS) {
        uint at = (row * STREAMS + stream) * FOURS + four;
        vec4 weights = vec4(SOURCE == WEIGHED_MIX ? Floats(AT(second)).at[row * SOURCE_WIDTH + stream] : 1.0);
        if (SOURCE == GATED_MIX) {
            vec4 gates = Vec4s(AT(second)).at[at];
            EACH(i, 4) weights[i] = sigmoid(gates[i]);
        }
        x += Vec4s(AT(first)).at[at] * weights;
    }
    return settle(x);
}

vec4 spread(uint row, uint four) {
    const uint STREAM_FOURS = FOURS / STREAMS;
    uint target = four / STREAM_FOURS, column = four % STREAM_FOURS;
    Floats weights = Floats(after(AT(second), row * SOURCE_WIDTH * 4));
    vec4 delta = Vec4s(AT(detail)).at[row * STREAM_FOURS + column];
    precise vec4 x = vec4(0.0);
    if (SOURCE == GATED_SPREAD) {
        x = Vec4s(AT(first)).at[row * FOURS + four] + delta * (2.0 * sigmoid(weights.at[target]));
        return settle(x);
    }
    EACH(stream, STREAMS) {
        x += Vec4s(AT(first)).at[row * FOURS + stream * STREAM_FOURS + column] * weights.at[(2 + stream) * STREAMS + target];
    }
    x = settle(x) + delta * weights.at[STREAMS + target];
    return settle(x);
}

// A thin matrix's result, as sum_groups.comp makes it.
vec4 summed(Address partials, uint row, uint four) {
    precise vec4 total = vec4(0.0);
    EACH(group, PARTIALS) total += Vec4s(partials).at[(row * PARTIALS + group) * FOURS + four];
    return settle(total);
}

vec4 source(uint row, uint four) {
    if (SOURCE == ROTATE) return rotated(row, four);
    if (SOURCE == REPEAT) return Vec4s(AT(first)).at[row * (FOURS / STREAMS) + four % (FOURS / STREAMS)];
    if (SOURCE == SUM || SOURCE == GATED_MIX || SOURCE == WEIGHED_MIX) return mixed(row, four);
    if (SOURCE == GATED_SPREAD || SOURCE == WEIGHED_SPREAD) return spread(row, four);
    if (SOURCE == FOLD) return folded(row, four);
    Vec4s first = Vec4s(AT(first));
    if (SOURCE == PLACE_ROWS) {
        uint placed = Words(AT(second)).at[row];
        return placed == ~0u ? first.at[row * FOURS + four] : Vec4s(AT(detail)).at[placed * FOURS + four];
    }
    if (SOURCE == CONCAT) {
        const uint LEFT = SOURCE_WIDTH / 4;
        return four < LEFT ? first.at[row * LEFT + four] : Vec4s(AT(second)).at[row * (FOURS - LEFT) + four - LEFT];
    }
    precise vec4 x = vec4(0.0);
    if (SOURCE == CONVOLVE_OUTPUTS) {
        // As `scalar::add_tap`, for USED taps. SOURCE_WIDTH is that of a row's own weights.
        uint earlier = Words(AT(second)).at[row];
        EACH(tap, USED) if (tap <= earlier) {
            uint own = row * SOURCE_WIDTH + tap * (SOURCE_WIDTH / USED) + four / (FOURS * USED / SOURCE_WIDTH);
            precise vec4 weight = Vec4s(row_op.vector).at[tap * FOURS + four] + Floats(AT(detail)).at[own];
            x = settle(x + weight * first.at[(row - tap) * FOURS + four]);
        }
    } else if (SOURCE == MOE_COMBINE) {
        EACH(rank, USED) {
            uvec2 choice = Pairs(AT(second)).at[row * USED + rank];
            precise float weight = uintBitsToFloat(choice.y) * (VECTOR ? Floats(row_op.vector).at[choice.x] : 1.0);
            x += first.at[(row * USED + rank) * FOURS + four] * weight;
        }
    } else if (SOURCE == SLICE) {
        x = first.at[row * (SOURCE_WIDTH / 4) + row_op.detail + four];
    } else if (PARTIALS > 0) {
        x = summed(AT(first), row, four);
    } else if (SOURCE == GLU && SOURCE_WIDTH != WIDTH) {
        x = vec4(Floats(AT(first)).at[row * SOURCE_WIDTH + (SOURCE_WIDTH == 1 ? 0 : four * SOURCE_WIDTH / FOURS)]);
    } else {
        x = first.at[(SOURCE == SELECT_ROWS ? Words(AT(second)).at[row] : row) * FOURS + four];
    }
    if (SOURCE == GLU) {
        vec4 up = x;
        if (PARTIALS == 0) up = Vec4s(AT(second)).at[row * FOURS + four];
        else if (row_op.second != row_op.first) up = summed(AT(second), row, four);
        if (ACTIVATION == LIMITED_SILU) {
            float limit = uintBitsToFloat(row_op.detail);
            EACH(i, 4) x[i] = x[i] > limit ? limit : x[i];
            up = clamp(up, -limit, limit);
        }
        EACH(i, 4) x[i] = glu(x[i], up[i]);
    }
    if (SOURCE == BIAS || SOURCE == EXPERT_BIAS) {
        x += Vec4s(row_op.vector).at[(SOURCE == BIAS ? 0 : Pairs(AT(second)).at[row].x) * FOURS + four];
        x = settle(x);
    }
    if (SOURCE == CAP) EACH(i, 4) x[i] = capped(x[i], uintBitsToFloat(row_op.detail));
    return x;
}

void put_int8(uint row, uint group, uint word, uint bits, bool writes) {
    if (writes) WordsOut(after(AT(int8), (row * GROUPS + group) * INT8_GROUP_BYTES)).at[word] = bits;
#ifdef KEEP_INT8
    kept_int8[group * (INT8_GROUP_BYTES / 16) + word / 4][word % 4] = bits;
#endif
}

// Every thread calls this, for its barriers. Those past the row's end hold zeros.
void encode(uint row, uint four, vec4 x, bool writes) {
    uint thread = gl_LocalInvocationID.x;
    bool inside = four < FOURS;
    if (FLOATS && inside && writes) Vec4sOut(AT(floats)).at[row * FOURS + four] = x;
    if (ROUNDED && inside && writes) {
        Vec4sOut(AT(rounded)).at[row * FOURS + four] = vec4(round11(x.x), round11(x.y), round11(x.z), round11(x.w));
    }
#ifdef KEEP_FLOATS
    if (inside) kept_floats[four] = x;
    if (!writes) return;
#endif
    if (!INT8 && !HALF) return;

    uvec4 sizes = floatBitsToUint(x) & 0x7fffffffu;
    largest[thread] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    barrier();
    uint size = 0;
    EACH(i, 8) size = max(size, largest[(thread & ~7u) + i]);
    precise float scale = settle(uintBitsToFloat(size) * (1.0 / 127.0));
    if (INT8) {
        precise vec4 shifted = x * (scale == 0.0 ? 0.0 : reciprocal(scale)) + ROUNDER;
        ivec4 values = bitfieldExtract(floatBitsToInt(shifted), 0, 8);
        uvec4 bytes = (uvec4(values) & 0xffu) << uvec4(0, 8, 16, 24);
        if (inside) put_int8(row, four / 64, four % 64, bytes.x | bytes.y | bytes.z | bytes.w, writes);
        value_sums[thread] = values.x + values.y + values.z + values.w;
    }
    if (HALF) {
        barrier();
        largest[thread] = size;
        barrier();
        EACH(i, 8) size = max(size, largest[(thread & ~63u) + 8 * i]);
        // The group's largest value lands between 2^13 and 2^14, so none overflows and few are subnormal.
        uint exponent = clamp(size >> 23, 64, 254) - 13;
        Address at = after(AT(halves), (row * GROUPS + four / 64) * HALF_GROUP_BYTES);
        if (inside && writes) PairsOut(at).at[four % 64] = to_halves(x * uintBitsToFloat((254 - exponent) << 23));
        if (inside && writes && four % 64 == 0) WordsOut(at).at[HALF_SCALE * 4] = exponent << 23;
    }
    barrier();
    if (INT8 && inside && thread % 8 == 0) {
        int sum = 0;
        EACH(i, 8) sum += value_sums[thread + i];
        precise float scaled_sum = scale * float(sum);
        put_int8(row, four / 64, INT8_SCALES * 4 + four % 64 / 8, floatBitsToUint(scale), writes);
        put_int8(row, four / 64, INT8_SUMS * 4 + four % 64 / 8, floatBitsToUint(scaled_sum), writes);
    }
}

void sum_block(uint block, uint first_term) {
    precise float sum = 0.0;
    EACH(i, 8) sum += squares[first_term + i];
    squares[TERMS + block] = sum;
}

// Every thread calls this, for its barriers.
void put_term(uint four, float term) {
    if (IN_ROUNDS) barrier();
    if (four < NORM_FOURS) squares[IN_ROUNDS ? gl_LocalInvocationID.x : four] = term;
    if (!IN_ROUNDS) return;
    barrier();
    if (four < NORM_FOURS && four % 8 == 0) sum_block(four / 8, gl_LocalInvocationID.x);
}

float sum_of_terms() {
    const uint PARTS = (NORM_BLOCKS + 7) / 8;
    barrier();
    if (!IN_ROUNDS) for (uint block = gl_LocalInvocationID.x; block < NORM_BLOCKS; block += THREADS) sum_block(block, block * 8);
    barrier();
    if (gl_LocalInvocationID.x < PARTS) {
        uint part = gl_LocalInvocationID.x;
        precise float sum = 0.0;
        EACH(i, 8) if (part * 8 + i < NORM_BLOCKS) sum += squares[TERMS + part * 8 + i];
        squares[part] = sum;
    }
    barrier();
    precise float sum = 0.0;
    EACH(part, PARTS) sum += squares[part];
    return sum;
}

// A four of the workgroup's norm group, in the whole row. Those past the group's end are past the row's.
uint in_row(uint four) { return NORM_GROUPS == 1 ? four : four < NORM_FOURS ? gl_WorkGroupID.x * NORM_FOURS + four : FOURS; }

// `start` is this thread's first four, in its norm group. THREADS is a multiple of 64.
void run_row_op(uint row, uint start, bool writes) {
    precise vec4 x[HAS_ROW_OP ? ROW_OP_ITEMS : 1];
    vec4 gains[HAS_ROW_OP ? ROW_OP_ITEMS : 1];
    EACH(i, ROW_OP_ITEMS) {
        uint four = min(in_row(start + i * THREADS), FOURS - 1);
        if (NORM) gains[i] = Vec4s(row_op.weight).at[NORM_GROUPS == 1 ? four : four % (NORM_WEIGHTS / 4)];
        x[i] = source(row, four);
        if (ADD) x[i] = settle((Vec4s(AT(base)).at[row * FOURS + four] + x[i] * row_op.delta_scale) * row_op.sum_gain);
    }
    EACH(i, ROW_OP_ITEMS) {
        uint four = start + i * THREADS;
        if (four >= NORM_FOURS) x[i] = vec4(0.0);
        if (KEEP && four < NORM_FOURS && writes) Vec4sOut(AT(kept)).at[row * FOURS + in_row(four)] = x[i];
        precise float sum = x[i].x + x[i].y + x[i].z + x[i].w;
        if (NORM) put_term(four, CENTERS ? sum : sum_of_squares(x[i]));
    }
    if (CENTERS) {
        precise float mean = sum_of_terms() * uintBitsToFloat(INVERSE_WIDTH);
        barrier();
        EACH(i, ROW_OP_ITEMS) {
            if (start + i * THREADS < NORM_FOURS) x[i] = settle(x[i] - mean);
            put_term(start + i * THREADS, sum_of_squares(x[i]));
        }
    }
    if (NORM) {
        float factor = norm_factor(sum_of_terms(), vec3(row_op.epsilon, row_op.gain, uintBitsToFloat(INVERSE_WIDTH)));
        EACH(i, ROW_OP_ITEMS) x[i] = x[i] * factor * gains[i];
    }
    EACH(i, ROW_OP_ITEMS) encode(row, in_row(start + i * THREADS), x[i], writes);
}
