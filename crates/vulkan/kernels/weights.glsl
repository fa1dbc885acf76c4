// Reads weights as `outcore_ops::layout` stores them. A block type is a case in `unpack`, here or in tables.glsl.

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, BF16 = 30, MXFP4 = 39;
const uint Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, Q2_0 = 42, NVFP4 = 40, F8_E4M3 = 43;
const uint Q4_BF16 = 100, INT4_G32 = 101, INT4_G64 = 102, INT4_G128 = 103, INT4_F32 = 104;

// A row's cell in the first plane of a unit. Plane `p` is then at `[p * STRIP]`.
Address cell_of(Address matrix, uint row, uint group) {
    return after(matrix, row / STRIP * STRIP_BYTES + group * UNIT_BYTES + row % STRIP * 16);
}

// Fetching is apart from unpacking, so that a kernel can have its next loads in flight while it multiplies.
struct Header {
    uvec4 head, second_head;
    uvec3 tail;
    uint factor;  // of two rows
};

// A block's body, and the cells that hold its single and its double.
struct Body {
    uvec4 first, second, singles, doubles;
};

const uint HEAD_PLANES = HEADER_PLANES - 2 * BLOCK_WORDS, TAIL_WORDS = TAIL_BYTES / 4;
const bool PAIRED = KIND == Q2_0;

uint plane_of(uint block) { return HEADER_PLANES + (block >> uint(PAIRED)) * BLOCK_PLANES; }

Header fetch_header(Address cell, uint row, uint group) {
    uint lane = row % STRIP, blocks = WIDTH % GROUP == 0 ? 8 : min(BLOCKS - group * 8, 8);
    uint tail = plane_of(blocks) * 32 - lane * 4;
    Header header = Header(uvec4(0), uvec4(0), uvec3(0), 0);
    if (HEAD_PLANES > 0) header.head = Quads(cell).at[0];
    if (HEAD_PLANES > 1) header.second_head = Quads(cell).at[STRIP];
    if (TAIL_WORDS > 0) header.tail.x = Words(cell).at[tail + lane];
    if (TAIL_WORDS > 1) header.tail.y = Words(cell).at[tail + (PAIRED && blocks <= 4 ? 0 : STRIP) + lane];
    if (TAIL_WORDS > 2) header.tail.z = Words(cell).at[tail + 2 * STRIP + lane];
    if (TAIL_BYTES % 4 != 0) header.factor = Words(cell).at[tail + TAIL_WORDS * STRIP + lane / 2];
    return header;
}

Body fetch_body(Address cell, uint block) {
    Quads planes = Quads(cell);
    uint plane = plane_of(block);
    Body body = Body(uvec4(0), uvec4(0), uvec4(0), uvec4(0));
    if (BLOCK_PLANES > 0) body.first = planes.at[plane * STRIP];
    if (BLOCK_PLANES > 1) body.second = planes.at[(plane + 1) * STRIP];
    if (BLOCK_WORDS % 2 == 1) body.singles = planes.at[(HEAD_PLANES + block / 4) * STRIP];
    if (BLOCK_WORDS >= 2) body.doubles = planes.at[(HEADER_PLANES - 4 + block / 2) * STRIP];
    return body;
}

// `outcore_ops::layout::Block`. Values with an offset move to the top of their bytes, where flipping the sign bit
// subtracts it, and the scale shrinks by the same power of two: the products keep their bits.
struct Block {
    uvec4 low, high;
    ivec2 halves;
    float scale;
    vec2 minimums;  // or NVFP4's halves, whose products are too large for an int
    uvec4 second_low, second_high, third_low, third_high;
};

// F8_E4M3's values have three signed digits in base 256.
const uint DIGITS = KIND == F8_E4M3 ? 3 : 1;

Block block_of(uvec4 low, uvec4 high, ivec2 halves, float scale, vec2 minimums) {
    return Block(low, high, halves, scale, minimums, uvec4(0), uvec4(0), uvec4(0), uvec4(0));
}

const uint ONES = 0x01010101u, NIBBLES = 15 * ONES, SIGNS = 128 * ONES;

// A block's share of a head, in the low 16 bits, and of two words of a tail, in the low 8.
uint own_short(uvec4 head, uint block) { return word_at(head, block / 2) >> block % 2 * 16; }
uint own_byte(uvec3 tail, uint block) { return (block < 4 ? tail.x : tail.y) >> block % 4 * 8; }
uvec2 own_double(Body body, uint block) { return block % 2 == 0 ? body.doubles.xy : body.doubles.zw; }
float own_factor(Header header, uint row) { return from_half(header.factor >> row % 2 * 16); }

