// All inline PTX, so that NVRTC needs no toolkit header. The tests' emulator has its own version of
// this file, and runs the others as they are.
#pragma once

#define INLINE __device__ __forceinline__
#define KERNEL(name, Arguments)                              \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) \
        name(const __grid_constant__ Arguments a)

extern __shared__ __align__(16) unsigned char block_memory[];

INLINE void* shared_bytes() { return block_memory; }

INLINE unsigned shared_address(const void* pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory. Unless `present`, it writes zeros and reads nothing.
INLINE void copy_async(void* to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)),
                   "r"(present ? 16 : 0)
                 : "memory");
}

// Makes one group of this thread's copies since the last call.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING_GROUPS>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING_GROUPS) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lane 8m + r names row r of matrix m.
INLINE void load_matrices(unsigned* out, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_matrices_transposed(unsigned* out, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Computes c (16x8) += a (16x16) b (16x8), the one instruction shape of every product.
#define DEFINE_MMA(type)                                                                  \
    INLINE void mma_##type(float* c, const unsigned* a, const unsigned* b) {              \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type             \
                     ".f32 "                                                              \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                     \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
    }
DEFINE_MMA(bf16)
DEFINE_MMA(f16)

// Computes the same for signed bytes, exactly. Lane 4g + t has columns 4t to 4t + 3 of a's rows g
// and g + 8, and those rows of b's column g.
INLINE void mma_int8(int* c, unsigned upper, unsigned lower, unsigned b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(upper), "r"(lower), "r"(b));
}

INLINE unsigned to_bf16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE unsigned to_f16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float from_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Returns (value & mask) | bits in one instruction, where the compiler would use two.
INLINE unsigned mask_into(unsigned value, unsigned mask, unsigned bits) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
    return result;
}

// These use the hardware's own functions, since a library's could change their bits with NVRTC's
// version.
#define DEFINE_APPROXIMATION(name, instruction)                             \
    INLINE float name(float x) {                                            \
        float result;                                                       \
        asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
        return result;                                                      \
    }
DEFINE_APPROXIMATION(power_of_two, "ex2")
DEFINE_APPROXIMATION(log_two, "lg2")
DEFINE_APPROXIMATION(reciprocal, "rcp")
// The sine and cosine are accurate only from -pi to pi.
DEFINE_APPROXIMATION(sine, "sin")
DEFINE_APPROXIMATION(cosine, "cos")
