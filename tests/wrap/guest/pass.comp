#version 460
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 256) in;
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(push_constant) uniform Pass {
    Words words;
    uint count, first, old, new, mask;
    Words errors;
};

void main() {
    for (uint index = gl_GlobalInvocationID.x; index < count; index += 256 * gl_NumWorkGroups.x) {
        uint word = (first + index) * 0x9e3779b1u;
        word = (word ^ word >> 15) * 0x85ebca6bu;
        word = (word ^ word >> 13) & mask;
        if (old != 0 && words.at[index] != word + old) errors.at[0] = 1;
        words.at[index] = word + new;
    }
}
