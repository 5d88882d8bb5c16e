// Samples a token and its log-probability, with a block of threads for each row of logits.
//
// Probability mass is counted in integers, so that no order of adding can change a draw.

#include "common.cuh"

constexpr float LARGEST_FLOAT = 3.40282347e38f;
constexpr u32 MINUS_INFINITY_BITS = 0xff800000;
// The mass of the likeliest token. The total of 2^22 tokens still fits 64 bits.
constexpr float FULL_MASS = 1ull << 40;

struct Adjustment {
    u32 token;
    float penalty;
    float bias;
};

struct Draw {
    double uniform;
    // The token to score, or NO_TOKEN to sample one.
    u32 given;
    u32 alternatives;
    u32 first_adjustment;
    u32 adjustments;
    float temperature;
    u32 top_k;
    float top_p;
    float min_p;
    // Where the draw's mask starts in `masks`, with a bit for each allowed token; or NO_TOKEN.
    u32 mask;
    u32 unused;
};

struct Scored {
    u32 token;
    float logprob;
};

struct Sampling {
    const float* logits;
    const Draw* draws;
    const Adjustment* adjustments;
    const u32* masks;
    // Each row's choice and then its alternatives. A row that is not finite gets NO_TOKEN.
    Scored* results;
    // Working memory of three words for each logit.
    u32* work;
    u32 vocabulary;
    u32 results_per_row;
    float scale;
    u32 unused;
};

struct Shared {
    u64 for_reductions[WARP];
    u32 ahead, behind;
};

// Calls `take(token, value)`, with several reads in flight: one multiprocessor reads a whole row.
template <class Take>
INLINE void for_each_value(const float* values, u32 start, u32 end, Take take) {
    constexpr int AT_ONCE = 4;
    for (u32 first = start + threadIdx.x; first < end; first += AT_ONCE * blockDim.x) {
        float read[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            read[i] = first + i * blockDim.x < end ? values[first + i * blockDim.x] : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * blockDim.x < end) take(first + i * blockDim.x, read[i]);
        }
    }
}

// Returns the key of the best token among those that rank behind `limit`.
INLINE u64 best_behind(const float* values, u32 count, u64 limit) {
    u64 best = 0;
    for_each_value(values, 0, count, [&](u32 token, float value) {
        const u64 key = rank_key(value, token);
        if (key < limit) best = max(best, key);
    });
    return reduce_block(best, Largest());
}

// The tokens whose key is at least `cutoff`.
struct Candidates {
    const float* weights;
    u32* lists;
    u32 vocabulary;
    u64 cutoff;

    INLINE u64 key(u32 token) const { return rank_key(weights[token], token); }

    INLINE u64 mass(u32 token, float weight) const {
        return rank_key(weight, token) >= cutoff ? u64(weight * FULL_MASS) : 0;
    }

    INLINE u64 mass_between(u32 start, u32 end) const {
        u64 sum = 0;
        for_each_value(weights, start, end, [&](u32 token, float w) { sum += mass(token, w); });
        return reduce_block(sum, Sum());
    }

    INLINE u64 share_of_mass(double share) const {
        const u64 total = mass_between(0, vocabulary);
        return min(u64(share * total), total - 1);
    }

    // Returns the first token, by id, at which the mass so far exceeds `target`.
    INLINE u32 reach_by_id(u64 target) const {
        u32 start = 0, end = vocabulary;
        while (end - start > 1) {
            const u32 middle = (start + end) / 2;
            const u64 before = mass_between(start, middle);
            if (before > target) {
                end = middle;
            } else {
                start = middle;
                target -= before;
            }
        }
        return start;
    }

    // Returns the key of the first token, by rank, at which the mass (or else the number) of tokens
    // so far exceeds `target`, or the key of the last token. This is quickselect: chance picks the
    // pivots, but not the result.
    INLINE u64 reach_by_rank(u64 target, bool by_mass) const {
        Shared& shared = shared_memory<Shared>();
        const auto measure = [&](u32 token) { return by_mass ? mass(token, weights[token]) : 1; };
        const auto clear_counts = [&] {
            __syncthreads();
            if (threadIdx.x == 0) shared.ahead = shared.behind = 0;
            __syncthreads();
        };
        clear_counts();
        for_each_value(weights, 0, vocabulary, [&](u32 token, float weight) {
            if (mass(token, weight) > 0) lists[atomicAdd(&shared.ahead, 1u)] = token;
        });
        __syncthreads();
        const u32* list = lists;
        for (u32 count = shared.ahead, round = 1;; round++) {
            const u32 pivot = list[count / 2];
            u32* parted = lists + round % 2 * vocabulary;
            u64 ahead = 0;
            clear_counts();
            FOR_EACH (index, count) {
                const u32 token = list[index];
                if (key(token) > key(pivot)) {
                    parted[atomicAdd(&shared.ahead, 1u)] = token;
                    ahead += measure(token);
                } else if (token != pivot) {
                    parted[count - 1 - atomicAdd(&shared.behind, 1u)] = token;
                }
            }
            ahead = reduce_block(ahead, Sum());
            if (ahead > target) {
                list = parted;
                count = shared.ahead;
            } else if (ahead + measure(pivot) > target || shared.behind == 0) {
                return key(pivot);
            } else {
                target -= ahead + measure(pivot);
                list = parted + count - shared.behind;
                count = shared.behind;
            }
        }
    }
};

