// The operations that take one row at a time. A launch runs several of them in order, with a block
// of threads for each row, since each alone takes less time than a launch.
//
// A block has 1,024 threads or one for each column, so sums do not depend on what shares a launch.

#include "cached_rows.cuh"
#include "experts.cuh"
#include "operand.cuh"
#include "streams.cuh"

struct Normalize {
    Rows rows, out;
    const float* weight;
    float epsilon;
    u32 weights_first;

    INLINE void run() const {
        const float scale =
            1.0f / sqrtf(rows.mean_square(weights_first ? weight : nullptr) + epsilon);
        FOR_EACH (column, rows.width)
            out.own()[column] = rows.own()[column] * scale * weight[column];
    }
};

struct LayerNorm {
    Rows rows, out;
    const float *weight, *bias;
    float epsilon;

    INLINE void run() const {
        float sum = 0.0f;
        FOR_EACH (column, rows.width) sum += rows.own()[column];
        const float mean = reduce_block(sum, Sum()) / u32(rows.width);
        FOR_EACH (column, rows.width) out.own()[column] = rows.own()[column] - mean;
        const float scale = 1.0f / sqrtf(out.mean_square() + epsilon);
        FOR_EACH (column, rows.width)
            out.own()[column] = fmaf(out.own()[column] * scale, weight[column], bias[column]);
    }
};

// An activation function, with the constants of GELU.
struct Function {
    enum : u64 { SIGMOID, SILU, GELU, TANH, IDENTITY } kind;
    float gelu[2];

    INLINE float operator()(float x) const {
        switch (kind) {
            case SIGMOID: return sigmoid(x);
            case SILU: return sigmoid(x) * x;
            case GELU: return x * sigmoid(x * fmaf(x * x, gelu[1], gelu[0]));
            case TANH: return 2.0f * sigmoid(2.0f * x) - 1.0f;
            default: return x;
        }
    }
};

struct Squash {
    Rows rows;
    Function function;
    float inner, outer;

    INLINE void run() const {
        FOR_EACH (column, rows.width)
            rows.own()[column] = function(rows.own()[column] * inner) * outer;
    }
};

// Normalises heads, with a warp for each.
struct NormHeads {
    Rows rows;
    const float* weight;
    // The heads lie in the columns from `first` up to `end`.
    u32 first, end, head_width;
    float epsilon;
    // The number of weights, which cover one head or all.
    u64 weights;

    INLINE void run() const {
        for (u32 head = warp(); first + head * head_width < end; head += blockDim.x / WARP) {
            float* values = rows.own() + first + head * head_width;
            float sum = 0.0f;
            for (u32 i = lane(); i < head_width; i += WARP) sum = fmaf(values[i], values[i], sum);
            const float scale = 1.0f / sqrtf(reduce_lanes<WARP>(sum, Sum()) / head_width + epsilon);
            const float* own = weight + head * head_width % u32(weights);
            for (u32 i = lane(); i < head_width; i += WARP) values[i] = values[i] * scale * own[i];
        }
    }
};

struct Zero {
    Rows out;

    INLINE void run() const {
        FOR_EACH (column, out.width) out.own()[column] = 0.0f;
    }
};

struct JoinHeads {
    Rows first, second, out;
    u64 heads;

    INLINE void run() const {
        const u32 before = u32(first.width) / u32(heads), after = u32(second.width) / u32(heads);
        FOR_EACH (column, out.width) {
            const u32 head = column / (before + after), within = column % (before + after);
            out.own()[column] = within < before ? first.own()[head * before + within]
                                                : second.own()[head * after + within - before];
        }
    }
};

struct Modulate {
    Rows rows, gates;
    Function function;

    INLINE void run() const {
        FOR_EACH (column, rows.width) {
            const float gate = gates.own()[gates.width == 1 ? 0 : column];
            rows.own()[column] *= function(gate);
        }
    }
};

struct Int8Block {
    float scale;
    i8 levels[BLOCK];
};

// A product reads the wire form's values, so it is the same on either side of a wire.
struct Encode {
    // The rows to encode. They have no values if the wire form came from the host.
    Rows rows;
    void* wire;
    Operand out;

