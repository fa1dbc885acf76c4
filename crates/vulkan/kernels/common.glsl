// What every kernel starts with: its settings, and memory by address.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

// `cargo shaders` turns these into the Rust enum `Setting`. A kernel is compiled once for each set of values.
layout(constant_id = 0) const uint THREADS = 64;
layout(constant_id = 1) const bool HARDWARE_HALF = true;  // the device's own f16 conversion keeps subnormals
layout(constant_id = 2) const uint WIDTH = 256;           // values in an input row
layout(constant_id = 3) const uint ITEMS = 1;             // pieces of work for each thread
layout(constant_id = 4) const uint KIND = 0;              // the weights' type, and the parts of its unit
layout(constant_id = 5) const uint HEADER_PLANES = 0;
layout(constant_id = 6) const uint BLOCK_PLANES = 1;
layout(constant_id = 64) const uint BLOCK_WORDS = 0;
layout(constant_id = 65) const uint TAIL_BYTES = 0;
layout(constant_id = 66) const bool HAS_HALVES = false;  // see weights.glsl
layout(constant_id = 67) const uint MINIMUMS = 0;
layout(constant_id = 68) const uint TABLE_START = 0;  // see tables.glsl
layout(constant_id = 69) const uint TABLE_WORDS = 1;
layout(constant_id = 70) const bool SHARED_TABLE = false;
layout(constant_id = 170) const uint RULE = 0;  // see recur.comp
layout(constant_id = 171) const uint VALUE_HEAD_SIZE = 16;
layout(constant_id = 172) const bool TILED_HEADS = false;
layout(constant_id = 173) const uint QUERY_COLUMN = 0;
layout(constant_id = 174) const uint KEY_COLUMN = 0;
layout(constant_id = 175) const uint VALUE_COLUMN = 0;
layout(constant_id = 176) const uint DECAY_BOUND = 0;  // a float's bits, or 0 for none
layout(constant_id = 7) const uint UNIT_BYTES = 16;
layout(constant_id = 8) const uint STRIP_BYTES = 16;
layout(constant_id = 9) const bool ROUTED = false;
layout(constant_id = 10) const uint SHARING = 1;  // consecutive slots that read one input row
layout(constant_id = 110) const uint INPUT_PARTS = 1;  // a grouped matrix's groups, and the rows of each
layout(constant_id = 111) const uint PART_ROWS = 8;
layout(constant_id = 11) const uint ROWS = 16;    // a workgroup's tile
layout(constant_id = 12) const uint TOKENS = 16;
layout(constant_id = 13) const uint STEP = 1;  // blocks in shared memory at once
layout(constant_id = 14) const uint DOWN = 1;  // fragments, or single outputs, that a subgroup or thread holds
layout(constant_id = 15) const uint ACROSS = 1;
layout(constant_id = 16) const uint LANES = 32;  // the subgroup's size, where a kernel fixes it
layout(constant_id = 17) const uint M = 16;      // the matrix units' shape
layout(constant_id = 18) const uint N = 16;
layout(constant_id = 19) const uint K = 16;
layout(constant_id = 20) const uint HEADS = 1;
layout(constant_id = 21) const uint KV_HEADS = 1;
layout(constant_id = 22) const uint HEAD_SIZE = 16;
layout(constant_id = 112) const uint LATENT = 0;  // the first values of a key that are the value too, if any are
layout(constant_id = 23) const bool HALVES = false;  // rotary pairs are half a head apart
layout(constant_id = 24) const bool SPLIT = false;   // each segment of KV, or group of inputs, has its own result
layout(constant_id = 25) const uint USED = 1;        // experts for each token
layout(constant_id = 90) const uint SCORING = 0;      // see scores.glsl
layout(constant_id = 91) const uint EXPERT_GROUPS = 1;
layout(constant_id = 92) const uint USED_GROUPS = 1;
layout(constant_id = 26) const uint ROW_OP_ITEMS = 0;  // fours of a row for each thread, in a kernel with a row op
layout(constant_id = 27) const bool COPY_INPUT = false;  // see matvec.comp
layout(constant_id = 28) const uint SOURCE = 0;      // see row_op.glsl
layout(constant_id = 29) const uint FLAGS = 0;
layout(constant_id = 30) const bool PACKED = false;  // see packing.glsl
layout(constant_id = 31) const uint KEY_BITS = 16;   // see page.glsl
layout(constant_id = 32) const uint VALUE_BITS = 16;
layout(constant_id = 40) const uint WINDOW = 0;         // the positions that a query sees, unless it sees all
layout(constant_id = 41) const uint TURNED = 16;        // the values of a head that rotate
layout(constant_id = 42) const uint ACTIVATION = 0;     // see math.glsl
layout(constant_id = 43) const uint SOURCE_WIDTH = 0;   // of a row op's first source, where it is not WIDTH
layout(constant_id = 44) const uint INVERSE_WIDTH = 0;  // a float's bits
layout(constant_id = 45) const bool SAME_LAYOUT = false;  // a lane has the same elements of a result and a left operand
layout(constant_id = 46) const uint PARTIALS = 0;       // the sums that make each input of a GLU, if it is split
layout(constant_id = 100) const uint STREAMS = 1;       // of hyper-connections
layout(constant_id = 101) const uint NORM_GROUPS = 1;   // see row_op.glsl
layout(constant_id = 102) const uint NORM_WEIGHTS = 4;
layout(constant_id = 103) const bool CENTERS = false;
layout(constant_id = 104) const uint LINE_STRIDE = 0;  // see line_cache.glsl
layout(constant_id = 105) const uint LINE_BYTES = 16;
layout(constant_id = 106) const uint CHOSEN = 0;       // the lines that an indexer chooses, if there is one
layout(constant_id = 107) const uint GROUP_LINES = 1;  // the lines that each of those stands for
layout(constant_id = 108) const uint LISTS = 0;        // see attention.glsl
layout(constant_id = 109) const uint LIST_WINDOW = 0;

