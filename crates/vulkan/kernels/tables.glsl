// Unpacks the types that need a table, as `dispatch/codebooks.rs` makes them. They have builds of their own, which
// keeps the others quick to compile.

const uint IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29;
const bool IQ1 = KIND == IQ1_S || KIND == IQ1_M, IQ3 = KIND == IQ3_XXS || KIND == IQ3_S;

// A buffer, since a GPU reads a constant array for one thread at a time.
layout(binding = 0) restrict readonly buffer Tables { uint tables[]; };
shared uint shared_table[SHARED_TABLE ? TABLE_WORDS : 1];

// A barrier must follow.
void share_table() {
    if (SHARED_TABLE) EACH(i, (TABLE_WORDS + THREADS - 1) / THREADS) {
        uint word = i * THREADS + gl_LocalInvocationID.x;
        if (TABLE_WORDS % THREADS == 0 || word < TABLE_WORDS) shared_table[word] = tables[TABLE_START + word];
    }
}

uint table(uint word) { return SHARED_TABLE ? shared_table[word] : tables[TABLE_START + word]; }

uint levels(uint codes) {
    return table(codes & 0xffu) + (table(codes >> 8 & 0xffu) << 8) + (table(codes >> 16 & 0xffu) << 16) + (table(codes >> 24) << 24);
}

uvec4 levels(uvec4 codes) { return uvec4(levels(codes.x), levels(codes.y), levels(codes.z), levels(codes.w)); }

// Eight values. `lows` has the low bytes of their indices, and `highs` the rest. `signs` is shifted to their bits.
uvec2 from_grid(uint lows, uint highs, uint signs) {
    const uint LAST = (IQ1 || IQ3 ? TABLE_WORDS : TABLE_WORDS / 2) - 1;
    uint index = ((lows & 0xffu) | highs << 8) & LAST;
    if (IQ1) {
        // Levels are 8 apart, from -7 or from -9.
        uint codes = table(index), least = (signs & 1) == 0 ? 121 * ONES : 119 * ONES;
        return ((uvec2(codes << 3, codes >> 1) & 24 * ONES) + least) ^ SIGNS;
    }
    uint second = IQ3 ? ((lows >> 8 & 0xffu) | highs << 7 & 0x100u) & LAST : 2 * index + 1;
    uvec2 sizes = uvec2(table(IQ3 ? index : 2 * index), table(second)), minus = uvec2(signs, signs >> 4) & ONES;
    return (sizes ^ minus * 255) + minus;  // no size is zero, so nothing carries
}

// The three digits of four floats of eight bits. The table has each code's in the bytes of a word.
uvec3 digits(uint codes) {
    uvec4 words = uvec4(table(codes & 0xffu), table(codes >> 8 & 0xffu), table(codes >> 16 & 0xffu), table(codes >> 24));
    uvec2 even = (words.xz & 0x00ff00ffu) | (words.yw << 8 & 0xff00ff00u), odd = (words.xz >> 8 & 0xffu) | (words.yw & 0xff00u);
    return uvec3((even.x & 0xffffu) | even.y << 16, odd.x | odd.y << 16, even.x >> 16 | (even.y & 0xffff0000u));
}

void unpack_digits(uvec4 codes, out uvec4 first, out uvec4 second, out uvec4 third) {
    EACH(word, 4) {
        uvec3 three = digits(codes[word]);
        first[word] = three.x;
        second[word] = three.y;
        third[word] = three.z;
    }
}

Block unpack(Header header, Body body, uint row, uint block) {
    uint own = own_short(header.head, block);
    uvec3 tail = header.tail;
    if (KIND == F8_E4M3) {
        Block result = block_of(uvec4(0), uvec4(0), ivec2(1), uintBitsToFloat(block < 4 ? tail.x : tail.y), vec2(0.0));
        unpack_digits(body.first, result.low, result.second_low, result.third_low);
        unpack_digits(body.second, result.high, result.second_high, result.third_high);
        return result;
    }
    if (KIND == IQ4_NL || KIND == IQ4_XS) {
        int six_bits = int((tail.y >> 4 * block & 15) | (tail.x >> 12 + 2 * block & 48));
        float scale = KIND == IQ4_NL ? from_half(own) : from_half(tail.x) * float(six_bits - 32);
        return block_of(levels(body.first & NIBBLES), levels(body.first >> 4 & NIBBLES), ivec2(1), scale, vec2(0.0));
    }

    uint single = word_at(body.singles, block % 4);
    uvec2 indices = IQ1 ? uvec2(single) : own_double(body, block);
    uint signs = IQ3 ? single : indices.y, spare = signs >> 28;
    if (KIND == IQ2_XXS || KIND == IQ2_XS || KIND == IQ3_XXS) {
        uint parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs ^= (parity ^ parity << 4) & 0xf0000000u;
    }
    // The indices' high bits, how far apart those of each eight values are, and the scales' bits.
    uvec3 fields = uvec3(0, 0, spare);
    if (KIND == IQ1_S) fields = uvec3(own, 3, own >> 12);
    if (KIND == IQ1_M) fields = uvec3(own, 4, (block < 4 ? tail.x : tail.y) >> block % 4 / 2 * 16 + block % 2 * 6);
    if (KIND == IQ2_XS) fields = uvec3(spare, 1, own_byte(tail, block));
    if (KIND == IQ2_S) fields = uvec3(own, 2, own >> 8);
    if (KIND == IQ3_S) fields = uvec3(own_byte(tail, block), 2, tail.z >> 4 * block);

    uvec4 lows = IQ3 ? indices.xxyy >> uvec4(0, 16, 0, 16) : indices.xxxx >> uvec4(0, 8, 16, 24);
    uvec4 highs = fields.xxxx >> fields.y * uvec4(0, 1, 2, 3);
    // Branches here and below: a `?:` among constants is left to the driver to fold, and lavapipe got these wrong.
    uvec4 minus = uvec4(signs) >> uvec4(0, 1, 2, 3);
    if (KIND == IQ1_S) minus = uvec4(own >> 15);
    if (KIND == IQ1_M) minus = uvec4(own) >> uvec4(3, 7, 11, 15);
    uvec4 low = uvec4(from_grid(lows.x, highs.x, minus.x), from_grid(lows.y, highs.y, minus.y));
    uvec4 high = uvec4(from_grid(lows.z, highs.z, minus.z), from_grid(lows.w, highs.w, minus.w));

    const uint SCALE_BITS = IQ1 ? 3 : 4;
    ivec2 odd = ivec2(uvec2(fields.z, fields.z >> SCALE_BITS) & (1u << SCALE_BITS) - 1) * 2 + 1;
    uint scattered = (tail.x >> 12 & 0xfu) | (tail.x >> 24 & 0xf0u) | (tail.y >> 4 & 0xf00u) | (tail.y >> 16 & 0xf000u);
    float factor = KIND == IQ1_M ? from_half(scattered) : own_factor(header, row);
    if (!IQ3) factor *= 0.125;
    if (KIND == IQ3_XXS) factor *= 0.25;
    return block_of(low, high, odd, HAS_HALVES ? factor : factor * float(odd.x), vec2(0.0));
}