    INLINE void run() const {
        const u32 stride = (rows.width + BLOCK - 1) / BLOCK * BLOCK;
        FOR_EACH (column, out.padded(rows.width)) {
            const u64 index = u64(blockIdx.x) * stride + column;
            const float value = rows.values && column < rows.width ? rows.own()[column] : 0.0f;
            if (!out.is_int8) {
                float& sent = static_cast<float*>(wire)[index];
                out.half(blockIdx.x, column) = to_bf16(rows.values ? sent = value : sent);
                continue;
            }
            Quantized own = quantize(value);
            if (column < stride) {
                Int8Block& sent = static_cast<Int8Block*>(wire)[index / BLOCK];
                if (!rows.values) own = {sent.levels[lane()], sent.scale};
                if (rows.values) sent.levels[lane()] = own.level;
                if (rows.values && lane() == 0) sent.scale = own.scale;
            }
            out.store(blockIdx.x, column, own);
        }
    }
};

struct Add {
    Rows residual, update;
    float scale;

    INLINE void run() const {
        FOR_EACH (column, residual.width) residual.own()[column] += scale * update.own()[column];
    }
};

struct Rotate {
    Rows qkv;
    const Place* places;
    const float* frequencies;
    u32 heads, head_width;
    u32 first_column, pairs;
    u32 adjacent;
    float amplitude;
    u64 lag;

    INLINE void run() const {
        constexpr double TWO_PI = 6.283185307179586;
        const float position = max(places[blockIdx.x].position, u32(lag)) - u32(lag);
        FOR_EACH (index, heads * pairs) {
            // The angle is an f32, as in training. Doubles reduce it to one period without loss.
            const u32 pair = index % pairs;
            const double periods = double(position * frequencies[pair]) * (1.0 / TWO_PI);
            const float angle = (periods - rint(periods)) * TWO_PI;
            const float sin = sine(angle) * amplitude, cos = cosine(angle) * amplitude;
            float* head = qkv.own() + index / pairs * head_width + first_column;
            float* first = head + (adjacent ? 2 * pair : pair);
            float* second = first + (adjacent ? 1 : pairs);
            const float x = *first, y = *second;
            *first = x * cos - y * sin;
            *second = y * cos + x * sin;
        }
    }
};

struct Append {
    Rows qkv;
    const Place* places;
    // The KV cache, as pairs of f16 laid out as attention.cu says.
    u32* cache;
    u64 sides;
    u32 first_column;
    u32 kv_heads;
    u32 head_width;
    u32 padded_width;

    INLINE void run() const {
        const Place place = places[blockIdx.x];
        const u32 pairs = padded_width / 2;
        FOR_EACH (index, sides * kv_heads * pairs) {
            const u32 head = index / pairs, column = index % pairs * 2;
            const float* from = qkv.own() + first_column + head * head_width + column;
            const u64 side =
                (u64(place.page) * kv_heads + head % kv_heads) * sides + head / kv_heads;
            const u64 row = side * PAGE_TOKENS + place.position % PAGE_TOKENS;
            cache[row * pairs + column / 2] =
                column < head_width ? to_f16_pair(from[0], from[1]) : 0;
        }
    }
};

struct AppendRows {
    Rows rows;
    RowsCache cache;

    INLINE void run() const {
        const Place place = cache.places[blockIdx.x];
        if ((place.position + 1) % cache.ratio != 0) return;
        const float* from = rows.own() + rows.width - cache.parts * cache.part_width;
        u16* to = cache.part(place.first_page, place.position / cache.ratio, 0);
        FOR_EACH (index, cache.parts * cache.part_stride) {
            const u32 part = index / cache.part_stride, column = index % cache.part_stride;
            const bool is_padding = column >= cache.part_width;
            to[index] = is_padding ? 0 : to_f16_pair(from[part * cache.part_width + column], 0.0f);
        }
    }
};

// Returns the number of values that rank ahead of the one at `index`.
INLINE u32 rank_among(const float* values, u32 count, u32 index) {
    const u64 key = rank_key(values[index], index);
    u32 rank = 0;
#pragma unroll 8
    for (u32 other = 0; other < count; other++) rank += rank_key(values[other], other) > key;
    return rank;
}

