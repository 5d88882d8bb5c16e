// Turns a slot's gate and up projections into the input of its down projection, with a block of
// threads for each slot. The arithmetic is the CPU's, operation by operation.

#include "experts.cuh"
#include "operand.cuh"

struct Activation {
    // The slots are those of these groups, or else the rows of one dense block.
    const Group* groups;
    const float* projected;
    Operand out;
    u32 stride;
    // A dense block's activation, and the panels of its gate projection.
    Swiglu swiglu;
    u32 panels;
};

// These avoid `fminf` and `fmaxf`, which would drop a NaN.
INLINE float at_most(float limit, float value) { return limit < value ? limit : value; }
INLINE float at_least(float limit, float value) { return limit > value ? limit : value; }

// This is `exp` of `src/cpu/math.rs`, which explains it.
INLINE float portable_exp(float x) {
    constexpr float SHIFT = (3 << 22) + 127;
    x = at_most(88.0f, at_least(-88.0f, x));
    const float shifted = fmaf(x, LOG2_E, SHIFT), whole = shifted - SHIFT;
    const float rest = fmaf(whole, 2.1219444e-4f, fmaf(whole, -355.0f / 512.0f, x));
    float series = fmaf(1.0f / 5040.0f, rest, 1.0f / 720.0f);
    series = fmaf(series, rest, 1.0f / 120.0f);
    series = fmaf(series, rest, 1.0f / 24.0f);
    series = fmaf(series, rest, 1.0f / 6.0f);
    series = fmaf(series, rest, 0.5f);
    series = fmaf(series, rest, 1.0f);
    series = fmaf(series, rest, 1.0f);
    return series * __uint_as_float(__float_as_uint(shifted) << 23);
}

INLINE float swiglu(Swiglu with, float gate, float up) {
    gate = at_most(with.limit, gate);
    up = at_least(-with.limit, at_most(with.limit, up));
    const float slope = fmaf(gate * -with.cubic, gate, -with.slope);
    return gate / (1.0f + portable_exp(gate * slope)) * (up + with.offset);
}

KERNEL(activate, Activation) {
    const Group* group = a.groups ? a.groups + blockIdx.y : nullptr;
    if (group && blockIdx.x >= group->slots) return;
    const u64 slot = blockIdx.x + (group ? group->first_slot : 0);
    const u32 inner = (group ? group->mlp.matrices[0].panels : a.panels) * PANEL_ROWS;
    const Swiglu with = group ? group->mlp.swiglu : a.swiglu;
    const float* gates = a.projected + slot * a.stride;
    FOR_EACH (column, a.out.padded(inner)) {
        const float value =
            column < inner ? swiglu(with, gates[column], gates[inner + column]) : 0.0f;
        if (a.out.is_int8) {
            a.out.store(slot, column, quantize(value));
        } else {
            a.out.half(slot, column) = to_bf16(value);
        }
    }
}
