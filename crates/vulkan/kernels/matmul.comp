#version 460
// A quantized matrix and many tokens, without matrix units. A thread holds DOWN by ACROSS outputs.

#include "tile.glsl"
#include "tile_int8.glsl"

void main() {
    if (!find_tile()) return;
    uint row = thread_row(), token = thread_token();
    precise float total[DOWN * ACROSS], partial[DOWN * ACROSS];
    EACH(at, DOWN * ACROSS) total[at] = partial[at] = 0.0;

    find_inputs();
    fetch(0);
    for (uint step = 0; step < STEPS; step++) {
        share(step);
        barrier();
        if (step + 1 < STEPS) fetch(step + 1);

        for (uint block = 0; block < STEP && in_matrix(step * STEP + block); block++) {
            Block left[DOWN];
            EACH(i, DOWN) {
                uint line = row + i * ROW_STRIDE, at = line * WEIGHT_PITCH + WEIGHT_QUADS * block;
                vec3 factors = vec3(0.0);
                EACH(plane, WEIGHT_FACTORS) factors[plane] = weight_factors[(plane * STEP + block) * ROWS + line];
                left[i] = block_of(weight_tile[at], weight_tile[at + 1], ivec2(factors.yz), factors.x, factors.yz);
                if (DIGITS > 1) {
                    left[i].second_low = weight_tile[at + 2];
                    left[i].second_high = weight_tile[at + 3];
                    left[i].third_low = weight_tile[at + 4];
                    left[i].third_high = weight_tile[at + 5];
                }
            }
            EACH(j, ACROSS) {
                uint line = token + j * TOKEN_STRIDE, at = line * INPUT_PITCH + 2 * block;
                vec3 factors = vec3(0.0);
                EACH(plane, INPUT_FACTORS) factors[plane] = input_factors[(plane * STEP + block) * TOKENS + line];
                uvec4 low = input_tile[at], high = input_tile[at + 1];
                EACH(i, DOWN) partial[j * DOWN + i] = add_block(partial[j * DOWN + i], left[i], low, high, factors);
            }
        }
        if ((step + 1) * STEP % 8 == 0 || step + 1 == STEPS) EACH(at, DOWN * ACROSS) {
            total[at] += partial[at];
            partial[at] = 0.0;
        }
        barrier();
    }
    EACH(j, ACROSS) EACH(i, DOWN) {
        store_total(lines[token + j * TOKEN_STRIDE], first_row + row + i * ROW_STRIDE, total[j * DOWN + i]);
    }
}
