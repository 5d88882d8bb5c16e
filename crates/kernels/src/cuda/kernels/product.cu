// Matrix products, dense or grouped by expert, for one weight format and one tile.
//
// Weights are the 16 rows of the instruction and tokens its 8 columns. Whatever the tile, an output
// is one accumulator that takes its blocks in order. So a token has the same bits in a padded octet
// of its own as in the largest batch. With quantized weights, a span's product is an exact integer
// and is scaled as the CPU scales it, so the bits are also the CPU's.

#include "experts.cuh"
#include "operand.cuh"
#include "readers.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int WARPS_DOWN = PANELS / WARP_PANELS;
constexpr int WARP_OCTETS = WARP_TOKENS / 8;
// Small tiles need the work of several blocks in flight. Large ones have no registers for that.
constexpr int UNROLLED_BLOCKS = WARP_PANELS * WARP_OCTETS == 1 ? 4 : IS_FLOAT ? 2 : 1;

INLINE constexpr int weight_chunks(int blocks) {
    return (blocks / SUPER_BLOCKS * SUPER_BYTES + 15) / 16;
}

INLINE constexpr int input_chunks(int blocks) {
    const int quads = (blocks + QUAD_BLOCKS - 1) / QUAD_BLOCKS;
    return (IS_FLOAT ? blocks * BLOCK * int(sizeof(u16)) : quads * int(sizeof(Quad))) / 16;
}

constexpr int STAGE_CHUNKS = weight_chunks(STAGE_BLOCKS), ROW_CHUNKS = input_chunks(STAGE_BLOCKS);
static_assert(WARPS == WARPS_DOWN * TOKENS / WARP_TOKENS, "warps must cover the tile");
static_assert(PANELS % WARPS == 0, "and share its copies");
static_assert(STAGE_BLOCKS * SUPER_BYTES == STAGE_CHUNKS * 16 * SUPER_BLOCKS, "of whole chunks");

struct Stage {
    Chunk weights[PANELS][STAGE_CHUNKS];
    // An odd number of chunks puts eight rows in different banks.
    Chunk inputs[TOKENS][ROW_CHUNKS | 1];
};

struct Product {
    // The product takes either these matrices and `rows` rows, or groups and their slots.
    Matrix matrices[3];
    const Group* groups;
    const Slot* slots;
    const u32* grid;
    Operand input;
    // Rows of floats, or the sums of the groups' down projections.
    void* out;
    u8* faulty;
    // What LoRA weights add to each slot's outputs before they are summed, or null.
    const float* deltas;
    u32 rows;
    u32 out_stride;
    // A row of a dense product is this many rows in memory, each with its own panels.
    u32 heads;
    // Whether the product is with the first two matrices, side by side, instead of with the last.
    u32 is_gate_up;
};

using Sums = float[WARP_PANELS][WARP_OCTETS][4];

// One thread's share of the copies into shared memory.
struct TileLoader {
    static constexpr int OWN_PANELS = PANELS / WARPS;
    static constexpr int OWN_INPUTS = (TOKENS * ROW_CHUNKS + THREADS - 1) / THREADS;
    const Chunk* panels[OWN_PANELS];
    const Chunk* input;
    // Where each of the thread's chunks of the first stage is in the input.
    u32 input_places[OWN_INPUTS];
    // The number of real tokens. What stands in for the tile's others is multiplied but never
    // stored.
    u32 tokens;
    int blocks_left;

    static INLINE u32 token(int own) { return (own * THREADS + threadIdx.x) / ROW_CHUNKS; }
    static INLINE int row_chunk(int own) { return (own * THREADS + threadIdx.x) % ROW_CHUNKS; }

    // Stages are fetched in order, so that every address is a pointer plus a constant.
    INLINE void fetch_next(Stage& stage) {
        const int blocks = max(min(blocks_left, STAGE_BLOCKS), 0);
#pragma unroll
        for (int own = 0; own < OWN_PANELS; own++) {
            Chunk* to = stage.weights[own * WARPS + warp()] + lane();
            const int chunks = weight_chunks(blocks) - lane();
#pragma unroll
            for (int start = 0; start < STAGE_CHUNKS; start += WARP) {
                if (start < chunks) copy_async(to + start, panels[own] + start);
            }
            panels[own] += STAGE_CHUNKS;
        }
#pragma unroll
        for (int own = 0; own < OWN_INPUTS; own++) {
            if (token(own) < tokens && row_chunk(own) < input_chunks(blocks)) {
                copy_async(&stage.inputs[token(own)][row_chunk(own)], input + input_places[own]);
            }
        }
        input += ROW_CHUNKS;
        blocks_left -= STAGE_BLOCKS;
        commit_copies();
    }
};

INLINE u32 warp_panel() { return warp() % WARPS_DOWN * WARP_PANELS; }
INLINE u32 warp_token() { return warp() / WARPS_DOWN * WARP_TOKENS; }

