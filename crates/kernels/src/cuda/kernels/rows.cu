// The operations that take one row at a time. A launch runs several of them in order, with a block
// of threads for each row, since each alone takes less time than a launch.
//
// A block has 1,024 threads or one for each column, so sums do not depend on what shares a launch.

#include "experts.cuh"

struct Rows {
    float* values;
    u64 width;

    INLINE float* own() const { return values + blockIdx.x * width; }

    INLINE float mean_square(const float* weights = nullptr) const {
        float sum = 0.0f;
        FOR_EACH (column, width) {
            const float value = weights ? own()[column] * weights[column] : own()[column];
            sum = fmaf(value, value, sum);
        }
        return reduce_block(sum, Sum()) / u32(width);
    }
};

struct Embed {
    Rows out;
    Matrix table;
    // Each row's token, or NO_TOKEN where the row already holds an embedding.
    const u32* tokens;
    float scale;

    template <int BITS>
    INLINE void look_up(u32 token) const {
        const auto* blocks = static_cast<const WeightBlock<BITS>*>(table.weights);
        blocks += u64(token / PANEL_ROWS) * table.blocks;
        FOR_EACH (index, 4 * table.blocks) {
            u32 pairs[LANE_PAIRS];
            blocks[index / 4].unpack(token % 8 * 4 + index % 4, pairs);
#pragma unroll
            for (int p = 0; p < LANE_PAIRS; p += 2) {
                const u32 pair = token & 8 ? pairs[p + 1] : pairs[p];
                const u32 column = index / 4 * BLOCK + pair_column(p, index);
                if (column < out.width) out.own()[column] = from_bf16(pair) * scale;
                if (column + 1 < out.width) out.own()[column + 1] = from_bf16(pair >> 16) * scale;
            }
        }
    }

    INLINE void run() const {
        const u32 token = tokens[blockIdx.x];
        if (token == NO_TOKEN) {
            FOR_EACH (column, out.width) out.own()[column] *= scale;
        } else if (table.bits == 16) {
            look_up<16>(token);
        } else if (table.bits == 8) {
            look_up<8>(token);
        } else if (table.bits == 4) {
            look_up<4>(token);
        } else {
            look_up<MXFP4>(token);
        }
    }
};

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

struct Gelu {
    Rows rows;
    float terms[2];

    INLINE void run() const {
        FOR_EACH (column, rows.width) {
            const float x = rows.own()[column];
            rows.own()[column] = x * sigmoid(x * fmaf(x * x, terms[1], terms[0]));
        }
    }
};

// Normalises heads, with a warp for each.
struct NormHeads {
    Rows rows;
    const float* weight;
    // The heads lie in the columns from `first` up to `end`.
    u32 first, end, head_width;
    float epsilon;

    INLINE void run() const {
        for (u32 head = warp(); first + head * head_width < end; head += blockDim.x / WARP) {
            float* values = rows.own() + first + head * head_width;
            float sum = 0.0f;
            for (u32 i = lane(); i < head_width; i += WARP) sum = fmaf(values[i], values[i], sum);
            const float scale = 1.0f / sqrtf(reduce_lanes<WARP>(sum, Sum()) / head_width + epsilon);
            for (u32 i = lane(); i < head_width; i += WARP)
                values[i] = values[i] * scale * weight[i];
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
    u64 is_silu;

    INLINE void run() const {
        FOR_EACH (column, rows.width) {
            const float gate = gates.own()[gates.width == 1 ? 0 : column];
            rows.own()[column] *= sigmoid(gate) * (is_silu ? gate : 1.0f);
        }
    }
};

struct Int8Block {
    float scale;
    i8 levels[BLOCK];
};

// A product reads what is decoded from the wire form, so it is the same on either side of a wire.
struct Encode {
    // The rows to encode. They have no values if the wire form came from the host.
    Rows rows;
    void* wire;
    u16* decoded;
    u32 is_int8;

    INLINE void run() const {
        const u32 stride = (rows.width + BLOCK - 1) / BLOCK * BLOCK;
        FOR_EACH (column, stride) {
            const u64 index = u64(blockIdx.x) * stride + column;
            float value = rows.values && column < rows.width ? rows.own()[column] : 0.0f;
            if (!is_int8) {
                float& sent = static_cast<float*>(wire)[index];
                value = rows.values ? sent = value : sent;
            } else if (Int8Block& sent = static_cast<Int8Block*>(wire)[index / BLOCK];
                       rows.values) {
                const u32 largest = reduce_lanes<BLOCK>(magnitude_bits(value), Largest());
                const float scale = __uint_as_float(largest) / 127.0f;
                const int level = to_level(value, inverse_scale(scale));
                if (lane() == 0) sent.scale = scale;
                sent.levels[lane()] = level;
                value = level * scale;
            } else {
                value = sent.levels[lane()] * sent.scale;
            }
            decoded[index] = to_bf16(value);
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

struct Place {
    u32 position;
    u32 page;
};

struct Rotate {
    Rows qkv;
    const Place* places;
    const float* frequencies;
    u32 heads, head_width;
    u32 first_column, pairs;
    u32 adjacent;
    float amplitude;

    INLINE void run() const {
        constexpr double TWO_PI = 6.283185307179586;
        const float position = places[blockIdx.x].position;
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
    u32 top_k;
    float step_share;
    // The soft cap of the logits, or zero for none.
    float logit_cap;
    float scale;
    u32 is_sigmoid, renormalizes;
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
        return is_sigmoid ? sigmoid(capped(expert)) : exponential(capped(expert) - capped(best));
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

    INLINE void run() const {
        const u32 step = magnitude_bits(sqrtf(residual.mean_square()) * step_share);
        const int exponent = min(max(int(step >> 23) - 127, -MAX_STEP_EXPONENT), MAX_STEP_EXPONENT);
        if (threadIdx.x == 0) step_exponents[blockIdx.x] = exponent;

        ChoiceScores& scores = shared_memory<ChoiceScores>();
        FOR_EACH (expert, logits.width) {
            const float bias = choice_bias ? choice_bias[expert] : 0.0f;
            scores.experts[expert] = is_sigmoid ? score(expert, 0) + bias : logits.own()[expert];
        }
        __syncthreads();
        if (kept_groups < groups) drop_groups(scores);
        Pair* chosen = pairs + u64(blockIdx.x) * top_k;
        FOR_EACH (expert, logits.width) {
            const u32 rank = rank_among(scores.experts, logits.width, expert);
            if (rank < top_k) chosen[rank] = {blockIdx.x, expert, 0.0f};
        }
        __syncthreads();

        const u32 best = chosen[0].expert;
        float total = 0.0f;
        FOR_EACH (index, renormalizes ? top_k : logits.width) {
            total += score(renormalizes ? chosen[index].expert : index, best);
        }
        // The small term keeps the total above zero, since sigmoids may all be zero.
        total = reduce_block(total, Sum()) + 1e-20f;
        if (is_sigmoid && !renormalizes) total = 1.0f;
        FOR_EACH (rank, top_k)
            chosen[rank].weight = score(chosen[rank].expert, best) / total * scale;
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
        EMBED,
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
        GELU
    } kind;
    union {
        Embed embed;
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
        Gelu gelu;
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
            case RowOp::EMBED: op.embed.run(); break;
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
            case RowOp::GELU: op.gelu.run(); break;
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
