// The gated delta rule, one position after the other, so that chunks cannot change a bit.

#include "common.cuh"

constexpr int CHANNELS = 2 * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * VALUE_WIDTH;
constexpr int INPUT_WIDTH = CHANNELS + (1 + DECAYS) * VALUE_HEADS;
constexpr int KEPT_ROWS = TAPS - 1 + MAX_REPLAYED;
constexpr float UNIT_EPSILON = 1e-6f;

struct Page {
    float matrices[VALUE_HEADS][KEY_WIDTH][VALUE_WIDTH];
    // The kept inputs, each at its position modulo KEPT_ROWS.
    float inputs[KEPT_ROWS][INPUT_WIDTH];
};

struct Saved {
    u32 page;
    u32 position;
};

// One sequence's part of a step.
struct Run {
    u32 first_row;
    u32 first_position;
    u32 end;
    u32 save_count;
    Saved start;
    Saved saves[MAX_SAVES];
};

struct Recur {
    const Run* runs;
    Page* pages;
    const float* rows;
    // The convolution's weights, in the order [tap][channel].
    const float* convolution;
    const float* log_rates;
    const float* biases;
    float* out;
    // The least logarithm of a bounded decay.
    float floor;
    u32 is_bounded;
};

struct Shared {
    float reduction[WARP];
    float query[KEY_WIDTH], key[KEY_WIDTH];
    // Where each row of the state has its own decay, these have it and its product with the key.
    float decays[KEY_WIDTH], decayed_key[KEY_WIDTH];
};

INLINE const float* input(const Recur& a, const Run& run, u32 position) {
    if (position < run.first_position) return a.pages[run.start.page].inputs[position % KEPT_ROWS];
    return a.rows + u64(run.first_row + position - run.first_position) * INPUT_WIDTH;
}

// Convolves this thread's column of the head that starts at `first`. Returns zero beyond the head's
// width.
INLINE float convolve(const Recur& a, const Run& run, u32 position, u32 first, u32 width) {
    if (threadIdx.x >= width) return 0.0f;
    const u32 channel = first + threadIdx.x;
    float sum = 0.0f;
#pragma unroll
    for (u32 tap = 0; tap < TAPS; tap++) {
        if (position + tap + 1 < TAPS) continue;
        const float value = input(a, run, position + tap + 1 - TAPS)[channel];
        sum = fmaf(a.convolution[tap * CHANNELS + channel], value, sum);
    }
    return sum * sigmoid(sum);
}

INLINE float unit(float value) {
    return value / sqrtf(reduce_block(value * value, Sum()) + UNIT_EPSILON);
}

// Advances the states, with a block of threads for each run and value head, and a thread for each
// column of its matrix.
KERNEL(recur, Recur) {
    const Run& run = a.runs[blockIdx.x];
    const u32 head = blockIdx.y, key_head = head / (VALUE_HEADS / KEY_HEADS), column = threadIdx.x;
    Shared& shared = shared_memory<Shared>();
    float state[KEY_WIDTH] = {};
    if (run.start.position > 0 && column < VALUE_WIDTH) {
        const auto& matrix = a.pages[run.start.page].matrices[head];
#pragma unroll
        for (int row = 0; row < KEY_WIDTH; row++) state[row] = matrix[row][column];
    }
    const float rate = exponential(a.log_rates[head]);
    for (u32 position = run.start.position; position < run.end; position++) {
        const u32 first_key = (KEY_HEADS + key_head) * KEY_WIDTH;
        const u32 first_value = 2 * KEY_HEADS * KEY_WIDTH + head * VALUE_WIDTH;
        const float value = convolve(a, run, position, first_value, VALUE_WIDTH);
        // The barriers in `unit` also end all reads of the last position's query and key.
        const float query = unit(convolve(a, run, position, key_head * KEY_WIDTH, KEY_WIDTH));
        const float key = unit(convolve(a, run, position, first_key, KEY_WIDTH));
        const float* logits = input(a, run, position) + CHANNELS;
        const u32 own = head * DECAYS + min(column, u32(DECAYS - 1));
        const float step = logits[VALUE_HEADS + own] + a.biases[own];
        const float decay =
            exponential(a.is_bounded ? a.floor * sigmoid(rate * step) : -rate * softplus(step));
        if (DECAYS > 1 && column < KEY_WIDTH) {
            shared.decays[column] = decay;
            shared.decayed_key[column] = key * decay;
        }
        if (column < KEY_WIDTH) {
            shared.query[column] = query / sqrtf(KEY_WIDTH);
            shared.key[column] = key;
        }
        __syncthreads();

        float recalled = 0.0f, out = 0.0f;
#pragma unroll
        for (int row = 0; row < KEY_WIDTH; row++) {
            recalled =
                fmaf((DECAYS > 1 ? shared.decayed_key : shared.key)[row], state[row], recalled);
        }
        // Without this barrier, the compiler would keep the whole key in registers too.
        __syncthreads();
        const float change =
            (value - recalled * (DECAYS > 1 ? 1.0f : decay)) * sigmoid(logits[head]);
#pragma unroll
        for (int row = 0; row < KEY_WIDTH; row++) {
            state[row] = fmaf(shared.key[row], change,
                              state[row] * (DECAYS > 1 ? shared.decays[row] : decay));
            out = fmaf(shared.query[row], state[row], out);
        }
        if (column >= VALUE_WIDTH) continue;
        if (position >= run.first_position) {
            const u64 row = run.first_row + position - run.first_position;
            a.out[(row * VALUE_HEADS + head) * VALUE_WIDTH + column] = out;
        }
#pragma unroll 1
        for (u32 index = 0; index < run.save_count; index++) {
            if (run.saves[index].position != position + 1) continue;
            auto& matrix = a.pages[run.saves[index].page].matrices[head];
#pragma unroll
            for (int row = 0; row < KEY_WIDTH; row++) matrix[row][column] = state[row];
        }
    }
}

// Copies the inputs that each saved state keeps, with a thread for each run and column. The last
// save may overwrite what the others read.
KERNEL(keep_inputs, Recur) {
    const Run& run = a.runs[blockIdx.x];
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= INPUT_WIDTH) return;
    for (u32 index = 0; index < run.save_count; index++) {
        const Saved save = run.saves[index];
        const u32 first = max(save.position, u32(TAPS - 1)) - (TAPS - 1);
        for (u32 at = first; at < min(run.end, save.position + MAX_REPLAYED); at++) {
            a.pages[save.page].inputs[at % KEPT_ROWS][column] = input(a, run, at)[column];
        }
    }
}
