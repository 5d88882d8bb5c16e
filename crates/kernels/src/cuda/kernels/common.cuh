// What all kernels share. Structs that the host fills mirror one in Rust, field by field.
#pragma once

#include "intrinsics.cuh"

#define FOR_EACH(index, count) for (u32 index = threadIdx.x; index < (count); index += blockDim.x)

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 NO_TOKEN = 0xffffffff;
// The number of columns that share one scale.
constexpr int BLOCK = 32;
constexpr int PAGE_TOKENS = 16;
constexpr float LOG2_E = 1.44269504f;

// The unit of asynchronous copies.
struct alignas(16) Chunk {
    u32 words[4];
};

template <class T>
INLINE T& shared_memory() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the host asks for too little shared memory");
    return *static_cast<T*>(shared_bytes());
}

INLINE u32 lane() { return threadIdx.x % WARP; }
INLINE u32 warp() { return threadIdx.x / WARP; }

INLINE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }
INLINE u16 to_bf16(float value) { return to_bf16_pair(value, 0.0f); }
INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }
INLINE float sigmoid(float x) { return reciprocal(1.0f + exponential(-x)); }

INLINE float softplus(float x) {
    // The logarithm of a sum so close to one would keep few digits.
    const float grown = exponential(x);
    return x > 20.0f ? x : x < -5.0f ? grown - grown * grown / 2 : log_two(1.0f + grown) / LOG2_E;
}

// Returns bits that order as the magnitude does, with NaN the largest, so that no NaN is dropped.
INLINE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }
INLINE bool is_finite(float value) { return magnitude_bits(value) < 0x7f800000; }
INLINE bool is_normal(float value) { return is_finite(value) && magnitude_bits(value) >> 23; }

// Returns a key that is larger for larger values, and for lower indices among equal values.
INLINE u64 rank_key(float value, u32 index) {
    // Adding zero makes -0.0 equal to 0.0.
    u32 bits = __float_as_uint(value + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

INLINE u32 index_of(u64 key) { return ~u32(key); }

struct Sum {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Largest {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

// Reduces over each run of LANES lanes, all of which get the result.
template <int LANES, class T, class Combine>
INLINE T reduce_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Reduces over the block, using the start of shared memory. Zero must be neutral for `combine`, so
// that idle warps change no bit.
template <class T, class Combine>
INLINE T reduce_block(T value, Combine combine) {
    auto& warps = shared_memory<T[WARP]>();
    value = reduce_lanes<WARP>(value, combine);
    if (lane() == 0) warps[warp()] = value;
    __syncthreads();
    value = lane() < blockDim.x / WARP ? warps[lane()] : T(0);
    __syncthreads();
    return reduce_lanes<WARP>(value, combine);
}
