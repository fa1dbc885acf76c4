#version 460
// A quantized matrix and many tokens, on integer matrix units. Their sums are exact, so the bits are the scalar ones.

#include "units.glsl"
#include "tile.glsl"
#include "tile_int8.glsl"
#include "tile_units.glsl"

// Multiplications that make a block's product, and how many of them make its first half, or its first digit.
const uint RIGHTS = BLOCK / K, PIECES = GAPPED ? 2 : DIGITS * RIGHTS, FIRST_PIECES = HAS_HALVES ? PIECES / 2 : RIGHTS;

void multiply(uint block) {
    Left(int8_t) left[DOWN * PIECES];
    Fragment(float) left_factors[DOWN * WEIGHT_FACTORS];
    EACH(i, DOWN) {
        uint row = part_row + i * M, at = row * WEIGHT_PITCH + block * WEIGHT_QUADS;
        EACH(piece, PIECES) coopMatLoad(left[i * PIECES + piece], weight_tile, at + piece, WEIGHT_PITCH, BY_ROW);
        EACH(plane, WEIGHT_FACTORS) {
            LOAD_FOR_ROWS(left_factors[plane * DOWN + i], weight_factors, (plane * STEP + block) * ROWS + row);
        }
    }
    EACH(j, ACROSS) {
        Right(int8_t) right[RIGHTS];
        Fragment(float) right_factors[INPUT_FACTORS];
        uint token = part_token + j * N, at = token * INPUT_PITCH + block * INPUT_QUADS;
        EACH(piece, RIGHTS) coopMatLoad(right[piece], input_tile, at + piece, INPUT_PITCH, BY_COLUMN);
        EACH(plane, INPUT_FACTORS) {
            LOAD_FOR_COLUMNS(right_factors[plane], input_factors, (plane * STEP + block) * TOKENS + token);
        }
        EACH(i, DOWN) {
            Fragment(int32_t) first = Fragment(int32_t)(0), second = Fragment(int32_t)(0);
            EACH(count, PIECES) {
                // Digits go from the third down, so that the second sum can take two of them.
                uint piece = DIGITS > 1 ? PIECES - 1 - count : count;
                if (DIGITS > 1 && count == RIGHTS) EACH(e, second.length()) second[e] *= 256;
                if (piece < FIRST_PIECES) first = coopMatMulAdd(left[i * PIECES + piece], right[piece % RIGHTS], first);
                else second = coopMatMulAdd(left[i * PIECES + piece], right[piece % RIGHTS], second);
            }
            Fragment(float) firsts = Fragment(float)(first), seconds = Fragment(float)(second);
            EACH(e, firsts.length()) {
                vec3 row = vec3(0.0), column = vec3(0.0);
                EACH(plane, WEIGHT_FACTORS) row[plane] = left_factors[plane * DOWN + i][e];
                EACH(plane, INPUT_FACTORS) column[plane] = right_factors[plane][e];
                float product = HAS_HALVES ? firsts[e] * row.y + seconds[e] * row.z : firsts[e];  // exact products
                if (DIGITS > 1) product += seconds[e] * 256.0;
                partial[j * DOWN + i][e] = add_block(partial[j * DOWN + i][e], product, row, column);
            }
        }
    }
}

void main() {
    if (!find_tile()) return;
    find_part();
    find_inputs();
    fetch(0);
    for (uint step = 0; step < STEPS; step++) {
        share(step);
        barrier();
        if (step + 1 < STEPS) fetch(step + 1);

        if (!ROUTED || part_token < live_tokens) {
            EACH(block, STEP) if (in_matrix(step * STEP + block)) multiply(block);
            if ((step + 1) * STEP % 8 == 0 || step + 1 == STEPS) EACH(at, DOWN * ACROSS) {
                EACH(e, total[at].length()) {
                    precise float sum = total[at][e] + partial[at][e];
                    total[at][e] = sum;
                }
                partial[at] = Fragment(float)(0.0);
            }
        }
        barrier();
    }
    store_part();
}
