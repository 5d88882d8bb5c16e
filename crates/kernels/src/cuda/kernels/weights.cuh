// A matrix of weights, in the panels of 16 rows that the host has packed. They are the CPU's own,
// which `src/cpu/blocks.rs` and `src/cpu/affine/panel.rs` describe.
#pragma once

#include "common.cuh"

constexpr int PANEL_ROWS = 16;

struct Matrix {
    const u8* weights;
    // A float for each row, or null.
    const float* biases;
    // The distance between panels, since those of a gate and an up projection alternate.
    u32 stride_bytes;
    // The number of panels, which is even.
    u32 panels;
    // The number of blocks of columns.
    u32 blocks;
    // The format's id, or zero for an expert that is not held.
    u32 format;

    INLINE const u8* panel(u64 index) const { return weights + index * stride_bytes; }
};
