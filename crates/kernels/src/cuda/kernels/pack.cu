// Quantizes a checkpoint's rows into weight blocks, with the levels that the CPU would choose.

#include "weights.cuh"

enum Dtype : u32 { PADDING, BF16, F16, F32 };

struct SourceRow {
    u32 offset_bytes;
    Dtype dtype;
};

struct Pack {
    const u8* source;
    // The source rows, sixteen for each panel.
    const SourceRow* rows;
    void* out;
    // A flag that the kernel sets if a weight does not fit the format.
    u32* unfit;
    u32 columns;
    u32 bits;
};

using LaneValues = float[LANE_PAIRS][2];

INLINE float read(const Pack& a, SourceRow row, u32 column) {
    if (row.dtype == PADDING || column >= a.columns) return 0.0f;
    const u8* values = a.source + row.offset_bytes;
    if (row.dtype == F32) return reinterpret_cast<const float*>(values)[column];
    u16 bits = reinterpret_cast<const u16*>(values)[column];
    return row.dtype == F16 ? from_f16(bits) : from_bf16(bits);
}

INLINE bool store(const LaneValues& values, WeightBlock<16>& out) {
    bool fits = true;
    for (int p = 0; p < LANE_PAIRS; p++) {
        u32 pair = to_bf16_pair(values[p][0], values[p][1]);
        out.halves[p / 4][lane()].words[p % 4] = pair;
        fits &= is_finite(from_bf16(pair)) && is_finite(from_bf16(pair >> 16));
    }
    return fits;
}

// Four lanes share a row. With four bits, the value of largest magnitude gets level -8, and the
// scale is then fitted to the levels by least squares.
template <int BITS>
INLINE bool store(const LaneValues& values, WeightBlock<BITS>& out) {
    constexpr int WORD_PAIRS = WeightBlock<BITS>::WORD_PAIRS;
    typename WeightBlock<BITS>::Levels levels = {};
    float scales[2];
    for (int row = 0; row < 2; row++) {
        // The lowest bit prefers a positive value among equal magnitudes.
        u32 extreme = 0;
        for (int i = 0; i < 8; i++) {
            float value = values[i / 2 * 2 + row][i % 2];
            extreme = max(extreme, magnitude_bits(value) << 1 | (value >= 0.0f));
        }
        extreme = reduce_lanes<4>(extreme, Largest());
        float end_level = BITS == 8 ? 127.0f : extreme & 1 ? -8.0f : 8.0f;
        float scale = __uint_as_float(extreme >> 1) / end_level;
        float inverse = inverse_scale(scale), along = 0.0f, norm = 0.0f;
        for (int i = 0; i < 8; i++) {
            int p = i / 2 * 2 + row;
            int level = min(to_level(values[p][i % 2], inverse), (1 << (BITS - 1)) - 1);
            along += values[p][i % 2] * level;
            norm += level * level;
            u32 stored = BITS == 8 ? level & 0xff : level + 8;
            levels.words[p / WORD_PAIRS] |= stored << (p % WORD_PAIRS * BITS + i % 2 * 16);
        }
        along = reduce_lanes<4>(along, Sum());
        norm = reduce_lanes<4>(norm, Sum());
        scales[row] = BITS == 4 && norm > 0.0f ? along / norm : scale;
    }
    out.levels[lane()] = levels;
    if (lane() % 4 == 0) out.scales[lane() / 4] = to_bf16_pair(scales[0], scales[1]);
    // The format's scales are f16.
    u32 halves = to_f16_pair(scales[0], scales[1]);
    return is_finite(from_f16(halves)) && is_finite(from_f16(halves >> 16));
}

// The value of largest magnitude becomes 4 or 6, which loses nothing of a block that was MXFP4.
INLINE bool store(const LaneValues& values, WeightBlock<MXFP4>& out) {
    typename WeightBlock<4>::Levels codes = {};
    bool fits = true;
#pragma unroll
    for (int row = 0; row < 2; row++) {
        u32 largest = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            largest = max(largest, magnitude_bits(values[i / 2 * 2 + row][i % 2]));
        largest = reduce_lanes<4>(largest, Largest());
        const u32 exponent = max(largest >> 23, 4u) - 2;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int p = i / 2 * 2 + row;
            const float size = fabsf(values[p][i % 2]) * __uint_as_float((254 - exponent) << 23);
            const u32 code = (size > 0.25f) + (size > 0.75f) + (size > 1.25f) + (size > 1.75f) +
                             (size > 2.5f) + (size > 3.5f) + (size > 5.0f) +
                             8 * (values[p][i % 2] < 0.0f);
            codes.words[p / 4] |= code << (p % 4 * 4 + i % 2 * 16);
        }
        if (lane() % 4 == 0) out.exponents[lane() / 4][row] = exponent;
        fits &= is_finite(2.0f * __uint_as_float(largest));
    }
    out.levels[lane()] = codes;
    return fits;
}

// Packs one panel with each block of threads.
KERNEL(pack, Pack) {
    const SourceRow* rows = a.rows + blockIdx.x * PANEL_ROWS + lane() / 4;
    const u32 blocks = (a.columns + BLOCK - 1) / BLOCK;
    for (u32 block = warp(); block < blocks; block += THREADS / WARP) {
        LaneValues values;
        for (int p = 0; p < LANE_PAIRS; p++) {
            for (int i = 0; i < 2; i++) {
                values[p][i] = read(a, rows[p % 2 * 8], block * BLOCK + pair_column(p, lane()) + i);
            }
        }
        u64 index = u64(blockIdx.x) * blocks + block;
        bool fits = a.bits == 16  ? store(values, static_cast<WeightBlock<16>*>(a.out)[index])
                    : a.bits == 8 ? store(values, static_cast<WeightBlock<8>*>(a.out)[index])
                    : a.bits == 4 ? store(values, static_cast<WeightBlock<4>*>(a.out)[index])
                                  : store(values, static_cast<WeightBlock<MXFP4>*>(a.out)[index]);
        if (!fits) *a.unfit = 1;
    }
}
