// Takes a warp through the blocks of a quantized panel, and unpacks them as the tensor cores take
// them. `formats.rs` describes the format in macros, so one reader serves them all.
//
// Lane 4g + t has rows g and g + 8, which are its two sides. Of each half of a block it has group
// t, which is four columns in the bytes of a word.
#pragma once

#include "weights.cuh"

// `formats.rs` numbers these alike, and `src/affine` describes most of them.
enum { FLOATS, UNSIGNED, CENTERED, SIGNED, TABLE, PALETTE_TABLE, ASTC };
enum { F16, BF16, BYTES, NIBBLES, WIDE, FP8, ODD, EXPONENT, PALETTE_MULTIPLIER, ONE };
enum { OWN_SIGNS, EVEN_SIGNS, SIGN_BY_RUN, SIGN_BY_BLOCK };

constexpr bool IS_FLOAT = LEVELS == FLOATS;
constexpr bool HAS_OFFSETS = LEVELS == UNSIGNED;
constexpr u32 EACH_BYTE = 0x01010101;

// The start of a panel, in a format with row scales.
struct Header {
    u16 scales[PANEL_ROWS];
    // The palette's tables hold signed bytes.
    Chunk levels, multipliers;
};

INLINE const u8* super_block_of(const void* panel, u32 block) {
    return static_cast<const u8*>(panel) + block / SUPER_BLOCKS * SUPER_BYTES;
}

// A word of float weights is two columns of a row.
INLINE u32 float_pair(const void* panel, u32 block, u32 pair, u32 row) {
    return reinterpret_cast<const u32*>(super_block_of(panel, block))[pair * PANEL_ROWS + row];
}

// What a lane has of one row of a block.
struct Side {
    // The signed levels of its group in each half.
    u32 levels[2];
    float scales[SPANS], offsets[SPANS];
};

// Gathers the low nibbles of four bytes, which is how `__byte_perm` takes its indices.
INLINE u32 selector(u32 codes) { return __byte_perm(codes | codes >> 4, 0, 0x20); }

INLINE u32 look_up(const Chunk& table, u32 codes) {
    const u32 indices = selector(codes);
    const u32 low = __byte_perm(table.words[0], table.words[1], indices);
    const u32 high = __byte_perm(table.words[2], table.words[3], indices);
    return __byte_perm(low, high, mask_into(indices >> 1, 0x4444, 0x3210));
}

// Subtracts from four bytes that are below 128. Adding first keeps every borrow within its byte.
INLINE u32 less(u32 bytes, u32 zero) { return (bytes + (128 - zero) * EACH_BYTE) ^ 0x80808080; }

// The stored fields of one row of one block.
struct Fields {
    const u8* super_block;
    u32 block, row;

    INLINE u32 word(u32 index) const {
        const u32* words = reinterpret_cast<const u32*>(super_block + WORDS_AT);
        return words[(block * BLOCK_WORDS + index) * PANEL_ROWS + row];
    }
    INLINE u32 byte(u32 index) const {
        return super_block[BYTES_AT + (block * BLOCK_BYTES + index) * PANEL_ROWS + row];
    }
    INLINE u32 factor(u32 part) const {
        return reinterpret_cast<const u16*>(super_block + FACTORS_AT)[part * PANEL_ROWS + row];
    }

    // Returns a group's codes, which are packed as `src/planes.rs` says.
    INLINE u32 planes(u32 group) const {
        constexpr u32 LOW_BITS = BLOCK_WORDS == 8 ? 8 : BLOCK_WORDS < 4 ? BLOCK_WORDS : 4;
        constexpr u32 EACH = 8 / LOW_BITS, MASK = ((1 << LOW_BITS) - 1) * EACH_BYTE;
        if (BLOCK_WORDS == 3 && group >= 6) {
            return (word(group - 6) >> 6 & 3 * EACH_BYTE) |
                   (word(2) >> (group - 2) & 4 * EACH_BYTE);
        }
        u32 codes = word(group / EACH) >> group % EACH * LOW_BITS & MASK;
        if (BLOCK_WORDS == 5) codes |= (word(4) >> group & EACH_BYTE) << 4;
        if (BLOCK_WORDS == 6) codes |= (word(4 + group / 4) >> group % 4 * 2 & 3 * EACH_BYTE) << 4;
        return codes;
    }
};

// The signs and extra bits of a block that has indices, as `src/affine/grid.rs` describes them.
struct GridBits {
    u32 signs = 0, extra = 0;

    INLINE void read(Fields fields) {
#pragma unroll
        for (int index = BLOCK_BYTES - 1; index >= 0; index--)
            extra = extra << 8 | fields.byte(index);
        if (SIGNS == OWN_SIGNS || SIGNS == EVEN_SIGNS) signs = fields.word(INDICES / 4);
        if (SIGNS == EVEN_SIGNS) {
            u32 folded = signs ^ signs << 16;
            folded ^= folded << 8;
            folded ^= folded << 4;
            signs ^= folded & 0xf0000000;
            extra = extra << 4 | folded >> 28;
        }
        if (SIGNS == SIGN_BY_RUN) signs = (extra >> INDICES * HIGH_BITS & 0xf) * 0x11111111;
        if (SIGNS == SIGN_BY_BLOCK) signs = (extra >> INDICES * HIGH_BITS & 1) * 0xffffffff;
    }