// Samples a token. `values` come as logits, and are left as weights.
INLINE u32 choose(const Sampling& a, const Draw& draw, float* values, u32 likeliest) {
    if (draw.adjustments > 0 || draw.mask != NO_TOKEN) {
        FOR_EACH (index, draw.adjustments) {
            const Adjustment change = a.adjustments[draw.first_adjustment + index];
            const float logit = values[change.token];
            const float penalized = logit > 0.0f ? logit / change.penalty : logit * change.penalty;
            values[change.token] =
                fminf(fmaxf(penalized + change.bias, -LARGEST_FLOAT), LARGEST_FLOAT);
        }
        __syncthreads();
        FOR_EACH (token, draw.mask == NO_TOKEN ? 0 : a.vocabulary) {
            const bool is_allowed = a.masks[draw.mask + token / 32] >> token % 32 & 1;
            if (!is_allowed) values[token] = __uint_as_float(MINUS_INFINITY_BITS);
        }
        __syncthreads();
        likeliest = index_of(best_behind(values, a.vocabulary, ~0ull));
    }
    if (draw.temperature == 0.0f) return likeliest;

    // The likeliest token gets weight 1, so it survives every filter.
    const float largest = values[likeliest];
    __syncthreads();
    for_each_value(values, 0, a.vocabulary, [&](u32 token, float logit) {
        values[token] = exponential((logit - largest) / draw.temperature);
    });
    __syncthreads();
    Candidates left = {values, reinterpret_cast<u32*>(values + a.vocabulary), a.vocabulary, 0};
    if (draw.top_k > 0 && draw.top_k < a.vocabulary) {
        left.cutoff = left.reach_by_rank(draw.top_k - 1, false);
    }
    if (draw.top_p < 1.0f) left.cutoff = left.reach_by_rank(left.share_of_mass(draw.top_p), true);
    const bool ranked = left.cutoff > 0;
    left.cutoff = max(left.cutoff, rank_key(fminf(draw.min_p, 1.0f), NO_TOKEN));
    const u64 target = left.share_of_mass(draw.uniform);
    return ranked ? index_of(left.reach_by_rank(target, true)) : left.reach_by_id(target);
}

KERNEL(sample, Sampling) {
    const Draw draw = a.draws[blockIdx.x];
    const float* __restrict__ logits = a.logits + u64(blockIdx.x) * a.vocabulary;
    float* values = reinterpret_cast<float*>(a.work + 3ull * blockIdx.x * a.vocabulary);
    Scored* results = a.results + blockIdx.x * a.results_per_row;
    FOR_EACH (index, a.results_per_row) results[index] = {NO_TOKEN, 0.0f};

    u64 best = 0;
    for_each_value(logits, 0, a.vocabulary, [&](u32 token, float unscaled) {
        const float logit = values[token] = unscaled * a.scale;
        best = max(best, is_finite(logit) ? rank_key(logit, token) : ~0ull);
    });
    best = reduce_block(best, Largest());
    if (best == ~0ull) return;
    const float largest = values[index_of(best)];
    float total = 0.0f;
    for_each_value(values, 0, a.vocabulary,
                   [&](u32, float logit) { total += exponential(logit - largest); });
    const float log_total = log_two(reduce_block(total, Sum())) / LOG2_E;
    const auto report = [&](u32 index, u32 token) {
        if (threadIdx.x == 0)
            results[index] = {token, logits[token] * a.scale - largest - log_total};
    };

    u64 alternative = best;
    for (u32 rank = 0; rank < draw.alternatives; rank++) {
        if (rank > 0) alternative = best_behind(values, a.vocabulary, alternative);
        report(1 + rank, index_of(alternative));
    }
    report(0, draw.given == NO_TOKEN ? choose(a, draw, values, index_of(best)) : draw.given);
}
