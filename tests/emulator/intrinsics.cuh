// Takes the place of the kernels' own intrinsics.cuh, and adds what CUDA has built in. The layouts
// of matrices follow the PTX manual's sections on mma.m16n8k16 and ldmatrix.
#pragma once

#include <math.h>
#include <string.h>

#include "machine.h"

#define INLINE inline
// Marks a function that touches the emulator's own memory, and so is not bounds-checked.
#define UNCHECKED [[gnu::no_sanitize_thread, gnu::noinline]] static
#define KERNEL(name, Arguments)                                                       \
    static void name##_body(const Arguments&);                                        \
    extern "C" const emulator::Kernel name = {                                        \
        #name, [](const void* a) { name##_body(*static_cast<const Arguments*>(a)); }, \
        sizeof(Arguments), THREADS};                                                  \
    static void name##_body(const Arguments& a)

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define __syncthreads emulator::block_barrier
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float2int_rn(value) int(lrintf(value))
#define __float2ll_rn llrintf

using emulator::commit_copies;
using emulator::shared_bytes;

template <class T>
T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
T max(T a, T b) {
    return a > b ? a : b;
}

template <class T>
T atomicAdd(T* sum, T value) {
    return (*sum += value) - value;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = 1ull * high << 32 | low, result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

template <class T>
UNCHECKED T __shfl_xor_sync(unsigned, T value, int distance) {
    T* lanes = static_cast<T*>(emulator::warp_scratch());
    lanes[threadIdx.x % 32] = value;
    emulator::meet();
    return lanes[threadIdx.x % 32 ^ distance];
}

inline void copy_async(void* to, const void* from, bool present = true) {
    emulator::copy_async(to, from, present);
}

template <int PENDING_GROUPS>
void wait_for_copies() {
    emulator::wait_for_copies(PENDING_GROUPS);
}

UNCHECKED void load_matrices(unsigned* out, const void* row, bool transposed = false) {
    emulator::check_shared(row, 16);
    const unsigned lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    auto* matrices = static_cast<unsigned short (*)[8][8]>(emulator::warp_scratch());
    memcpy(matrices[lane / 8][lane % 8], row, 16);
    emulator::meet();
    for (int m = 0; m < 4; m++) {
        const auto& matrix = matrices[m];
        out[m] = transposed ? matrix[2 * t][g] | unsigned(matrix[2 * t + 1][g]) << 16
                            : matrix[g][2 * t] | unsigned(matrix[g][2 * t + 1]) << 16;
    }
}

inline void load_matrices_transposed(unsigned* out, const void* row) {
    load_matrices(out, row, true);
}

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

template <bool IS_F16>
UNCHECKED void mma(float* c, const unsigned* a, const unsigned* b) {
    struct Operands {
        float a[16][16], b[8][16];
    }& all = *static_cast<Operands*>(emulator::warp_scratch());
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#define ELEMENT(pairs, i)                                                                       \
    (IS_F16 ? float(__builtin_bit_cast(_Float16, (unsigned short)(pairs[i / 2] >> i % 2 * 16))) \
            : __uint_as_float(pairs[i / 2] >> i % 2 * 16 << 16))
    for (int i = 0; i < 8; i++) all.a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = ELEMENT(a, i);
    for (int i = 0; i < 4; i++) all.b[g][2 * t + i % 2 + i / 2 * 8] = ELEMENT(b, i);
    emulator::meet();
    for (int i = 0; i < 4; i++) {
        double sum = c[i];
        for (int k = 0; k < 16; k++)
            sum += double(all.a[g + i / 2 * 8][k]) * all.b[2 * t + i % 2][k];
        c[i] = sum;
    }
}
#define mma_bf16 mma<false>
#define mma_f16 mma<true>

UNCHECKED void mma_int8(int* c, unsigned upper, unsigned lower, unsigned b) {
    struct Operands {
        signed char a[16][16], b[8][16];
    }& all = *static_cast<Operands*>(emulator::warp_scratch());
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        all.a[g][4 * t + i] = upper >> 8 * i;
        all.a[g + 8][4 * t + i] = lower >> 8 * i;
        all.b[g][4 * t + i] = b >> 8 * i;
    }
    emulator::meet();
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) c[i] += all.a[g + i / 2 * 8][k] * all.b[2 * t + i % 2][k];
    }
}

inline unsigned round_to_bf16(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned to_bf16_pair(float low, float high) {
    return round_to_bf16(low) | round_to_bf16(high) << 16;
}

inline unsigned to_f16_pair(float low, float high) {
    const auto bits = [](float value) {
        return __builtin_bit_cast(unsigned short, _Float16(value));
    };
    return bits(low) | unsigned(bits(high)) << 16;
}

inline unsigned mask_into(unsigned value, unsigned mask, unsigned bits) {
    return (value & mask) | bits;
}

inline float power_of_two(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline float log_two(float x) { return log2f(x); }
inline float reciprocal(float x) { return 1.0f / x; }
// The hardware's sine and cosine are imprecise beyond pi, so such arguments give NaN here.
inline float sine(float x) { return fabsf(x) > 3.2f ? NAN : sinf(x); }
inline float cosine(float x) { return fabsf(x) > 3.2f ? NAN : cosf(x); }