#ifdef TABLES
#include "tables.glsl"
#else
void share_table() {}

Block unpack(Header header, Body body, uint row, uint block) {
    uvec4 low = body.first & NIBBLES, high = body.first >> 4 & NIBBLES, head = header.head;
    uint own = own_short(head, block);
    uvec4 single = uvec4(word_at(body.singles, block % 4));
    uvec2 pairs = own_double(body, block);
    Block result = block_of(low, high, ivec2(1), from_half(own), vec2(0.0));
    if (KIND == Q5_1 || KIND == Q5_K) {
        result.low |= single << uvec4(4, 3, 2, 1) & 16 * ONES;
        result.high |= single >> uvec4(0, 1, 2, 3) & 16 * ONES;
    }
    if (KIND == Q8_0) {
        result.low = body.first;
        result.high = body.second;
    } else if (KIND == Q2_0) {
        uvec4 both = body.first ^ 0xaa * ONES;
        result.low = both << 6 - block % 2 * 2 & 0xc0 * ONES;
        result.high = both << 2 - block % 2 * 2 & 0xc0 * ONES;
        result.scale = from_half((block < 4 ? header.tail.x : header.tail.y) >> block / 2 % 2 * 16) * 0.015625;
    } else if (KIND >= INT4_G32 && KIND <= INT4_F32) {
        uint rest = own_byte(header.tail, block);
        if (KIND == INT4_G64) {
            own = (block < 4 ? header.tail.x : header.tail.y) >> block / 2 % 2 * 16;
            rest = header.tail.z >> block / 2 * 8;
        } else if (KIND == INT4_G128) {
            own = header.tail.x >> block / 4 * 16;
            rest = header.factor >> row % 2 * 16 + block / 4 * 8;
        }
        uint lower_half = (rest & 0xe0u) << 8, raised = SIGNS - (rest & 15) * ONES;
        if (KIND == INT4_F32) lower_half = own_short(header.second_head, block) & 0xffffu;
        result.low = (low + raised) ^ SIGNS;
        result.high = (high + raised) ^ SIGNS;
        result.scale = uintBitsToFloat(own << 16 | lower_half);
    } else if (KIND == Q4_0 || KIND == Q4_BF16) {
        if (KIND == Q4_BF16) result.scale = uintBitsToFloat(own << 16);
        result.low = (body.first << 4 & ~NIBBLES) ^ SIGNS;
        result.high = (body.first & ~NIBBLES) ^ SIGNS;
        result.scale *= 0.0625;
    } else if (KIND == Q5_0) {
        result.low = low << 3 | (~single << uvec4(7, 6, 5, 4) & SIGNS);
        result.high = high << 3 | (~single << uvec4(3, 2, 1, 0) & SIGNS);
        result.scale *= 0.125;
    } else if (KIND == Q4_1 || KIND == Q5_1) {
        result.minimums.x = -from_half(own_short(header.second_head, block));
    } else if (KIND == Q2_K) {
        // The halves' scales are small enough to go into the values.
        vec2 factors = from_halves(header.tail.x);
        result.low = (pairs.xxxx >> uvec4(0, 2, 4, 6) & 3 * ONES) * (own & 15);
        result.high = (pairs.yyyy >> uvec4(0, 2, 4, 6) & 3 * ONES) * (own >> 8 & 15);
        result.scale = factors.x;
        result.minimums = factors.y * vec2(uvec2(own) >> uvec2(4, 12) & 15u);
    } else if (KIND == Q3_K) {
        result.low = (pairs.xxxx << uvec4(6, 4, 2, 0) >> 1 & 0x60 * ONES) | (~single << uvec4(7, 6, 5, 4) & SIGNS);
        result.high = (pairs.yyyy << uvec4(6, 4, 2, 0) >> 1 & 0x60 * ONES) | (~single << uvec4(3, 2, 1, 0) & SIGNS);
        uvec3 tail = header.tail >> block % 2 * 16;
        uint sixes = ((block % 4 < 2 ? tail.x : tail.y) >> block / 4 * 4 & 0x0f0fu) | (tail.z >> block / 2 * 2 & 0x0303u) << 4;
        result.halves = ivec2(sixes & 0xffu, sixes >> 8) - 32;
        result.scale = own_factor(header, row) * 0.03125;
    } else if (KIND == Q4_K || KIND == Q5_K) {
        uvec2 sixes = block < 4 ? head.yz & 0x3f3f3f3fu
                                : (uvec2(head.w, head.w >> 4) & NIBBLES) | (head.yz >> 2 & 0x30303030u);
        vec2 factors = from_halves(head.x) * vec2(sixes >> block % 4 * 8 & 0xffu);
        result.scale = factors.x;
        result.minimums.x = factors.y;
    } else if (KIND == Q6_K) {
        result.low = (low << 2 | (pairs.xxxx << uvec4(6, 4, 2, 0) & 0xc0c0c0c0u)) ^ SIGNS;
        result.high = (high << 2 | (pairs.yyyy << uvec4(6, 4, 2, 0) & 0xc0c0c0c0u)) ^ SIGNS;
        result.halves = ivec2(bitfieldExtract(int(own), 0, 8), bitfieldExtract(int(own), 8, 8));
        result.scale = own_factor(header, row) * 0.25;
    } else if (KIND == MXFP4 || KIND == NVFP4) {
        // A size is its code, and from 4 on also the code's low bits, and 2 more for 7.
        const uint EVERY = 0x11111111u;
        uvec4 extra = body.first & (body.first >> 2 & EVERY) * 3, minus = (body.first >> 3 & EVERY) * 15;
        uvec4 sizes = (body.first & 7 * EVERY) + extra + (extra & extra << 1 & 2 * EVERY);
        uvec4 up = sizes & ~minus, down = sizes & minus;
        result.low = (SIGNS + (up & NIBBLES) - (down & NIBBLES)) ^ SIGNS;
        result.high = (SIGNS + (up >> 4 & NIBBLES) - (down >> 4 & NIBBLES)) ^ SIGNS;
        result.scale = uintBitsToFloat((own_byte(header.tail, block) & 0xffu) << 23);
        if (KIND == NVFP4) {
            // Shifted into an f16, a float of eight bits is 2^-18 of its units.
            result.minimums = from_halves((own & 0xffu) << 7 | (own & 0xff00u) << 15);
            result.scale = uintBitsToFloat(header.tail.x) * 262144.0;
        }
    }
    return result;
}
#endif

