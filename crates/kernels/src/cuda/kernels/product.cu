// Matrix products, dense or grouped by expert, for one weight format and one tile.
//
// Weights are the 16 rows of the instruction and tokens its 8 columns. Whatever the tile, an output
// is one accumulator that takes its columns 16 at a time, in order. So a token has the same bits
// in a padded octet of its own as in the largest batch.

#include "experts.cuh"
#include "readers.cuh"

using Weights = Reader<BITS>::Block;
using Readers = Reader<BITS>[WARP_PANELS];

constexpr int WARPS = THREADS / WARP;
constexpr int WARPS_DOWN = PANELS / WARP_PANELS;
constexpr int WARP_OCTETS = WARP_TOKENS / 8;
constexpr int STAGE_CHUNKS = STAGE_BLOCKS * sizeof(Weights) / sizeof(Chunk);
constexpr int INPUT_CHUNKS = BLOCK * sizeof(u16) / sizeof(Chunk);
constexpr int ROW_CHUNKS = STAGE_BLOCKS * INPUT_CHUNKS;
static_assert(WARPS == WARPS_DOWN * TOKENS / WARP_TOKENS, "warps must cover the tile");
static_assert(PANELS % WARPS == 0 && TOKENS * ROW_CHUNKS % THREADS == 0, "and share its copies");
static_assert(STAGE_BLOCKS * sizeof(Weights) % sizeof(Chunk) == 0, "which are of whole chunks");

struct Stage {
    Weights weights[PANELS][STAGE_BLOCKS];
    // One chunk of padding puts eight rows in different banks.
    Chunk inputs[TOKENS][ROW_CHUNKS + 1];
};

struct Product {
    // The product takes either a matrix and `rows` rows, or groups and their slots.
    Matrix matrix;
    const Group* groups;
    const Slot* slots;
    // Rows of bf16, padded with zeros to whole blocks.
    const u16* input;
    void* out;
    u8* faulty;
    // What LoRA weights add to each slot's outputs, or null.
    const float* deltas;
    u32 rows;
    u32 input_stride;
    u32 out_stride;
    // A row of a dense product is this many rows in memory, each with its own panels.
    u32 heads;
    Swiglu swiglu;
    u32 delta_stride;
};

using Sums = float[WARP_PANELS][WARP_OCTETS][4];

INLINE int whole_chunks(int blocks) { return (blocks * int(sizeof(Weights)) + 15) / 16; }

INLINE const Chunk* panel_start(Matrix matrix, u64 panel) {
    const u32 chunks = Reader<BITS>::HEADER_BYTES / sizeof(Chunk) + whole_chunks(matrix.blocks);
    return static_cast<const Chunk*>(matrix.weights) + panel * chunks;
}

// One thread's share of the copies into shared memory.
struct TileLoader {
    static constexpr int OWN_PANELS = PANELS / WARPS;
    static constexpr int OWN_ROWS = TOKENS * ROW_CHUNKS / THREADS;
    const Chunk* panels[OWN_PANELS];
    const Chunk* rows[OWN_ROWS];
    // The number of real tokens. What stands in for the tile's others is multiplied but never
    // stored.
    u32 tokens;
    int blocks_left;

    static INLINE u32 token(int own) { return (own * THREADS + threadIdx.x) / ROW_CHUNKS; }
    static INLINE int row_chunk() { return threadIdx.x % ROW_CHUNKS; }

    // Stages are fetched in order, so that every address is a pointer plus a constant.
    INLINE void fetch_next(Stage& stage) {
#pragma unroll
        for (int own = 0; own < OWN_PANELS; own++) {
            Chunk* to = reinterpret_cast<Chunk*>(stage.weights[own * WARPS + warp()]) + lane();
            const int chunks = whole_chunks(min(blocks_left, STAGE_BLOCKS)) - lane();
#pragma unroll
            for (int start = 0; start < STAGE_CHUNKS; start += WARP) {
                if (start < chunks) copy_async(to + start, panels[own] + start);
            }
            panels[own] += STAGE_CHUNKS;
        }
#pragma unroll
        for (int own = 0; own < OWN_ROWS; own++) {
            if (token(own) < tokens && row_chunk() < blocks_left * INPUT_CHUNKS) {
                copy_async(&stage.inputs[token(own)][row_chunk()], rows[own]);
            }
            rows[own] += ROW_CHUNKS;
        }
        blocks_left -= STAGE_BLOCKS;
        commit_copies();
    }
};