struct Gate {
    Rows logits, residual;
    Pair* pairs;
    i8* step_exponents;
    // The bias of each expert's choice, or null.
    const float* choice_bias;
    // The factor on each expert's weight, or null.
    const float* weight_scales;
    // The experts of each row, or null where the scores choose them.
    const float* given;
    u32 top_k;
    float step_share;
    // The soft cap of the logits, or zero for none.
    float logit_cap;
    float scale;
    enum : u32 { SOFTMAX, SIGMOID, ROOT_OF_SOFTPLUS } kind;
    u32 renormalizes;
    u32 groups, kept_groups;

    // The scores by which experts and their groups are chosen.
    struct ChoiceScores {
        float reduction[WARP];
        float groups[MAX_GROUPS];
        float experts[MAX_EXPERTS];
    };

    INLINE float capped(u32 expert) const {
        const float logit = logits.own()[expert];
        if (logit_cap == 0.0f) return logit;
        return logit_cap * (1.0f - 2.0f / (exponential(2.0f * logit / logit_cap) + 1.0f));
    }

    INLINE float score(u32 expert, u32 best) const {
        const float logit = capped(expert);
        if (kind == SOFTMAX) return exponential(logit - capped(best));
        return kind == SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
    }

    INLINE void drop_groups(ChoiceScores& scores) const {
        const u32 size = u32(logits.width) / groups;
        const float lowest = __uint_as_float(0xff800000);
        FOR_EACH (group, groups) {
            float best = lowest, second = size > 1 ? lowest : 0.0f;
            for (u32 index = 0; index < size; index++) {
                const float choice_score = scores.experts[group * size + index];
                second = fmaxf(second, fminf(best, choice_score));
                best = fmaxf(best, choice_score);
            }
            scores.groups[group] = best + second;
        }
        __syncthreads();
        FOR_EACH (expert, logits.width) {
            const bool is_kept = rank_among(scores.groups, groups, expert / size) < kept_groups;
            if (!is_kept) scores.experts[expert] = lowest;
        }
        __syncthreads();
    }

    INLINE void choose(Pair* chosen) const {
        ChoiceScores& scores = shared_memory<ChoiceScores>();
        FOR_EACH (expert, logits.width) {
            const float bias = choice_bias ? choice_bias[expert] : 0.0f;
            scores.experts[expert] =
                kind == SOFTMAX ? logits.own()[expert] : score(expert, 0) + bias;
        }
        __syncthreads();
        if (kept_groups < groups) drop_groups(scores);
        FOR_EACH (expert, logits.width) {
            const u32 rank = rank_among(scores.experts, logits.width, expert);
            if (rank < top_k) chosen[rank] = {blockIdx.x, expert, 0.0f};
        }
    }

    INLINE void run() const {
        const u32 step = magnitude_bits(sqrtf(residual.mean_square()) * step_share);
        const int exponent = min(max(int(step >> 23) - 127, -MAX_STEP_EXPONENT), MAX_STEP_EXPONENT);
        if (threadIdx.x == 0) step_exponents[blockIdx.x] = exponent;

        Pair* chosen = pairs + u64(blockIdx.x) * top_k;
        if (given) {
            FOR_EACH (rank, top_k) {
                const u32 expert = __float2int_rn(given[u64(blockIdx.x) * top_k + rank]);
                chosen[rank] = {blockIdx.x, min(expert, u32(logits.width) - 1), 0.0f};
            }
        } else {
            choose(chosen);
        }
        __syncthreads();

        const u32 best = chosen[0].expert;
        float total = 0.0f;
        FOR_EACH (index, renormalizes ? top_k : logits.width) {
            total += score(renormalizes ? chosen[index].expert : index, best);
        }
        // The small term keeps the total above zero, since sigmoids may all be zero.
        total = reduce_block(total, Sum()) + 1e-20f;
        if (kind != SOFTMAX && !renormalizes) total = 1.0f;
        FOR_EACH (rank, top_k) {
            const u32 expert = chosen[rank].expert;
            const float own_scale = weight_scales ? weight_scales[expert] : 1.0f;
            chosen[rank].weight = score(expert, best) / total * scale * own_scale;
        }
    }
};

