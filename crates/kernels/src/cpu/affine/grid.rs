//! Looks a block's indices up in its grid, for all lanes of a panel at once.

use std::ptr::read_volatile;

use bytemuck::cast;

use crate::affine::{GRID_ENTRIES, Grid, Signs};
use crate::cpu::multiply::groups;
use crate::cpu::simd::{LANES, Simd};

/// Each of [`GRID_ENTRIES`], with the one 256 later in the bits that it leaves free. So a grid of 512
/// entries can be looked up straight from the stored bytes, which takes a third less time.
static PAIRED_ENTRIES: [u32; GRID_ENTRIES.len()] = {
    let (mut entries, mut index) = (GRID_ENTRIES, 0);
    while index + 256 < entries.len() {
        entries[index] |=
            entries[index + 256] << if Grid::entry_weights(index) == 4 { 4 } else { 2 };
        index += 1;
    }
    entries
};

/// Returns the entries of `table` at every `stride`th of `indices`. Plain loads beat x86's gathers.
///
/// # Safety
/// Those indices must be within the table.
#[inline(always)]
unsafe fn gather<T: Copy + Into<u32>>(table: &[u32], indices: &[T], stride: usize) -> [u32; LANES] {
    let mut entries = [0; LANES];
    for (lane, entry) in entries.iter_mut().enumerate() {
        // Volatile reads keep each index next to its use. Otherwise the compiler takes a register
        // apart, or reads all indices first and has to put them on the stack.
        let index: u32 = unsafe { read_volatile(&indices[lane * stride]) }.into();
        *entry = unsafe { read_volatile(table.get_unchecked(index as usize)) };
    }
    entries
}

/// Moves bit `from` of each word to bit `to`, and the others with it.
#[inline(always)]
fn moved<S: Simd>(simd: S, words: S::Words, from: usize, to: usize) -> S::Words {
    if from > to {
        simd.shift_right(words, (from - to) as u32)
    } else {
        simd.shift_left(words, (to - from) as u32)
    }
}

/// Returns a block's word of signs, and its extra bits.
#[inline(always)]
fn signs_and_extra<S: Simd>(
    simd: S,
    grid: Grid,
    words: &[[u8; 4 * LANES]],
    bytes: &[[u8; LANES]],
) -> [S::Words; 2] {
    let mut extra = simd.words(0);
    for (at, byte) in bytes.iter().enumerate() {
        let place = grid.hidden_bits() + 8 * at;
        extra = simd.xor(extra, simd.shift_left(simd.widen_bytes(byte), place as u32));
    }
    let (mask, copies) = match grid.signs {
        Signs::Own => return [cast(words[grid.indices / 4]), extra],
        Signs::Even => {
            let signs: S::Words = cast(words[grid.indices / 4]);
            let mut folded = signs;
            for distance in [16, 8, 4] {
                folded = simd.xor(folded, simd.shift_left(folded, distance));
            }
            let signs = simd.xor(signs, simd.and(folded, simd.words(0xf000_0000)));
            return [signs, simd.xor(extra, simd.shift_right(folded, 28))];
        }
        Signs::ByRun => (0xf, 0x1111),
        Signs::ByBlock => (1, 0xffff),
    };
    let own = simd.and(simd.shift_right(extra, grid.signs_at() as u32), simd.words(mask));
    [simd.times(simd.xor(own, simd.shift_left(own, 16)), copies), extra]
}

/// Returns the entries of each lane's index number `at`.
#[inline(always)]
fn entries<S: Simd>(
    simd: S,
    grid: Grid,
    words: &[[u8; 4 * LANES]],
    extra: S::Words,
    at: usize,
) -> S::Words {
    if grid.high_bits > 1 {
        let low =
            simd.and(simd.shift_right(cast(words[at / 4]), at as u32 % 4 * 8), simd.words(0xff));
        let high = moved(simd, extra, at * grid.high_bits, 8);
        let indices = simd.xor(low, simd.and(high, simd.words(grid.entries() as u32 - 256)));
        let indices: [u32; LANES] = cast(indices);
        // SAFETY: the masks keep each index below the number of entries.
        return cast(unsafe { gather(&GRID_ENTRIES[grid.first..][..grid.entries()], &indices, 1) });
    }
    let table = if grid.high_bits == 0 { &GRID_ENTRIES } else { &PAIRED_ENTRIES };
    // SAFETY: the table has an entry for every byte.
    let found = cast(unsafe { gather(&table[grid.first..][..256], &words[at / 4][at % 4..], 4) });
    if grid.high_bits == 0 {
        return found;
    }
    let (distance, mask) = if grid.indices == 8 { (4_u32, 0x0707_0707) } else { (2, 0x3333_3333) };
    let shifts = simd.and(moved(simd, extra, at, distance.ilog2() as usize), simd.words(distance));
    simd.and(simd.shift_each_right(found, shifts), simd.words(mask))
}

/// Returns each group's codes, and the block's multipliers with the first in the lowest four bits.
#[inline(always)]
pub(super) fn unpack<S: Simd>(
    simd: S,
    grid: Grid,
    words: &[[u8; 4 * LANES]],
    bytes: &[[u8; LANES]],
) -> ([S::Words; 8], S::Words) {
    let [signs, extra] = signs_and_extra(simd, grid, words, bytes);
    let codes = if grid.indices == 8 {
        groups!(|group| {
            let own = moved(simd, signs, group / 2 + group % 2 * 4, 3);
            simd.xor(
                entries(simd, grid, words, extra, group),
                simd.and(own, simd.words(0x0808_0808)),
            )
        })
    } else {
        let mut both = simd.words(0);
        groups!(|group| {
            if group.is_multiple_of(2) {
                let own = simd.and(moved(simd, signs, group / 2, 3), simd.words(0x8888_8888));
                both = simd.xor(entries(simd, grid, words, extra, group / 2), own);
            }
            simd.and(simd.shift_right(both, group as u32 % 2 * 4), simd.words(0x0f0f_0f0f))
        })
    };
    (codes, simd.shift_right(extra, grid.multipliers_at() as u32))
}