INLINE u32 warp_panel() { return warp() % WARPS_DOWN * WARP_PANELS; }
INLINE u32 warp_token() { return warp() / WARPS_DOWN * WARP_TOKENS; }

INLINE void accumulate(const Stage& stage, int block, Readers& readers, Sums& sums) {
    u32 weights[WARP_PANELS][LANE_PAIRS], inputs[WARP_OCTETS][4];
#pragma unroll
    for (int panel = 0; panel < WARP_PANELS; panel++) {
        readers[panel].next(stage.weights[warp_panel() + panel][block], weights[panel]);
    }
#pragma unroll
    for (int octet = 0; octet < WARP_OCTETS; octet++) {
        const Chunk* row = stage.inputs[warp_token() + 8 * octet + lane() % 8];
        load_matrices(inputs[octet], row + block * INPUT_CHUNKS + lane() / 8);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int octet = 0; octet < WARP_OCTETS; octet++) {
#pragma unroll
            for (int panel = 0; panel < WARP_PANELS; panel++) {
                mma_bf16(sums[panel][octet], weights[panel] + 4 * half, inputs[octet] + 2 * half);
            }
        }
    }
}

INLINE void start_from_bias(Matrix matrix, u32 first_panel, Sums& sums) {
    const void* end = panel_start(matrix, matrix.panels);
#pragma unroll
    for (int index = 0; index < WARP_PANELS; index++) {
        const u32 panel = min(first_panel + index, matrix.panels - 1);
        const float* bias = static_cast<const float*>(end) + panel * PANEL_ROWS + lane() / 4;
#pragma unroll
        for (int i = 0; i < 4 * WARP_OCTETS; i++) sums[index][i / 4][i % 4] = bias[i % 4 / 2 * 8];
    }
}

// `input_row(token)` is where a token's input is. `writer(token)(panel, upper, lower)` takes its
// outputs for rows g and g + 8 of a panel, where g is `lane() / 4`.
template <class InputRow, class Writer>
INLINE void multiply(const Product& a, Matrix matrix, u32 tokens, InputRow input_row,
                     Writer writer) {
    const u32 first_panel = blockIdx.x * PANELS;
    if (matrix.bits != BITS || first_panel >= matrix.panels) return;
    TileLoader loader;
    loader.tokens = tokens;
    loader.blocks_left = matrix.blocks;
#pragma unroll
    for (int own = 0; own < TileLoader::OWN_PANELS; own++) {
        const u64 panel = min(first_panel + own * WARPS + warp(), matrix.panels - 1);
        loader.panels[own] =
            panel_start(matrix, panel) + Reader<BITS>::HEADER_BYTES / sizeof(Chunk) + lane();
    }
#pragma unroll
    for (int own = 0; own < TileLoader::OWN_ROWS; own++) {
        const u64 row = input_row(min(TileLoader::token(own), tokens - 1));
        const u16* input = a.input + row * a.input_stride;
        loader.rows[own] = reinterpret_cast<const Chunk*>(input) + TileLoader::row_chunk();
    }

    auto& stages = shared_memory<Stage[STAGES]>();
    const bool has_tokens = warp_token() < tokens;
    Readers readers;
#pragma unroll
    for (int own = 0; own < WARP_PANELS; own++) {
        const u32 panel = min(first_panel + warp_panel() + own, matrix.panels - 1);
        readers[own].start(reinterpret_cast<const Header*>(panel_start(matrix, panel)));
    }
    Sums sums = {};
    if (matrix.has_bias) start_from_bias(matrix, first_panel + warp_panel(), sums);
    for (int step = 0; step < STAGES - 1; step++) loader.fetch_next(stages[step]);
    for (int left = matrix.blocks, now = 0, spent = STAGES - 1; left > 0; left -= STAGE_BLOCKS) {
        wait_for_copies<STAGES - 2>();
        // The barrier also ends all reads of the spent stage.
        __syncthreads();
        // The tensor cores get work before the copies are issued.
        if (has_tokens) accumulate(stages[now], 0, readers, sums);
        loader.fetch_next(stages[spent]);
        if (has_tokens && left >= STAGE_BLOCKS) {
#pragma unroll
            for (int block = 1; block < STAGE_BLOCKS; block++)
                accumulate(stages[now], block, readers, sums);
        } else if (has_tokens && STAGE_BLOCKS > 2) {
#pragma unroll 1
            for (int block = 1; block < left; block++)
                accumulate(stages[now], block, readers, sums);
        }
        spent = now;
        now = now == STAGES - 1 ? 0 : now + 1;
    }

#pragma unroll
    for (int own = 0; own < 2 * WARP_OCTETS; own++) {
        const u32 token = warp_token() + own / 2 * 8 + lane() % 4 * 2 + own % 2;
        if (token >= tokens) continue;
        const auto write = writer(token);
#pragma unroll
        for (int index = 0; index < WARP_PANELS; index++) {
            const u32 panel = first_panel + warp_panel() + index;
            const float* outputs = sums[index][own / 2] + own % 2;
            if (panel < matrix.panels) write(panel, outputs[0], outputs[2]);
        }
    }
}

