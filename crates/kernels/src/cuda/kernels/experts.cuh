// What passes from the gate to the grouped products.
#pragma once

#include "weights.cuh"

struct Pair {
    u32 row;
    u32 expert;
    float weight;
};

struct Swiglu {
    float slope, cubic, limit, offset;
};

struct Mlp {
    // The gate, up and down projections.
    Matrix matrices[3];
    Swiglu swiglu;
    // The expert's index in its layer.
    u64 expert;
    // The LoRA weights that every row gets for the first two matrices and for the last, or null.
    const u32* recovery[2];
};

// A token-expert pair, once the pairs are sorted by expert.
struct alignas(8) Slot {
    u32 row;
    // The factor that converts the expert's output into steps.
    float factor;
};

// Slots of one expert, as many as a block of threads takes.
struct Group {
    Mlp mlp;
    u32 first_slot;
    u32 slots;
};