    INLINE u32 codes(Fields fields, const u32* entries, u32 group) const {
        const u32 at = INDICES == 8 ? group : group / 2, shift = INDICES == 8 ? 0 : group % 2 * 4;
        const u32 high = extra >> at * HIGH_BITS & ((1 << HIGH_BITS) - 1);
        const u32 entry = entries[high << 8 | (fields.word(at / 4) >> at % 4 * 8 & 0xff)];
        const u32 own = signs >> (group / 2 + group % 2 * 4) & EACH_BYTE;
        return (entry >> shift & 7 * EACH_BYTE) | own << 3;
    }
};

// The six luminances between the two endpoints of an ASTC span.
struct Luminances {
    u32 low = 0, high = 0;

    // Returns a luminance and its mirror image, in the first and third byte.
    static INLINE u32 between(u32 ends, u32 share) {
        const u32 mixed = ends * (64 - share) + __byte_perm(ends, 0, 0x1032) * share;
        return (mixed + ((mixed + 0x00200020) >> 8 & 0x00ff00ff)) >> 6;
    }

    static INLINE Luminances of(u32 endpoints) {
        const u32 ends = __byte_perm(endpoints, 0, 0x4140);
        const u32 outer = __byte_perm(ends, between(ends, 12), 0x2640);
        return {__byte_perm(outer, between(ends, 25), 0x6410), outer >> 16};
    }
};

struct Reader {
    // The grid's entries, in a format that has one.
    const u32* entries;
    Chunk table = {{TABLE_0, TABLE_1, TABLE_2, TABLE_3}}, multipliers = {};
    // Each side's row scale, or its row's factor in NVFP4.
    float row_scales[2] = {};
    // An ASTC span of 36 weights starts one group later in each block, until a ninth has no start.
    u32 start_group = 0;
    Luminances before[2];

    static INLINE u32 row(int side) { return lane() / 4 + 8 * side; }

    INLINE void start(const u8* panel, u32 blocks, const u32* grid) {
        const Header* header = reinterpret_cast<const Header*>(panel);
        const float* factors = reinterpret_cast<const float*>(panel + blocks * SUPER_BYTES);
        entries = grid;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            if (HEADER_BYTES > 0) row_scales[side] = from_bf16(header->scales[row(side)]);
            if (SCALES == FP8) row_scales[side] = factors[row(side)] * 128.0f;
        }
        if (LEVELS == PALETTE_TABLE) {
            table = header->levels;
            multipliers = header->multipliers;
        }
    }

    // Returns a span's scale (`part` 0) or its offset (`part` 1).
    INLINE float scale(Fields fields, GridBits bits, int side, int span, int part) const {
        switch (SCALES) {
            case F16: return from_f16(fields.factor(part));
            case BF16: return from_bf16(fields.factor(0));
            case BYTES: {
                const i8 multiplier = fields.byte(span * (1 + HAS_OFFSETS) + part);
                return from_f16(fields.factor(part)) * multiplier;
            }
            case NIBBLES:
                return from_f16(fields.factor(part)) * (fields.byte(span) >> 4 * part & 0xf);
            case WIDE: {
                const u32 byte = fields.byte(0);
                const float wide = __uint_as_float(fields.factor(0) << 16 | (byte & 0xe0) << 8);
                return part ? wide * -float(byte & 0xf) : wide;
            }
            case FP8: return from_f16(u32(i8(fields.byte(span))) << 7 & 0xbfff) * row_scales[side];
            case ODD: {
                const u32 multiplier = bits.extra >> (MULTIPLIERS_AT + 4 * span) & 0xf;
                return from_f16(fields.factor(0)) * __uint_as_float(UNIT_BITS) *
                       (2 * multiplier + 1);
            }
            case EXPONENT: return __uint_as_float(fields.byte(0) << 23);
            case PALETTE_MULTIPLIER: {
                const u32 both = fields.super_block[BYTES_AT + lane() / 4];
                return i8(look_up(multipliers, both >> 4 * side & 0xf));
            }
            default: return 1.0f;
        }
    }

    // Unpacks a block of a super-block. Those of ASTC must come in order.
    INLINE void next(const u8* super_block, u32 block, Side (&sides)[2]) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const Fields fields = {super_block, block, row(side)};
            GridBits bits;
            if (INDICES > 0) bits.read(fields);
            const Luminances own = LEVELS == ASTC ? Luminances::of(fields.factor(0)) : before[side];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const u32 group = 4 * half + lane() % 4;
                u32 levels =
                    INDICES > 0 ? bits.codes(fields, entries, group) : fields.planes(group);
                if (LEVELS == CENTERED) levels = less(levels, 1 << (BLOCK_WORDS - 1));
                if (LEVELS == TABLE || LEVELS == PALETTE_TABLE) levels = look_up(table, levels);
                if (LEVELS == ASTC) {
                    const bool is_early = group < start_group;
                    const u32 low = is_early ? before[side].low : own.low;
                    const u32 high = is_early ? before[side].high : own.high;
                    levels = less(__byte_perm(low, high, selector(levels)), 64);
                }
                sides[side].levels[half] = levels;
            }
            before[side] = own;
#pragma unroll
            for (int span = 0; span < SPANS; span++) {
                sides[side].scales[span] = scale(fields, bits, side, span, 0);
                sides[side].offsets[span] = HAS_OFFSETS ? scale(fields, bits, side, span, 1) : 0.0f;
            }
        }
        start_group = start_group == 8 ? 0 : start_group + 1;
    }
};
