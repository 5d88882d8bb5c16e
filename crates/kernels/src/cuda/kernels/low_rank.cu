// Applies LoRA weights, with a block of threads for each row. `LowRank` in `src/low_rank.rs`
// describes their words. Every sum is in the order of `src/cpu/low_rank.rs`.

#include "experts.cuh"
#include "operand.cuh"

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
    Operand input;
    float* out;
    // The LoRA weights that every row gets first, or null. Groups have their own instead.
    const u32* recovery;
    u32 out_stride;
    u32 heads;
    u32 half;
    // Whether `out` holds the product to add to. Otherwise it gets the deltas alone.
    u32 adds;
};

// Returns this lane's weight in a block.
INLINE float own_weight(const u32* block) {
    return from_bf16(block[lane() % BLOCK_WORDS] >> lane() / BLOCK_WORDS * 16);
}

// The sections of one matrix's LoRA weights.
struct LowRank {
    const u32* words;

    INLINE u32 in_blocks() const { return (words[0] + BLOCK - 1) / BLOCK; }
    INLINE u32 outputs() const { return words[1]; }
    INLINE u32 ranks() const { return words[2]; }

    // Returns the weights from their block number `block` on. Those that shrink come first.
    INLINE const u32* weights(u64 block) const {
        const u32 table_words = HEADER_WORDS + ranks() + 3 * ((outputs() + BLOCK - 1) / BLOCK);
        return words + ((table_words + BLOCK_WORDS - 1) / BLOCK_WORDS + block) * BLOCK_WORDS;
    }

    INLINE void shrink(Operand input, u64 row, float* shrunk) const {
        const u32 blocks = in_blocks();
        for (u32 rank = warp(); rank < ranks(); rank += blockDim.x / WARP) {
            const u32* own = weights(u64(rank) * blocks);
            float sum = 0.0f;
            for (u32 block = 0; block < blocks; block++) {
                const float value = input.value(row, block * BLOCK + lane());
                sum = fmaf(own_weight(own + block * BLOCK_WORDS), value, sum);
            }
            sum = reduce_lanes<WARP>(sum, Sum());
            if (lane() == 0) shrunk[rank] = sum * __uint_as_float(words[HEADER_WORDS + rank]);
        }
    }

    // Returns this lane's output in a block.
    INLINE float expand(u32 block, const float* shrunk) const {
        const u32* span = words + HEADER_WORDS + ranks() + 3 * block;
        const u32 first = span[0], count = span[1];
        const u32* own = weights(u64(ranks()) * in_blocks() + span[2]);
        float sum = 0.0f;
        for (u32 rank = 0; rank < count; rank++) {
            sum = fmaf(own_weight(own + rank * BLOCK_WORDS), shrunk[first + rank], sum);
        }
        return sum;
    }
};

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
    float* out = a.out + u64(slot) * a.out_stride;
    if (!recovery && !own) {
        // A row without LoRA weights gets -0.0, since adding that changes no bit.
        FOR_EACH (column, a.adds ? 0 : a.out_stride) out[column] = -0.0f;
        return;
    }
    auto& shrunk = shared_memory<float[2][MAX_RANKS]>();
    if (recovery) LowRank{recovery}.shrink(a.input, input_row, shrunk[0]);
    if (own) LowRank{own}.shrink(a.input, input_row, shrunk[1]);
    __syncthreads();
    FOR_EACH (column, LowRank{recovery ? recovery : own}.outputs()) {
        float delta = 0.0f;
        if (recovery) delta += LowRank{recovery}.expand(column / BLOCK, shrunk[0]);
        if (own) delta += LowRank{own}.expand(column / BLOCK, shrunk[1]);
        out[column] = a.adds ? out[column] + delta : delta;
    }
}
