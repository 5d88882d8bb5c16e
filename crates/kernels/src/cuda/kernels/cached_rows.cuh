// Where a step's rows belong, and caches with one row for each group of positions.
#pragma once

#include "common.cuh"

struct Place {
    u32 position;
    u32 page;
    // The index of the sequence's first page in the table of all pages.
    u32 first_page;
};

// A cache that is laid out as `RowsLayout` of `src/sparse.rs` says.
struct RowsCache {
    u16* values;
    const Place* places;
    const u32* pages;
    u32 parts, part_width, part_stride, ratio;

    INLINE u16* part(u32 first_page, u32 group, u32 index) const {
        const u32 last = (group + 1) * ratio - 1, page_rows = (PAGE_TOKENS + ratio - 1) / ratio;
        const u64 row =
            u64(pages[first_page + last / PAGE_TOKENS]) * page_rows + last % PAGE_TOKENS / ratio;
        return values + (row * parts + index) * part_stride;
    }
};
