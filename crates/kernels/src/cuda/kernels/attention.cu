// Paged attention with a running softmax, for heads padded to ROW_WIDTH.
//
// The context is cut into spans and blocks, both fixed by absolute position. A span's softmax
// starts afresh, and spans are folded in order. A prompt's tile folds them as it goes; a decoding
// sequence gives each span to its own block of threads, and `merge` folds them in the same way.
// What a query cannot see has a weight of exactly zero, and changes no bit.
//
// With a latent (SIDES is 1), the values are the keys' first columns. They are too many for a
// thread's registers, so each of PIECES blocks of threads works out all the scores, and sums its
// own piece of the values. So it is with a very wide head too.
//
// In sparse attention, each row is a segment of its own. Its "positions" are the numbers of the
// rows that it attends to: first those of its picked groups, and then its recent ones.

#include "cached_rows.cuh"

constexpr int WARP_QUERIES = 16;
constexpr int BLOCK_PAGES = BLOCK_TOKENS / PAGE_TOKENS;
constexpr int ROW_CHUNKS = ROW_WIDTH * sizeof(u16) / sizeof(Chunk);
constexpr int KEY_SLICES = ROW_WIDTH / 16;
constexpr int SLICES = PIECE_WIDTH / 16;
// This is finite, so that the difference of two of them is a number.
constexpr float NO_SCORE = -1e30f;
static_assert(SPAN_TOKENS % BLOCK_TOKENS == 0, "a span is whole blocks");

// A segment's queries for one KV head are numbered row x group + head within the group.
struct Task {
    // The first row, position and page are those of the task's segment.
    u32 first_row;
    u32 first_position;
    u32 first_page;
    u32 first_query;
    u32 queries;
    // The task reads the positions from `start` up to `end`.
    u32 start;
    u32 end;
    // Row r of the segment writes the partials at `first_part + r * parts_per_row`.
    u32 first_part;
    u32 parts_per_row;
    // Unless this is zero, every query sees this many positions, instead of those up to its own.
    u32 attended_length;
};

// The softmax of some positions, before the division. Scores are in powers of two.
struct Softmax {
    float largest;
    float total;
};

struct Partial {
    float values[PIECE_WIDTH];
    Softmax softmax;
};

struct Parts {
    u32 first;
    u32 count;
};

// This mirrors `Sparse` of `src/sparse.rs`, which explains it. Zeros stand for what it lacks.
struct Sparse {
    RowsCache own, summaries;
    const float* picks;
    u64 pick_count;
    u32 window, ratio;

    // Returns the row with this number among those that the task's query attends to.
    INLINE const u16* row(const Task& task, u32 number) const {
        const u32 end = task.first_position + 1, from_end = task.attended_length - number;
        if (from_end <= (window ? min(end, window) : end % ratio)) {
            return own.part(task.first_page, end - from_end, 0);
        }
        u32 group = window ? number : number / ratio;
        if (picks) {
            group = __float2int_rn(picks[task.first_row * pick_count + group]);
            group = min(group, end / ratio - 1);
        }
        return window ? summaries.part(task.first_page, group, 0)
                      : own.part(task.first_page, group * ratio + number % ratio, 0);
    }
};

struct Attention {
    const Task* tasks;
    // The partial results that each row has.
    const Parts* parts;
    const u32* pages;
    // The KV cache, as f16 in the order [page][KV head][side][position][ROW_WIDTH].
    const Chunk* cache;
    const float* qkv;
    // The partial results, in the order [part][head][piece].
    Partial* partials;
    float* out;
    // Each head's sink, or null.
    const float* sinks;
    u64 value_width;
    u32 heads;
    u32 kv_heads;
    u32 head_width;
    u32 window;
    float scale;
    u32 qkv_width;
    Sparse sparse;
};

// A block's keys, then its values. One chunk of padding puts eight rows in different banks.
using Stage = Chunk[SIDES][BLOCK_TOKENS][ROW_CHUNKS + 1];

INLINE u32 kv_head() { return blockIdx.y / PIECES; }
INLINE u32 piece() { return blockIdx.y % PIECES; }

// Takes the next span into a softmax, and then into each of its values.
struct Fold {
    float old_factor, new_factor;

    INLINE Fold(Softmax& so_far, Softmax next) {
        const float largest = fmaxf(so_far.largest, next.largest);
        old_factor = power_of_two(so_far.largest - largest);
        new_factor = power_of_two(next.largest - largest);
        so_far = {largest, (*this)(so_far.total, next.total)};
    }

    INLINE float operator()(float so_far, float next) const {
        return fmaf(next, new_factor, so_far * old_factor);
    }
};

