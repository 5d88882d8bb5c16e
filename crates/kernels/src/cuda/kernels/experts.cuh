// What passes from the gate to the grouped products.
#pragma once

#include "weights.cuh"

struct Pair {
    u32 row;
    u32 expert;
    float weight;
};

struct Swiglu {
    float slope, limit, offset;

    // This avoids `fminf`, which would drop a NaN.
    INLINE float operator()(float gate, float up) const {
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        return gate * sigmoid(slope * gate) * (up + offset);
    }
};

struct Mlp {
    // Each panel is eight rows of the gate projection, then the same eight of the up projection.
    Matrix gate_up;
    Matrix down;
    Swiglu swiglu;
    // The expert's index in its layer.
    u32 expert;
    // The LoRA weights that every row gets for each of the two matrices, or null.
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
