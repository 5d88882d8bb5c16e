// Applies LoRA weights, with a block of threads for each row. `LowRank` in `src/low_rank.rs`
// describes their words.

#include "experts.cuh"

constexpr u32 HEADER_WORDS = 3;
constexpr u32 BLOCK_WORDS = BLOCK / 2;

struct LoraUpdate {
    const u32* halves[2];
};

struct LoraLaunch {
    // Each row's LoRA weights, by head or by expert. A row without any has null, and so may the
    // whole table be.
    const LoraUpdate* const* tables;
    // The input is either groups and their slots, or rows with `heads` heads each.
    const Group* groups;
    const Slot* slots;
    const u16* input;
    float* out;
    // The LoRA weights that every row gets first, or null. Groups have their own instead.
    const u32* recovery;
    u32 input_stride;
    u32 out_stride;
    u32 heads;
    u32 half;
    // Whether `out` holds the product to add to. Otherwise it gets the deltas alone.
    u32 adds;
    u32 unused;
};

// Returns this lane's weight in a block.
INLINE float own_weight(const u32* block) {
    return from_bf16(block[lane() % BLOCK_WORDS] >> lane() / BLOCK_WORDS * 16);
}

INLINE void apply(const u32* words, const u16* row, float* out, bool adds) {
    const u32 outputs = words[1], ranks = words[2], warps = blockDim.x / WARP;
    const u32 in_blocks = (words[0] + BLOCK - 1) / BLOCK,
              out_blocks = (outputs + BLOCK - 1) / BLOCK;
    const u32* spans = words + HEADER_WORDS + ranks;
    const u32 table_blocks =
        (HEADER_WORDS + ranks + 3 * out_blocks + BLOCK_WORDS - 1) / BLOCK_WORDS;
    const u32* shrink = words + table_blocks * BLOCK_WORDS;
    const u32* expand = shrink + u64(ranks) * in_blocks * BLOCK_WORDS;
    const u16* input = row + lane();

    auto& shrunk = shared_memory<float[MAX_RANKS]>();
    for (u32 rank = warp(); rank < ranks; rank += warps) {
        const u32* weights = shrink + u64(rank) * in_blocks * BLOCK_WORDS;
        float sum = 0.0f;
        for (u32 block = 0; block < in_blocks; block++) {
            sum += own_weight(weights + block * BLOCK_WORDS) * from_bf16(input[block * BLOCK]);
        }
        sum = reduce_lanes<WARP>(sum, Sum());
        if (lane() == 0) shrunk[rank] = sum * __uint_as_float(words[HEADER_WORDS + rank]);
    }
    __syncthreads();

    for (u32 block = warp(); block < out_blocks; block += warps) {
        const u32 first = spans[3 * block], count = spans[3 * block + 1];
        const u32* weights = expand + u64(spans[3 * block + 2]) * BLOCK_WORDS;
        float sum = 0.0f;
        for (u32 rank = 0; rank < count; rank++) {
            sum += own_weight(weights + rank * BLOCK_WORDS) * shrunk[first + rank];
        }
        const u32 column = block * BLOCK + lane();
        if (column < outputs) out[column] = adds ? out[column] + sum : sum;
    }
}

KERNEL(adapt, LoraLaunch) {
    u32 slot = blockIdx.x, row = slot / a.heads, entry = slot % a.heads, input_row = slot;
    const u32* recovery = a.recovery;
    if (a.groups) {
        const Group* group = a.groups + blockIdx.y;
        if (blockIdx.x >= group->slots) return;
        slot += group->first_slot;
        row = a.slots[slot].row;
        entry = group->mlp.expert;
        input_row = a.half == 0 ? row : slot;
        recovery = group->mlp.recovery[a.half];
    }
    const u32* own = a.tables && a.tables[row] ? a.tables[row][entry].halves[a.half] : nullptr;
    const u16* input = a.input + u64(input_row) * a.input_stride;
    float* out = a.out + u64(slot) * a.out_stride;
    if (recovery) apply(recovery, input, out, a.adds);
    // The barrier ends the reads of the recovery's ranks in shared memory.
    if (recovery && own) __syncthreads();
    if (own) apply(own, input, out, a.adds || recovery);
    // A row without LoRA weights gets -0.0, since adding that changes no bit.
    FOR_EACH (column, a.adds || recovery || own ? 0 : a.out_stride) out[column] = -0.0f;
}