INLINE void fetch_rows(const Attention& a, const Task& task, u32 block, Stage& stage) {
    const u32 stride = a.sparse.own.part_stride, chunks = stride * sizeof(u16) / sizeof(Chunk);
    for (u32 slot = warp(); slot < BLOCK_TOKENS; slot += THREADS / WARP) {
        const u32 number = block * BLOCK_TOKENS + slot;
        const u16* row = a.sparse.row(task, min(number, task.end - 1));
        for (u32 index = lane(); index < SIDES * ROW_CHUNKS; index += WARP) {
            const u32 side = index / ROW_CHUNKS, chunk = index % ROW_CHUNKS;
            const u16* part = row + (side * a.kv_heads + kv_head()) * stride;
            const Chunk* from = reinterpret_cast<const Chunk*>(part) + min(chunk, chunks - 1);
            copy_async(&stage[side][slot][chunk], from, number < task.end && chunk < chunks);
        }
    }
}

INLINE void fetch_pages(const Attention& a, const Task& task, u32 block, Stage& stage) {
    for (u32 part = warp(); part < SIDES * BLOCK_PAGES; part += THREADS / WARP) {
        const u32 side = part / BLOCK_PAGES, offset = part % BLOCK_PAGES * PAGE_TOKENS;
        const u32 first = block * BLOCK_TOKENS + offset;
        const u32 nearest = min(max(first, task.start), task.end - 1);
        const u64 head =
            u64(a.pages[task.first_page + nearest / PAGE_TOKENS]) * a.kv_heads + kv_head();
        const Chunk* from = a.cache + (SIDES * head + side) * PAGE_TOKENS * ROW_CHUNKS;
#pragma unroll
        for (int start = 0; start < PAGE_TOKENS * ROW_CHUNKS; start += WARP) {
            const u32 chunk = start + lane(), slot = chunk / ROW_CHUNKS;
            const bool present = first + slot >= task.start && first + slot < task.end;
            copy_async(&stage[side][offset + slot][chunk % ROW_CHUNKS], from + chunk, present);
        }
    }
}

// Copies a block to shared memory. Positions outside the task become zeros, since they may hold
// another sequence's NaN.
INLINE void fetch(const Attention& a, const Task& task, u32 block, Stage& stage) {
    IS_SPARSE ? fetch_rows(a, task, block, stage) : fetch_pages(a, task, block, stage);
    commit_copies();
}

// A lane's part of its warp's queries: two of them, shared with three other lanes.
struct Queries {
    u32 fragments[KEY_SLICES][4];
    u32 positions[2];
    // Where each query's result goes, or null for a query that only pads the tile.
    Partial* partials[2];
    // `values` and `span` cover the current span, where a total counts this lane's positions only.
    // `earlier` covers the spans before it.
    float values[2 * SLICES][4];
    Softmax span[2], earlier[2];