INLINE void add_floats(const Stage& stage, int block, Sums& sums) {
    u32 weights[WARP_PANELS][8], inputs[WARP_OCTETS][4];
#pragma unroll
    for (int i = 0; i < 8 * WARP_PANELS; i++) {
        const u32 pair = i % 8 / 2 * 4 + lane() % 4;
        weights[i / 8][i % 8] =
            float_pair(stage.weights[warp_panel() + i / 8], block, pair, Reader::row(i % 2));
    }
#pragma unroll
    for (int octet = 0; octet < WARP_OCTETS; octet++) {
        const Chunk* row = stage.inputs[warp_token() + 8 * octet + lane() % 8];
        load_matrices(inputs[octet], row + input_chunks(block) + lane() / 8);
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

// Returns the exact products of one span, for two sides by two tokens.
INLINE void dot_span(const Side (&sides)[2], const u32 (&inputs)[2], int span, float (&dots)[4]) {
    // Integers that start from these bits count in ones as floats too, which spares a conversion.
    constexpr int BIAS = 0x4b400000;
    int sums[4] = {BIAS, BIAS, BIAS, BIAS};
#pragma unroll
    for (int half = span; half < (SPANS == 2 ? span + 1 : 2); half++) {
        mma_int8(sums, sides[0].levels[half], sides[1].levels[half], inputs[half]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) dots[i] = __uint_as_float(sums[i]) - __uint_as_float(BIAS);
}

// `src/cpu/affine/multiply.rs` has the formulas.
INLINE void add_levels(const Stage& stage, int block, Reader (&readers)[WARP_PANELS], Sums& sums) {
    Side weights[WARP_PANELS][2];
#pragma unroll
    for (int panel = 0; panel < WARP_PANELS; panel++) {
        const u8* super_block = super_block_of(stage.weights[warp_panel() + panel], block);
        readers[panel].next(super_block, block % SUPER_BLOCKS, weights[panel]);
    }
#pragma unroll
    for (int octet = 0; octet < WARP_OCTETS; octet++) {
        const auto quad = [&](u32 token) {
            const Chunk* row = stage.inputs[warp_token() + 8 * octet + token];
            return reinterpret_cast<const Quad*>(row) + block / QUAD_BLOCKS;
        };
        const u32* groups =
            reinterpret_cast<const u32*>(quad(lane() / 4)->levels[block % QUAD_BLOCKS]);
        const u32 inputs[2] = {groups[lane() % 4], groups[4 + lane() % 4]};
        const float steps[2] = {quad(lane() % 4 * 2)->scales[block % QUAD_BLOCKS],
                                quad(lane() % 4 * 2 + 1)->scales[block % QUAD_BLOCKS]};
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            float totals[4] = {}, dots[4];
            if (HAS_OFFSETS) {
                Side ones[2];
#pragma unroll
                for (int i = 0; i < 4; i++) ones[i / 2].levels[i % 2] = EACH_BYTE;
                dot_span(ones, inputs, span, totals);
            }
#pragma unroll
            for (int panel = 0; panel < WARP_PANELS; panel++) {
                dot_span(weights[panel], inputs, span, dots);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float scale = weights[panel][i / 2].scales[span], step = steps[i % 2];
                    const float offset = weights[panel][i / 2].offsets[span];
                    float& sum = sums[panel][octet][i];
                    sum = HAS_OFFSETS ? fmaf(fmaf(offset, totals[i], dots[i] * scale), step, sum)
                                      : fmaf(dots[i], scale * step, sum);
                }
            }
        }
    }
}

// What one block of threads multiplies.
struct Task {
    Matrix matrix;
    // Which of the three matrices that is.
    u32 part;
    u32 first_panel, head, first_slot, tokens;

    static INLINE Task own(const Product& a) {
        const u32 part = a.is_gate_up ? blockIdx.x % 2 : 2;
        const u32 first_panel = (blockIdx.x >> a.is_gate_up) * PANELS;
        if (a.groups) {
            const Group& group = a.groups[blockIdx.y];
            return {group.mlp.matrices[part], part, first_panel, 0, group.first_slot, group.slots};
        }
        // A dense product's rows are cut into groups as they come.
        const u32 first = blockIdx.y / a.heads * TOKENS, head = blockIdx.y % a.heads;
        return {a.matrices[part], part, first_panel, head, first, min(a.rows - first, u32(TOKENS))};
    }

    // The tile's panels beyond the matrix repeat its last one, and are never stored.
    INLINE const u8* panel(u32 index) const {
        return matrix.panel(u64(head) * matrix.panels +
                            min(first_panel + index, matrix.panels - 1));
    }
};

INLINE void multiply(const Product& a, const Task& task, Sums& sums) {
    TileLoader loader;
    loader.tokens = task.tokens;
    loader.blocks_left = task.matrix.blocks;
    loader.input = reinterpret_cast<const Chunk*>(a.input.rows);
#pragma unroll
    for (int own = 0; own < TileLoader::OWN_PANELS; own++) {
        const u8* blocks = task.panel(own * WARPS + warp()) + HEADER_BYTES;
        loader.panels[own] = reinterpret_cast<const Chunk*>(blocks) + lane();
    }
#pragma unroll
    for (int own = 0; own < TileLoader::OWN_INPUTS; own++) {
        const u32 slot = task.first_slot + min(TileLoader::token(own), task.tokens - 1);
        const u32 row = a.groups && a.is_gate_up ? a.slots[slot].row : slot * a.heads + task.head;
        loader.input_places[own] = row * (a.input.row_bytes / 16) + TileLoader::row_chunk(own);
    }
    Reader readers[WARP_PANELS];
#pragma unroll
    for (int own = 0; own < WARP_PANELS; own++) {
        readers[own].start(task.panel(warp_panel() + own), task.matrix.blocks, a.grid);
    }

    auto& stages = shared_memory<Stage[STAGES]>();
    for (int step = 0; step < STAGES - 1; step++) loader.fetch_next(stages[step]);
    for (int left = task.matrix.blocks, now = 0, spent = STAGES - 1; left > 0;
         left -= STAGE_BLOCKS) {
        wait_for_copies<STAGES - 2>();
        // The barrier also ends all reads of the spent stage.
        __syncthreads();
        loader.fetch_next(stages[spent]);
        const int blocks = warp_token() < task.tokens ? min(left, STAGE_BLOCKS) : 0;
#pragma unroll UNROLLED_BLOCKS
        for (int block = 0; block < blocks; block++) {
            if constexpr (IS_FLOAT) {
                add_floats(stages[now], block, sums);
            } else {
                add_levels(stages[now], block, readers, sums);
            }
        }
        spent = now;
        now = now == STAGES - 1 ? 0 : now + 1;
    }

#pragma unroll
    for (int own = 0; own < 2 * WARP_PANELS; own++) {
        const u32 panel = min(task.first_panel + warp_panel() + own / 2, task.matrix.panels - 1);
        // The biases of a gate and an up projection alternate too. Adding -0.0 changes no bit.
        const u32 place = (panel << a.is_gate_up) * PANEL_ROWS + Reader::row(own % 2);
        const float bias = task.matrix.biases ? task.matrix.biases[place] : -0.0f;
#pragma unroll
        for (int i = 0; i < 2 * WARP_OCTETS; i++) {
            float& sum = sums[own / 2][i / 2][own % 2 * 2 + i % 2];
            sum = (HEADER_BYTES > 0 ? sum * readers[own / 2].row_scales[own % 2] : sum) + bias;
        }
    }
}

// Rounds one output of an expert to whole steps, and adds them to its row's sum.
INLINE void contribute(const Product& a, u64 slot, Slot own, u32 column, float output) {
    if (a.deltas) output += a.deltas[slot * a.out_stride + column];
    const float steps = output * own.factor;
    // The sums of a faulty row are never read, so they may take anything.
    atomicAdd(static_cast<u64*>(a.out) + u64(own.row) * a.out_stride + column,
              u64(__float2ll_rn(steps)));
    if (magnitude_bits(steps) >= __float_as_uint(float(MAX_STEPS))) a.faulty[own.row] = 1;
}

KERNEL(product, Product) {
    const Task task = Task::own(a);
    // Each format's kernel passes over the matrices of the others.
    if (task.matrix.format != FORMAT || task.first_panel >= task.matrix.panels) return;
    Sums sums = {};
    multiply(a, task, sums);

    const bool is_summed = a.groups && !a.is_gate_up;
    const u32 first_column = task.part == 1 ? task.matrix.panels * PANEL_ROWS : 0;
#pragma unroll
    for (int own = 0; own < 2 * WARP_OCTETS; own++) {
        const u32 token = warp_token() + own / 2 * 8 + lane() % 4 * 2 + own % 2;
        if (token >= task.tokens) continue;
        const u64 slot = task.first_slot + token;
        const Slot target = is_summed ? a.slots[slot] : Slot{};
        float* out = static_cast<float*>(a.out) + (slot * a.heads + task.head) * a.out_stride;
#pragma unroll
        for (int i = 0; i < 2 * WARP_PANELS; i++) {
            const u32 panel = task.first_panel + warp_panel() + i / 2;
            const u32 column = first_column + panel * PANEL_ROWS + Reader::row(i % 2);
            if (panel >= task.matrix.panels || column >= a.out_stride) continue;
            const float output = sums[i / 2][own / 2][i % 2 * 2 + own % 2];
            if (is_summed) {
                contribute(a, slot, target, column, output);
            } else {
                out[column] = output;
            }
        }
    }
}
