// Looks embeddings up in a table of one weight format.

#include "readers.cuh"

struct Embed {
    Matrix table;
    const u32* grid;
    // Each row's token, or NO_TOKEN where the row already holds an embedding.
    const u32* tokens;
    float* out;
    u32 width;
    float scale;
};

// Looks up one row with each block of threads. No embedding has row scales.
KERNEL(embed, Embed) {
    const u32 token = a.tokens[blockIdx.x], row = token % PANEL_ROWS;
    float* out = a.out + u64(blockIdx.x) * a.width;
    if (token == NO_TOKEN) {
        FOR_EACH (column, a.width) out[column] *= a.scale;
        return;
    }
    const u8* panel = a.table.panel(token / PANEL_ROWS);
    if constexpr (IS_FLOAT) {
        FOR_EACH (column, a.width) {
            const u32 pair = float_pair(panel, column / BLOCK, column % BLOCK / 2, row);
            out[column] = from_bf16(pair >> column % 2 * 16) * a.scale;
        }
    } else if (lane() / 4 == row % 8) {
        Reader reader;
        reader.start(panel, a.table.blocks, a.grid);
        for (u32 block = warp(); block < a.table.blocks; block += THREADS / WARP) {
            Side sides[2];
            reader.next(super_block_of(panel, block), block % SUPER_BLOCKS, sides);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const Side& own = sides[i / 8];
                const int half = i / 4 % 2, span = half % SPANS;
                const u32 column = block * BLOCK + 16 * half + lane() % 4 * 4 + i % 4;
                const float weight = own.scales[span] * i8(own.levels[half] >> i % 4 * 8);
                if (row / 8 == u32(i / 8) && column < a.width) {
                    out[column] = (HAS_OFFSETS ? weight + own.offsets[span] : weight) * a.scale;
                }
            }
        }
    }
}