// A dense product's rows are cut into groups as they come.
INLINE Group own_group(const Product& a) {
    if (a.groups) return a.groups[blockIdx.y];
    const u32 first = blockIdx.y * TOKENS;
    return {{a.matrix, a.matrix, a.swiglu}, first, min(a.rows - first, u32(TOKENS))};
}

// Writes rows of floats.
KERNEL(product, Product) {
    const u32 first = blockIdx.y / a.heads * TOKENS, head = blockIdx.y % a.heads;
    // Each head starts at an even panel.
    Matrix matrix = a.matrix;
    matrix.weights = panel_start(matrix, u64(head) * (matrix.panels + matrix.panels % 2));
    const auto input_row = [&](u32 token) { return (first + token) * a.heads + head; };
    multiply(a, matrix, min(a.rows - first, u32(TOKENS)), input_row, [&](u32 token) {
        float* out = static_cast<float*>(a.out) + u64(input_row(token)) * a.out_stride;
        return [&, out](u32 panel, float upper, float lower) {
            const u32 column = panel * PANEL_ROWS + lane() / 4;
            if (column < a.out_stride) out[column] = upper;
            if (column + 8 < a.out_stride) out[column + 8] = lower;
        };
    });
}

// Writes the input of the down projection.
KERNEL(activate, Product) {
    const Group group = own_group(a);
    const auto input_row = [&](u32 token) {
        return a.slots ? a.slots[group.first_slot + token].row : group.first_slot + token;
    };
    multiply(a, group.mlp.gate_up, group.slots, input_row, [&](u32 token) {
        u16* out = static_cast<u16*>(a.out) + u64(group.first_slot + token) * a.out_stride;
        const u64 first_delta = u64(group.first_slot + token) * a.delta_stride + lane() / 4;
        return [&, out, first_delta](u32 panel, float gate, float up) {
            if (a.deltas) {
                gate += a.deltas[first_delta + panel * 8];
                up += a.deltas[first_delta + (group.mlp.gate_up.panels + panel) * 8];
            }
            out[panel * 8 + lane() / 4] = to_bf16(group.mlp.swiglu(gate, up));
        };
    });
}

// Rounds the down projection to whole steps, and adds them to their row's sums.
KERNEL(contribute, Product) {
    const Group group = a.groups[blockIdx.y];
    const auto input_row = [&](u32 token) { return group.first_slot + token; };
    multiply(a, group.mlp.down, group.slots, input_row, [&](u32 token) {
        const Slot slot = a.slots[group.first_slot + token];
        u64* sums = static_cast<u64*>(a.out) + u64(slot.row) * a.out_stride;
        const u64 first_delta = u64(group.first_slot + token) * a.delta_stride;
        return [&, slot, sums, first_delta](u32 panel, float upper, float lower) {
            const u32 column = panel * PANEL_ROWS + lane() / 4;
            if (a.deltas && column < a.out_stride) upper += a.deltas[first_delta + column];
            if (a.deltas && column + 8 < a.out_stride) lower += a.deltas[first_delta + column + 8];
            const float steps[2] = {upper * slot.factor, lower * slot.factor};
            // The sums of a faulty row are never read, so they may take anything.
            if (column < a.out_stride) atomicAdd(sums + column, u64(__float2ll_rn(steps[0])));
            if (column + 8 < a.out_stride)
                atomicAdd(sums + column + 8, u64(__float2ll_rn(steps[1])));
            const u32 largest = max(magnitude_bits(steps[0]), magnitude_bits(steps[1]));
            if (largest >= __float_as_uint(float(MAX_STEPS))) a.faulty[slot.row] = 1;
        };
    });
}
