// Readers, which take a lane through the blocks of a panel in order. A format with row scales has
// those and a palette in a header before the blocks, and looks its codes up in registers.
#pragma once

#include "weights.cuh"

struct Header {
    // The row scales as bf16, with row g in the low half and row g + 8 in the high one.
    u32 scales[8];
    // The palette's tables hold signed bytes.
    Chunk levels, multipliers;
};

template <int FORMAT, bool IS_PALETTE = (FORMAT > PALETTE)>
struct Reader {
    using Block = WeightBlock<FORMAT>;
    static constexpr int HEADER_BYTES = 0;

    INLINE void start(const Header*) {}
    INLINE void next(const Block& block, u32 (&pairs)[LANE_PAIRS]) { block.unpack(lane(), pairs); }
};

// A lane's eight codes of a row are the nibbles of a word. Shifted for one of its four pairs, that
// pair's are the first and third.
INLINE u32 pair_codes(u32 codes, int pair) { return codes >> (pair % 2 * 4 + pair / 2 * 16); }

// The codes of one block. In `of`, `row` is 0 for row g, and 1 for row g + 8.
template <int CODE_BITS>
struct Codes {
    // Below four bits, a nibble has two bits of each row. After those words, two lanes share a word
    // for their rows' third bits.
    u32 words[CODE_BITS * WARP / 2];

    INLINE u32 of(int row) const {
        if constexpr (CODE_BITS == 4) return words[2 * lane() + row];
        u32 codes = words[lane()] >> 2 * row & 0x33333333;
        if constexpr (CODE_BITS == 3) {
            codes |= (words[WARP + lane() / 2] >> (lane() % 2 * 2 + row) & 0x11111111) << 2;
        }
        return codes;
    }
};

template <int CODE_BITS>
INLINE u32 look_up(const Chunk& table, u32 codes) {
    const u32 low = __byte_perm(table.words[0], table.words[1], codes);
    if constexpr (CODE_BITS < 4) return low;
    const u32 high = __byte_perm(table.words[2], table.words[3], codes);
    return __byte_perm(low, high, mask_into(codes >> 1, 0x4444, 0x3210));
}

INLINE u32 scaled(u32 levels, u32 both_scales, int row) {
    const u32 scale = __byte_perm(both_scales, 0, row ? 0x3232 : 0x1010);
    return fma_bf16_pairs(levels, scale, MINUS_ZERO);
}

template <int FORMAT>
struct Reader<FORMAT, true> {
    static constexpr int CODE_BITS = FORMAT - PALETTE, HEADER_BYTES = sizeof(Header);
    struct Block {
        Codes<CODE_BITS> codes;
        // The multipliers' indices, with row g in the low nibble and row g + 8 in the high one.
        u8 multipliers[8];
    };

    u32 scales;
    Chunk levels, multipliers;

    INLINE void start(const Header* header) {
        scales = header->scales[lane() / 4];
        levels = header->levels;
        multipliers = header->multipliers;
    }

    INLINE void next(const Block& block, u32 (&pairs)[LANE_PAIRS]) {
        const u32 indices = block.multipliers[lane() / 4];
        const u32 own = look_up<4>(multipliers, (indices | indices << 4) & 0xf0f);
        const u32 both = fma_bf16_pairs(signed_bytes(own), scales, MINUS_ZERO);
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) {
            const u32 codes = pair_codes(block.codes.of(p % 2), p / 2);
            pairs[p] = scaled(signed_bytes(look_up<CODE_BITS>(levels, codes)), both, p % 2);
        }
    }
};

// A span of 36 weights starts four columns later in each block, until a ninth has no start.
template <>
struct Reader<ASTC> {
    static constexpr int HEADER_BYTES = sizeof(Header);
    struct Block {
        Codes<3> codes;
        // The endpoints of the last span that starts in or before this block: for row g, then for
        // row g + 8.
        u8 endpoints[8][2][2];
    };

    u32 scales, start_column;
    // Each row's six levels in the previous span.
    u32 before[2][2];

    INLINE void start(const Header* header) {
        scales = header->scales[lane() / 4];
        start_column = before[0][0] = before[0][1] = before[1][0] = before[1][1] = 0;
    }

    // Luminances have seven bits, and 64 stands for zero.
    static INLINE u32 less_zero(u32 bytes) {
        constexpr u32 AT_128 = 0x43004300, MINUS_192 = 0xc340c340, ONE = 0x3f803f80;
        return fma_bf16_pairs(mask_into(bytes, 0x007f007f, AT_128), ONE, MINUS_192);
    }

    // Returns a level and its mirror image, in the first and third byte.
    static INLINE u32 between(u32 ends, u32 share) {
        const u32 mixed = ends * (64 - share) + __byte_perm(ends, 0, 0x1032) * share;
        return (mixed + ((mixed + 0x00200020) >> 8 & 0x00ff00ff)) >> 6;
    }

    INLINE void next(const Block& block, u32 (&pairs)[LANE_PAIRS]) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const u8* endpoints = block.endpoints[lane() / 4][row];
            const u32 ends = endpoints[0] | endpoints[1] << 16, codes = block.codes.of(row);
            const u32 outer = __byte_perm(ends, between(ends, 12), 0x2640);
            const u32 low = __byte_perm(outer, between(ends, 25), 0x6410);
            const u32 high = outer >> 16;
#pragma unroll
            for (int pair = 0; pair < LANE_PAIRS / 2; pair++) {
                const bool is_early = pair_column(2 * pair, lane()) < start_column;
                const u32 levels =
                    __byte_perm(is_early ? before[row][0] : low, is_early ? before[row][1] : high,
                                pair_codes(codes, pair));
                pairs[2 * pair + row] = scaled(less_zero(levels), scales, row);
            }
            before[row][0] = low;
            before[row][1] = high;
        }
        start_column = start_column == BLOCK ? 0 : start_column + 4;
    }
};
