// Weights as the tensor cores take them.
//
// A matrix is panels of 16 rows, and a panel is blocks of 32 columns. Of a block, lane 4g + t holds
// eight pairs: pair p is columns 8(p / 2) + 2t and the next, of row g + 8(p % 2). Four pairs in a
// row are one operand of the product instruction. Every format unpacks to bf16.
#pragma once

#include "common.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int LANE_PAIRS = 8;
// A format's id is the bits of a weight, with three exceptions: MXFP4 counts the bits beside the
// sign, ASTC counts its levels, and a palette adds a constant to its bits.
constexpr int MXFP4 = 3, ASTC = 6, PALETTE = 32;
constexpr u32 MINUS_ZERO = 0x80008000;

struct Matrix {
    const void* weights;
    u32 panels;
    u32 blocks;
    // The format's id, or zero for an expert that is not held.
    u32 bits;
    // If this is set, a float for each row follows the panels.
    u32 has_bias;
};

INLINE u32 pair_column(int pair, u32 lane) { return 8 * (pair / 2) + 2 * (lane % 4); }

// Converts the first and third byte, in two's complement, to a pair of bf16.
INLINE u32 signed_bytes(u32 bits) {
    // The low seven bits of 128 count in ones, and the sign bit turns the 128 that is taken away
    // into 256.
    constexpr u32 AT_128 = 0x43004300, MINUS_ONE = 0xbf80bf80;
    const u32 offset = mask_into(bits, 0x00800080, AT_128);
    return fma_bf16_pairs(offset, MINUS_ONE, mask_into(bits, 0x007f007f, AT_128));
}

// Pairs are in order of p, each with its first value in the low half of a word.
template <int BITS_PER_WEIGHT>
struct WeightBlock {
    static constexpr int WORD_PAIRS = 16 / BITS_PER_WEIGHT;
    struct alignas(2 * BITS_PER_WEIGHT) Levels {
        u32 words[LANE_PAIRS / WORD_PAIRS];
    };

    // The levels are bytes in two's complement, or nibbles plus 8.
    Levels levels[WARP];
    // The scales as bf16, with row g in the low half and row g + 8 in the high one.
    u32 scales[8];

    INLINE void unpack(u32 lane, u32 (&pairs)[LANE_PAIRS]) const {
        // In bf16, the low seven bits of 128 count in ones.
        constexpr u32 AT_128 = 0x43004300, MINUS_136 = 0xc308c308, ONE = 0x3f803f80;
        const Levels own = levels[lane];
        const u32 both = scales[lane / 4];
        const u32 row_scales[2] = {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)};
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) {
            u32 bits = own.words[p / WORD_PAIRS] >> p % WORD_PAIRS * BITS_PER_WEIGHT;
            u32 level;
            if constexpr (BITS_PER_WEIGHT == 4) {
                level = fma_bf16_pairs(mask_into(bits, 0x000f000f, AT_128), ONE, MINUS_136);
            } else {
                level = signed_bytes(bits);
            }
            pairs[p] = fma_bf16_pairs(level, row_scales[p % 2], MINUS_ZERO);
        }
    }
};

template <>
struct WeightBlock<16> {
    Chunk halves[2][WARP];

    INLINE void unpack(u32 lane, u32 (&pairs)[LANE_PAIRS]) const {
        const Chunk own[2] = {halves[0][lane], halves[1][lane]};
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) pairs[p] = own[p / 4].words[p % 4];
    }
};

template <>
struct WeightBlock<MXFP4> {
    // The codes are in the same order as four-bit levels.
    typename WeightBlock<4>::Levels levels[WARP];
    // The scales, as the bits of a bf16's exponent: for row g, and then for row g + 8.
    u8 exponents[8][2];

    INLINE void unpack(u32 lane, u32 (&pairs)[LANE_PAIRS]) const {
        // A code's bits at the lowest end of a bf16's range are its value over this.
        constexpr u32 TWO_TO_126 = 0x7e807e80;
        const auto own = levels[lane];
        const u32 scales[2] = {exponents[lane / 4][0] * 0x00800080u,
                               exponents[lane / 4][1] * 0x00800080u};
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) {
            const u32 codes = own.words[p / 4] >> p % 4 * 4;
            const u32 tiny = mask_into(codes << 6, 0x01c001c0, codes << 12 & MINUS_ZERO);
            const u32 value = fma_bf16_pairs(tiny, TWO_TO_126, MINUS_ZERO);
            pairs[p] = fma_bf16_pairs(value, scales[p % 2], MINUS_ZERO);
        }
    }
};