    INLINE Queries(const Attention& a, const Task& task) {
        const u32 group = a.heads / a.kv_heads;
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const u32 index = warp() * WARP_QUERIES + 8 * q + lane() / 4;
            const u32 number = task.first_query + min(index, task.queries - 1);
            const u32 row = number / group, head = kv_head() * group + number % group;
            const u64 part = task.first_part + row * task.parts_per_row;
            positions[q] =
                task.attended_length ? task.attended_length - 1 : task.first_position + row;
            partials[q] = index < task.queries
                              ? a.partials + (part * a.heads + head) * PIECES + piece()
                              : nullptr;
            earlier[q] = {NO_SCORE, 0.0f};
            const float* query =
                a.qkv + u64(task.first_row + row) * a.qkv_width + head * a.head_width;
#pragma unroll
            for (int eighth = 0; eighth < 2 * KEY_SLICES; eighth++) {
                const u32 column = 8 * eighth + lane() % 4 * 2;
                fragments[eighth / 2][eighth % 2 * 2 + q] =
                    column < a.head_width ? to_f16_pair(query[column], query[column + 1]) : 0;
            }
        }
        start_span();
    }

    INLINE void start_span() {
        span[0] = span[1] = {NO_SCORE, 0.0f};
#pragma unroll
        for (int i = 0; i < 8 * SLICES; i++) values[i / 4][i % 4] = 0.0f;
    }

    // Converts query q's scores into weights.
    INLINE void weigh(const Attention& a, u32 block, int q, float (&scores)[2 * BLOCK_PAGES][4]) {
        float largest = span[q].largest;
#pragma unroll
        for (int i = 0; i < 4 * BLOCK_PAGES; i++) {
            const u32 position = block * BLOCK_TOKENS + i / 2 * 8 + lane() % 4 * 2 + i % 2;
            float& score = scores[i / 2][2 * q + i % 2];
            // A later position wraps around to a distance beyond any window.
            const bool visible = positions[q] - position < a.window;
            score = visible ? score * (a.scale * LOG2_E) : __uint_as_float(0xff800000);
            largest = fmaxf(largest, score);
        }
        largest = reduce_lanes<4>(largest, Largest());
        const float correction = power_of_two(span[q].largest - largest);
        span[q] = {largest, span[q].total * correction};
#pragma unroll
        for (int i = 0; i < 4 * BLOCK_PAGES; i++) {
            float& score = scores[i / 2][2 * q + i % 2];
            score = power_of_two(score - largest);
            span[q].total += score;
        }
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) values[i / 2][2 * q + i % 2] *= correction;
    }

    INLINE void take_block(const Attention& a, u32 block, const Stage& stage) {
        float scores[2 * BLOCK_PAGES][4] = {};
        u32 loaded[4];
#pragma unroll
        for (int slice = 0; slice < KEY_SLICES; slice++) {
#pragma unroll
            for (int page = 0; page < BLOCK_PAGES; page++) {
                const Chunk* key = stage[0][page * PAGE_TOKENS + lane() / 16 * 8 + lane() % 8];
                load_matrices(loaded, key + 2 * slice + lane() / 8 % 2);
                mma_f16(scores[2 * page], fragments[slice], loaded);
                mma_f16(scores[2 * page + 1], fragments[slice], loaded + 2);
            }
        }
        weigh(a, block, 0, scores);
        weigh(a, block, 1, scores);
#pragma unroll
        for (int page = 0; page < BLOCK_PAGES; page++) {
            u32 weights[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float* pair = scores[2 * page + i / 2] + i % 2 * 2;
                weights[i] = to_f16_pair(pair[0], pair[1]);
            }
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                const Chunk* value = stage[SIDES - 1][page * PAGE_TOKENS + lane() % 16];
                load_matrices_transposed(loaded,
                                         value + 2 * (piece() * SLICES + slice) + lane() / 16);
                mma_f16(values[2 * slice], weights, loaded);
                mma_f16(values[2 * slice + 1], weights, loaded + 2);
            }
        }
    }

    // Folds the span into the earlier ones. Their values wait in memory, since registers cannot
    // hold both.
    INLINE void end_span(bool is_first) {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const Fold fold(earlier[q], {span[q].largest, reduce_lanes<4>(span[q].total, Sum())});
            if (!partials[q]) continue;
            if (lane() % 4 == 0) partials[q]->softmax = earlier[q];
            float* out = partials[q]->values + lane() % 4 * 2;
            // All reads come first, so that they are in flight together.
            float before[4 * SLICES] = {};
            if (!is_first) {
#pragma unroll
                for (int i = 0; i < 4 * SLICES; i++) before[i] = out[i / 2 * 8 + i % 2];
            }
#pragma unroll
            for (int i = 0; i < 4 * SLICES; i++) {
                out[i / 2 * 8 + i % 2] = fold(before[i], values[i / 2][2 * q + i % 2]);
            }
        }
        start_span();
    }
};

// Computes partial results, with a block of threads for each task, KV head and piece.
KERNEL(attend, Attention) {
    const Task task = a.tasks[blockIdx.x];
    if (task.queries == 0) return;
    auto& stages = shared_memory<Stage[2]>();
    const u32 first = task.start / BLOCK_TOKENS, last = (task.end - 1) / BLOCK_TOKENS;
    constexpr u32 SPAN_BLOCKS = SPAN_TOKENS / BLOCK_TOKENS;
    fetch(a, task, first, stages[first % 2]);
    Queries queries(a, task);
    for (u32 block = first; block <= last; block++) {
        wait_for_copies<0>();
        __syncthreads();
        if (block < last) fetch(a, task, block + 1, stages[(block + 1) % 2]);
        if (warp() * WARP_QUERIES >= task.queries) continue;
        queries.take_block(a, block, stages[block % 2]);
        if (block == last || (block + 1) % SPAN_BLOCKS == 0) {
            queries.end_span(block / SPAN_BLOCKS == first / SPAN_BLOCKS);
        }
    }
}

// Merges the partial results, with a block of threads for each row and run of its columns.
KERNEL(merge, Attention) {
    const u32 row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    const u32 width = a.heads * a.value_width;
    if (column >= width) return;
    const Parts parts = a.parts[row];
    const u32 head = column / u32(a.value_width), within = column % u32(a.value_width);
    Softmax softmax = {NO_SCORE, 0.0f};
    float value = 0.0f;
#pragma unroll 4
    for (u64 part = parts.first; part < parts.first + parts.count; part++) {
        const Partial& partial =
            a.partials[(part * a.heads + head) * PIECES + within / PIECE_WIDTH];
        value = Fold(softmax, partial.softmax)(value, partial.values[within % PIECE_WIDTH]);
    }
    // The sink comes last, since a prompt's spans have been folded already.
    if (a.sinks) value = Fold(softmax, {a.sinks[head] * LOG2_E, 1.0f})(value, 0.0f);
    a.out[u64(row) * width + column] = value / softmax.total;
}
