// Sorts a layer's pairs by expert, and clears its sums.
//
// The order within an expert is left to chance: a row's product does not depend on its place, and
// the sums are integers.

#include "experts.cuh"

struct Grouping {
    const Pair* pairs;
    const i8* step_exponents;
    const Mlp* experts;
    // The rows that each expert has run, and a copy in host memory. Both may be null.
    u64* tokens;
    u64* host_tokens;
    Group* groups;
    Slot* slots;
    i64* sums;
    u8* faulty;
    u32 pair_count;
    u32 expert_count;
    u32 group_count;
    u32 log2_group_slots;
    u32 rows;
    u32 width;
};

struct Shared {
    u32 counts[MAX_EXPERTS];
    u32 next_slots[MAX_EXPERTS];
};

INLINE bool is_held(const Grouping& a, u32 expert) {
    return expert < a.expert_count && a.experts[expert].matrices[2].format != 0;
}

INLINE void lay_out_expert(const Grouping& a, Shared& shared, u32 expert) {
    const u32 count = shared.counts[expert], most = 1 << a.log2_group_slots;
    u32 slot = 0, group = 0;
    for (u32 earlier = 0; earlier < expert; earlier++) {
        slot += shared.counts[earlier];
        group += (shared.counts[earlier] + most - 1) >> a.log2_group_slots;
    }
    shared.next_slots[expert] = slot;
    if (a.tokens) a.host_tokens[expert] = a.tokens[expert] += count;
    for (u32 done = 0; done < count; done += most) {
        a.groups[group++] = {a.experts[expert], slot + done, min(most, count - done)};
    }
}

// The first block of threads sorts, and each of the others clears a row.
KERNEL(group, Grouping) {
    const u32 thread = threadIdx.x, threads = blockDim.x;
    if (blockIdx.x > 0) {
        i64* sums = a.sums + u64(blockIdx.x - 1) * a.width;
        for (u32 column = thread; column < a.width; column += threads) sums[column] = 0;
        return;
    }
    Shared& shared = shared_memory<Shared>();
    for (u32 expert = thread; expert < a.expert_count; expert += threads) shared.counts[expert] = 0;
    for (u32 group = thread; group < a.group_count; group += threads) a.groups[group] = {};
    for (u32 row = thread; row < a.rows; row += threads) a.faulty[row] = 0;
    __syncthreads();

    for (u32 index = thread; index < a.pair_count; index += threads) {
        const Pair pair = a.pairs[index];
        if (is_held(a, pair.expert)) {
            atomicAdd(&shared.counts[pair.expert], 1u);
        } else {
            a.faulty[pair.row] = 1;
        }
    }
    __syncthreads();

    for (u32 expert = thread; expert < a.expert_count; expert += threads) {
        if (shared.counts[expert] > 0) lay_out_expert(a, shared, expert);
    }
    __syncthreads();

    for (u32 index = thread; index < a.pair_count; index += threads) {
        const Pair pair = a.pairs[index];
        if (is_held(a, pair.expert)) {
            // A double makes the scaling exact, so that a tiny factor is rounded only once.
            const float factor = ldexp(double(pair.weight), -a.step_exponents[pair.row]);
            a.slots[atomicAdd(&shared.next_slots[pair.expert], 1u)] = {pair.row, factor};
        }
    }
}