int dot16(uvec4 left, uvec4 right) {
    int sum = 0;
    EACH(word, 4) {
#ifdef INTEGER_DOT
        sum += dotPacked4x8EXT(int(left[word]), int(right[word]));
#else
        EACH(i, 4) sum += bitfieldExtract(int(left[word]), int(8 * i), 8) * bitfieldExtract(int(right[word]), int(8 * i), 8);
#endif
    }
    return sum;
}

float sum16(uvec4 values) { return float(dot16(uvec4(ONES), values)); }

// `weights` is the block's scale and minimums. `inputs` is the input's scale, and then for one minimum its scale times
// its sum, or for two the sums of its halves.
float add_block(float partial, float product, vec3 weights, vec3 inputs) {
    precise float sum = partial + product * (weights.x * inputs.x);
    if (MINIMUMS == 1) sum = sum - weights.y * inputs.y;
    if (MINIMUMS == 2) sum = sum - (weights.y * inputs.y + weights.z * inputs.z) * inputs.x;
    return sum;
}

float add_block(float partial, Block block, uvec4 low, uvec4 high, vec3 inputs) {
    ivec2 dots = ivec2(dot16(block.low, low), dot16(block.high, high));
    if (HAS_HALVES && KIND != NVFP4) dots *= block.halves;
    float product = float(dots.x + dots.y);
    // These round the sum of two exact products, fused or not.
    if (KIND == NVFP4) product = float(dots.x) * block.minimums.x + float(dots.y) * block.minimums.y;
    if (DIGITS > 1) {
        int third = dot16(block.third_low, low) + dot16(block.third_high, high);
        product += float(third * 256 + dot16(block.second_low, low) + dot16(block.second_high, high)) * 256.0;
    }
    return add_block(partial, product, vec3(block.scale, block.minimums), inputs);
}

// Values `4 * four` and on, of a float type's block, from the cell that holds them.
vec4 unpack_floats(uvec4 cell, uint four) {
    uvec2 bits = four % 2 == 0 ? cell.xy : cell.zw;
    if (KIND == F16) return vec4(from_halves(bits.x), from_halves(bits.y));
    if (KIND == BF16) return uintBitsToFloat(uvec4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u));
    return uintBitsToFloat(cell);
}

float add_product(float start, float weight, float x) {
    precise float sum = KIND == F32 ? start + weight * x : fma(weight, x, start);
    return sum;
}

float add_products(float sum, vec4 weights, vec4 inputs) {
    EACH(i, 4) sum = add_product(sum, weights[i], inputs[i]);
    return sum;
}