layout(local_size_x_id = 0) in;

const uint BLOCK = 32, GROUP = 256, STRIP = 8, PAGE = 16, SEGMENT = 128;
const uint BLOCKS = (WIDTH + BLOCK - 1) / BLOCK, GROUPS = (WIDTH + GROUP - 1) / GROUP;

// Encoded inputs go by groups. As int8: 16 quads of values, 2 of scales, and 2 of scales times sums.
// As f16: 32 quads of values, then the power of two that they were divided by.
const uint INT8_GROUP_BYTES = 320, INT8_SCALES = 16, INT8_SUMS = 18, HALF_GROUP_BYTES = 544, HALF_SCALE = 32;

#ifdef ROLLED
#define EACH(i, count) [[dont_unroll]] for (uint i = 0; i < (count); i++)
#else
#define EACH(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#endif

// In VRAM or in pinned RAM: a kernel cannot tell. Two words, so that no device needs 64-bit integers.
#define Address uvec2

#define VIEW(Name, Type, bytes) \
    layout(buffer_reference, buffer_reference_align = bytes) restrict readonly buffer Name { Type at[]; }; \
    layout(buffer_reference, buffer_reference_align = bytes) restrict writeonly buffer Name##Out { Type at[]; };
VIEW(Words, uint, 4)
VIEW(Pairs, uvec2, 8)
VIEW(Quads, uvec4, 16)
VIEW(Floats, float, 4)
VIEW(Vec2s, vec2, 8)
VIEW(Vec4s, vec4, 16)

Address after(Address address, uint bytes) {
    uint carry, low = uaddCarry(address.x, bytes, carry);
    return Address(low, address.y + carry);
}

// Selection keeps the vector in registers, where indexing may not.
uint word_at(uvec4 words, uint index) {
    return index < 2 ? (index == 0 ? words.x : words.y) : (index == 2 ? words.z : words.w);
}

// A long dispatch is cut along y, so each kernel's arguments start with `first_y`. Addresses come last.
#define ARGUMENTS(fields) layout(push_constant) uniform Arguments { uint first_y; fields };
#define GROUP_Y (gl_WorkGroupID.y + first_y)
