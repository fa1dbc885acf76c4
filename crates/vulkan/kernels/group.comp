#version 460
// Sorts slots by expert, of WIDTH, and lists tiles of up to TOKENS slots. The order within an expert changes no bit.

#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"

#define COUNT_UP(counter) atomicAdd(counter, 1u, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed)

ARGUMENTS(
    uint slots;
    uint room;     // for tiles
    Address choices;
    Address addresses;
    Address list;  // tiles (the expert's address, first, end), and then the sorted slots
)

shared uint counts[WIDTH], cursors[WIDTH], tile_count;
shared Address places[WIDTH];

void main() {
    uint thread = gl_LocalInvocationID.x;
    for (uint expert = thread; expert < WIDTH; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint slot = thread; slot < slots; slot += THREADS) {
        uint expert = Pairs(choices).at[slot].x;
        if (COUNT_UP(counts[expert]) == 0) places[expert] = Pairs(addresses).at[slot];
    }
    barrier();
    for (uint expert = thread; expert < WIDTH; expert += THREADS) {
        uint first = 0, tile = 0;
        for (uint earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            tile += (counts[earlier] + TOKENS - 1) / TOKENS;
        }
        cursors[expert] = first;
        for (uint end = first + counts[expert]; first < end; first += TOKENS) {
            QuadsOut(list).at[tile++] = uvec4(places[expert], first, min(first + TOKENS, end));
        }
        if (expert == WIDTH - 1) tile_count = tile;
    }
    barrier();
    for (uint tile = tile_count + thread; tile < room; tile += THREADS) QuadsOut(list).at[tile] = uvec4(0);
    for (uint slot = thread; slot < slots; slot += THREADS) {
        WordsOut(list).at[4 * room + COUNT_UP(cursors[Pairs(choices).at[slot].x])] = slot;
    }
}
