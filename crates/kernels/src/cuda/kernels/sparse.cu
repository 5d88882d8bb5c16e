// What comes before sparse attention: filters over cached rows, and an indexer's choice of groups.

#include "cached_rows.cuh"

// This mirrors `Filter` of `src/sparse.rs`, which explains it.
struct Filter {
    RowsCache cache;
    // The weights of a convolution or the biases of a softmax's logits. A mean has neither.
    const float* terms;
    float* out;
    u32 ratio, taps, distance;
    u32 is_softmax;
};

// Filters a row with a block of threads for each run of its columns.
KERNEL(filter, Filter) {
    const u32 width = a.cache.part_width, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= width) return;
    const Place place = a.cache.places[blockIdx.x];
    const bool ends_group = (place.position + 1) % a.ratio == 0;
    const u32 halves = a.taps / a.ratio;
    float sum = 0.0f, total = 0.0f, largest = -1e30f;
    for (u32 tap = 0; ends_group && tap < a.taps; tap++) {
        const u32 back = (a.taps - 1 - tap) * a.distance, half = a.is_softmax ? tap / a.ratio : 0;
        if (back > place.position) continue;
        const u16* row = a.cache.part(place.first_page, place.position - back, half) + column;
        float weight = a.terms && !a.is_softmax ? a.terms[tap * width + column] : 1.0f;
        if (a.is_softmax) {
            const float logit = from_f16(row[halves * a.cache.part_stride]) +
                                a.terms[(tap % a.ratio * halves + half) * width + column];
            const float correction = exponential(fminf(largest - logit, 0.0f));
            largest = fmaxf(largest, logit);
            weight = exponential(logit - largest);
            sum *= correction;
            total *= correction;
        }
        sum = fmaf(weight, from_f16(*row), sum);
        total += weight;
    }
    const bool divides = ends_group && (a.is_softmax || !a.terms);
    a.out[u64(blockIdx.x) * width + column] = divides ? sum / total : sum;
}

// The blocks of a launch take the rows from `first_row` on, and have a row of `scores` each.
struct Index {
    RowsCache keys;
    const float* queries;
    // The weight of each head, or null where all are one.
    const float* weights;
    float* scores;
    float* picks;
    u32 first_row, heads, most_groups, count;

    INLINE u64 row() const { return first_row + blockIdx.x; }
    INLINE u32 groups() const { return (keys.places[row()].position + 1) / keys.ratio; }
    INLINE float* own_scores() const { return scores + u64(blockIdx.x) * most_groups; }
};

constexpr int TILE_HEADS = 16, TILE_GROUPS = 8;

// Scores a span of groups for one row. A warp multiplies a tile of heads with a tile of groups.
KERNEL(score, Index) {
    const u32 first = blockIdx.y * SPAN_GROUPS, end = min(first + SPAN_GROUPS, a.groups());
    if (first >= end) return;
    // The queries are pairs of f16, and zeros where they are padded.
    auto& queries = shared_memory<u32[MAX_QUERY_WIDTH / 2]>();
    const u32 width = a.keys.part_width, pairs = a.keys.part_stride / 2;
    FOR_EACH (index, (a.heads + TILE_HEADS - 1) / TILE_HEADS * TILE_HEADS * pairs) {
        const u32 head = index / pairs, column = index % pairs * 2;
        const float* query = a.queries + (a.row() * a.heads + head) * width + column;
        const bool has_first = head < a.heads && column < width;
        queries[index] = to_f16_pair(has_first ? query[0] : 0.0f,
                                     has_first && column + 1 < width ? query[1] : 0.0f);
    }
    __syncthreads();

    const u32 first_page = a.keys.places[a.row()].first_page, quad = lane() / 4, part = lane() % 4;
    for (u32 tile = first + warp() * TILE_GROUPS; tile < end;
         tile += THREADS / WARP * TILE_GROUPS) {
        const u16* stored = a.keys.part(first_page, min(tile + quad, end - 1), 0);
        const u32* key = reinterpret_cast<const u32*>(stored) + part;
        float totals[2] = {};
        for (u32 head = quad; head - quad < a.heads; head += TILE_HEADS) {
            const u32 *upper = queries + head * pairs + part, *lower = upper + 8 * pairs;
            float scores[4] = {};
            for (u32 at = 0; at < pairs; at += 8) {
                const u32 own[4] = {upper[at], lower[at], upper[at + 4], lower[at + 4]};
                const u32 keys[2] = {key[at], key[at + 4]};
                mma_f16(scores, own, keys);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const u32 own = min(head + i / 2 * 8, a.heads - 1);
                const float weight = a.weights ? a.weights[a.row() * a.heads + own] : 1.0f;
                totals[i % 2] = fmaf(fmaxf(scores[i], 0.0f), weight, totals[i % 2]);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            for (int distance = 4; distance < WARP; distance *= 2) {
                totals[i] += __shfl_xor_sync(ALL_LANES, totals[i], distance);
            }
            const u32 group = tile + 2 * part + i;
            if (quad == 0 && group < end) a.own_scores()[group] = totals[i];
        }
    }
}

// Picks a row's best groups. It finds the least of their keys a byte at a time, from the top.
KERNEL(pick, Index) {
    static_assert(THREADS == 256, "a thread clears the count of one value of a byte");
    auto& counts = shared_memory<u32[THREADS]>();
    const u32 groups = a.groups(), count = min(a.count, groups);
    const float* scores = a.own_scores();
    u64 least = 0;
    // Of the `tied` keys that start as `least` does, `wanted` are among the best.
    u32 wanted = count, tied = groups;
    for (int shift = 56; wanted < tied; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        FOR_EACH (group, groups) {
            const u64 rest = (rank_key(scores[group], group) ^ least) >> shift;
            if (rest < 256) atomicAdd(&counts[rest], 1u);
        }
        __syncthreads();
        u32 byte = 255;
        while (counts[byte] < wanted) wanted -= counts[byte--];
        tied = counts[byte];
        least |= u64(byte) << shift;
        __syncthreads();
    }

    // Each thread takes a run of groups, so that the picks come out in order.
    const u32 run = (groups + THREADS - 1) / THREADS;
    const u32 first = threadIdx.x * run, end = min(first + run, groups);
    u32 own = 0, at = 0;
    for (u32 group = first; group < end; group++) own += rank_key(scores[group], group) >= least;
    counts[threadIdx.x] = own;
    __syncthreads();
    for (u32 thread = 0; own > 0 && thread < threadIdx.x; thread++) at += counts[thread];
    float* picks = a.picks + a.row() * a.count;
    for (u32 group = first; group < end; group++) {
        if (rank_key(scores[group], group) >= least) picks[at++] = group;
    }
    FOR_EACH (unused, a.count - count) picks[count + unused] = 0.0f;
}
