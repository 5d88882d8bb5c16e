// Activations as a product reads them: rows of bf16 for float weights, and rows of int8 for all
// others. A row is padded with zeros to whole blocks, or to whole quads.
#pragma once

#include "common.cuh"

constexpr int QUAD_BLOCKS = 4;

// Four blocks, so that their scales fill one unit of an asynchronous copy.
struct alignas(16) Quad {
    i8 levels[QUAD_BLOCKS][BLOCK];
    float scales[QUAD_BLOCKS];
};

// One value of a block of int8.
struct Quantized {
    int level;
    float scale;
};

// Quantizes a warp's values as one block, with the arithmetic of the CPU's `Int8Block`.
INLINE Quantized quantize(float value) {
    const u32 largest = reduce_lanes<BLOCK>(magnitude_bits(value), Largest());
    const float scale = __uint_as_float(largest) / 127.0f;
    return {is_normal(scale) ? __float2int_rn(value * (1.0f / scale)) : 0, scale};
}

struct Operand {
    u8* rows;
    u32 row_bytes;
    u32 is_int8;

    INLINE u32 padded(u32 width) const {
        const u32 unit = is_int8 ? QUAD_BLOCKS * BLOCK : BLOCK;
        return (width + unit - 1) / unit * unit;
    }

    INLINE u16& half(u64 row, u32 column) const {
        return reinterpret_cast<u16*>(rows + row * row_bytes)[column];
    }

    INLINE Quad& quad(u64 row, u32 block) const {
        return reinterpret_cast<Quad*>(rows + row * row_bytes)[block / QUAD_BLOCKS];
    }

    INLINE float value(u64 row, u32 column) const {
        if (!is_int8) return from_bf16(half(row, column));
        const u32 block = column / BLOCK;
        const Quad& own = quad(row, block);
        return own.levels[block % QUAD_BLOCKS][column % BLOCK] * own.scales[block % QUAD_BLOCKS];
    }

    INLINE void store(u64 row, u32 column, Quantized value) const {
        const u32 block = column / BLOCK;
        Quad& own = quad(row, block);
        own.levels[block % QUAD_BLOCKS][column % BLOCK] = value.level;
        if (column % BLOCK == 0) own.scales[block % QUAD_BLOCKS] = value.scale;
    }
};
