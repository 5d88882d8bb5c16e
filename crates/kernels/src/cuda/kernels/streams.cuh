// The row operations that mix residual streams, and that make the weights for that.
#pragma once

#include "row_view.cuh"

struct AddMixed {
    Rows input, out;
    // The weights have no values where all of them are `even`.
    Rows weights;
    u32 width;
    float even;

    INLINE void run() const {
        const u32 inputs = u32(input.width) / width, outputs = u32(out.width) / width;
        FOR_EACH (column, out.width) {
            float sum = out.own()[column];
            for (u32 from = 0; from < inputs; from++) {
                const float weight =
                    weights.values ? weights.own()[from * outputs + column / width] : even;
                sum += weight * input.own()[from * width + column % width];
            }
            out.own()[column] = sum;
        }
    }
};

// A block has a thread for each element of the mix.
struct Balance {
    Rows logits, read, write, mix;
    const float *biases, *scales;
    u32 iterations;
    float epsilon;

    INLINE float logit(u32 part, u32 index) const {
        const u32 at = part * u32(read.width) + index;
        return logits.own()[at] * scales[part] + biases[at];
    }

    // Reduces over this thread's row or column of the mix.
    template <class Combine>
    INLINE float over_line(float value, bool is_row, Combine combine) const {
        auto& square = shared_memory<float[MAX_STREAMS * MAX_STREAMS]>();
        const u32 streams = read.width, own = min(threadIdx.x, streams * streams - 1);
        if (threadIdx.x == own) square[own] = value;
        __syncthreads();
        const u32 first = is_row ? own - own % streams : own % streams;
        value = square[first];
        for (u32 at = 1; at < streams; at++) {
            value = combine(value, square[first + at * (is_row ? 1 : streams)]);
        }
        __syncthreads();
        return value;
    }

    INLINE void run() const {
        FOR_EACH (stream, read.width) read.own()[stream] = sigmoid(logit(0, stream)) + epsilon;
        if (!write.values) return;
        FOR_EACH (stream, write.width) write.own()[stream] = 2.0f * sigmoid(logit(1, stream));
        float value = logit(2, min(threadIdx.x, u32(mix.width) - 1));
        value = exponential(value - over_line(value, true, Largest()));
        value = value / over_line(value, true, Sum()) + epsilon;
        for (u32 step = 1; step < 2 * iterations; step++) {
            value /= over_line(value, step % 2 == 0, Sum()) + epsilon;
        }
        if (threadIdx.x < mix.width) mix.own()[threadIdx.x] = value;
    }
};

struct MatchStreams {
    Rows keys, queries, out;
    u32 width;
    float least;

    INLINE void run() const {
        for (u32 stream = 0; stream < out.width; stream++) {
            const float *key = keys.own() + stream * width, *query = queries.own() + stream * width;
            float sum = 0.0f;
            FOR_EACH (column, width) sum = fmaf(key[column], query[column], sum);
            const float score = reduce_block(sum, Sum()) / sqrtf(width);
            const float root = sqrtf(fmaxf(fabsf(score), least));
            // The last case passes on a zero or a NaN.
            const float logit = score > 0.0f ? root : score < 0.0f ? -root : score;
            if (threadIdx.x == 0) out.own()[stream] = sigmoid(logit);
        }
    }
};