struct AddSums {
    u64* sums;
    u8* faulty;
    const u64* part;
    const u8* part_faulty;
    u64 width;

    INLINE void run() const {
        const u64 first = blockIdx.x * width;
        FOR_EACH (column, width) sums[first + column] += part[first + column];
        if (threadIdx.x == 0) faulty[blockIdx.x] |= part_faulty[blockIdx.x];
    }
};

struct Combine {
    Rows residual;
    const i64* sums;
    const u8* faulty;
    const i8* step_exponents;
    float scale;

    INLINE void run() const {
        const float not_a_number = __uint_as_float(0x7fc00000);
        const float step =
            faulty[blockIdx.x] ? not_a_number : ldexpf(scale, step_exponents[blockIdx.x]);
        const i64* steps = sums + blockIdx.x * residual.width;
        FOR_EACH (column, residual.width) residual.own()[column] += float(steps[column]) * step;
    }
};

struct RowOp {
    enum : u64 {
        END,
        NORMALIZE,
        ENCODE,
        ADD,
        ROTATE,
        APPEND,
        GATE,
        COMBINE,
        NORM_HEADS,
        ZERO,
        JOIN_HEADS,
        MODULATE,
        LAYER_NORM,
        SQUASH,
        APPEND_ROWS,
        ADD_MIXED,
        BALANCE,
        MATCH_STREAMS,
        ADD_SUMS
    } kind;
    union {
        Normalize normalize;
        Encode encode;
        Add add;
        Rotate rotate;
        Append append;
        Gate gate;
        Combine combine;
        NormHeads norm_heads;
        Zero zero;
        JoinHeads join_heads;
        Modulate modulate;
        LayerNorm layer_norm;
        Squash squash;
        AppendRows append_rows;
        AddMixed add_mixed;
        Balance balance;
        MatchStreams match_streams;
        AddSums add_sums;
    };
};
static_assert(sizeof(RowOp) == ROW_OP_BYTES, "the host lays operations out differently");

struct RowOps {
    RowOp ops[MAX_ROW_OPS];
};

KERNEL(rows, RowOps) {
#pragma unroll 1
    for (const RowOp& op : a.ops) {
        switch (op.kind) {
            case RowOp::END: return;
            case RowOp::NORMALIZE: op.normalize.run(); break;
            case RowOp::ENCODE: op.encode.run(); break;
            case RowOp::ADD: op.add.run(); break;
            case RowOp::ROTATE: op.rotate.run(); break;
            case RowOp::APPEND: op.append.run(); break;
            case RowOp::GATE: op.gate.run(); break;
            case RowOp::COMBINE: op.combine.run(); break;
            case RowOp::NORM_HEADS: op.norm_heads.run(); break;
            case RowOp::ZERO: op.zero.run(); break;
            case RowOp::JOIN_HEADS: op.join_heads.run(); break;
            case RowOp::MODULATE: op.modulate.run(); break;
            case RowOp::LAYER_NORM: op.layer_norm.run(); break;
            case RowOp::SQUASH: op.squash.run(); break;
            case RowOp::APPEND_ROWS: op.append_rows.run(); break;
            case RowOp::ADD_MIXED: op.add_mixed.run(); break;
            case RowOp::BALANCE: op.balance.run(); break;
            case RowOp::MATCH_STREAMS: op.match_streams.run(); break;
            case RowOp::ADD_SUMS: op.add_sums.run(); break;
        }
        __syncthreads();
    }
}

// Selecting reads other rows than a block's own, so it shares no launch.
struct Select {
    Rows out;
    const float* rows;
    const u32* wanted;
};

KERNEL(select_rows, Select) {
    const float* __restrict__ from = a.rows + a.wanted[blockIdx.x] * a.out.width;
    float* __restrict__ to = a.out.own();
#pragma unroll 4
    FOR_EACH (column, a.out.width) to[column] = from[column];
}
