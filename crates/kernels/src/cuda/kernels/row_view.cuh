// Rows of activations, of which each block of threads has one.
#pragma once

#include "common.cuh"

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
