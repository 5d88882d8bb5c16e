//! The three ways in which checkpoints pack integer weights into words of 32 bits.
//!
//! | Packing | Codes | Scales | Zero points |
//! | --- | --- | --- | --- |
//! | Rows | `[rows, columns / n]` | `[rows, groups]` | `[rows / n, groups]`, unless symmetric |
//! | GPTQ | `[columns / n, rows]` | `[groups, rows]` | `[groups, rows / n]` |
//! | AWQ | `[columns, rows / n]` | `[groups, rows]` | `[groups, rows / n]` |
//!
//! A word has `n` fields, with the first in its lowest bits.

use std::ops::Range;

use trackyard_kernels::Dtype;

/// The field of an AWQ word that has each of its eight rows.
const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The rows that are transposed at a time, so that every cache line is read only once.
const BAND_ROWS: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(super) enum Packing {
    /// The `pack-quantized` format of `compressed-tensors`, with the type that its config gives.
    Rows {
        scale_type: Option<Dtype>,
    },
    /// The first version of GPTQ's files stores each zero point less one.
    Gptq {
        has_lowered_zeros: bool,
    },
    Awq,
}

/// The size of a packed matrix.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub rows: usize,
    pub columns: usize,
    pub groups: usize,
    pub bits: usize,
}

impl Size {
    pub fn words(self, fields: usize) -> usize {
        (fields * self.bits).div_ceil(32)
    }
}

/// Transposes eight words of eight nibbles.
fn transpose_nibbles(mut words: [u32; 8]) -> [u32; 8] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for first in (0..8).filter(|first| first & distance == 0) {
            let swapped = (words[first] >> (4 * distance) ^ words[first + distance]) & mask;
            words[first] ^= swapped << (4 * distance);
            words[first + distance] ^= swapped;
        }
    }
    words
}

impl Packing {
    /// Returns the names of the codes, the scales, the zero points and the columns' groups, after
    /// their module's.
    pub fn names(self) -> [&'static str; 4] {
        match self {
            Self::Rows { .. } => {
                ["weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"]
            }
            Self::Gptq { .. } | Self::Awq => ["qweight", "scales", "qzeros", "g_idx"],
        }
    }

    /// Returns the shapes of the codes, the scales and the zero points.
    pub fn shapes(self, size: Size) -> [[usize; 2]; 3] {
        let Size { rows, columns, groups, .. } = size;
        let (row_words, column_words) = (size.words(rows), size.words(columns));
        match self {
            Self::Rows { .. } => [[rows, column_words], [rows, groups], [row_words, groups]],
            Self::Gptq { .. } => [[column_words, rows], [groups, rows], [groups, row_words]],
            Self::Awq => [[columns, row_words], [groups, rows], [groups, row_words]],
        }
    }

    pub fn is_by_row(self) -> bool {
        matches!(self, Self::Rows { .. })
    }

    /// Returns a group's zero point, given all of them.
    pub fn zero_point(self, size: Size, words: &[[u8; 4]], row: usize, group: usize) -> u8 {
        let (word, field) = (row * size.bits / 32, row % (32 / size.bits));
        let at = if self.is_by_row() {
            word * size.groups + group
        } else {
            group * size.words(size.rows) + word
        };
        let (mut word, mask) = (u32::from_le_bytes(words[at]), (1 << size.bits) - 1);
        // GPTQModel lowers whole words, so a zero point of zero has borrowed from its neighbour.
        if let Self::Gptq { has_lowered_zeros: true } = self {
            word = word.wrapping_add(u32::MAX / mask);
        }
        let field = if let Self::Awq = self { AWQ_FIELDS[field] } else { field };
        (word >> (field * size.bits) & mask) as u8
    }

    /// Returns the codes of some rows as [`Packing::Rows`] has them. In that packing `codes` must
    /// be just those rows, and in the others the whole matrix.
    pub fn by_row(self, size: Size, codes: Vec<u8>, rows: &Range<usize>) -> Vec<u8> {
        if self.is_by_row() {
            return codes;
        }
        let (words, length) = (codes.as_chunks::<4>().0, size.words(size.columns));
        let mut out = vec![[0; 4]; rows.len() * length];
        for first in rows.clone().step_by(BAND_ROWS) {
            let band = first..rows.end.min(first + BAND_ROWS);
            for at in 0..length {
                let mut put = |row: usize, word| out[(row - rows.start) * length + at] = word;
                if let Self::Gptq { .. } = self {
                    band.clone().for_each(|row| put(row, words[at * size.rows + row]));
                    continue;
                }
                for eighth in band.start / 8..band.end.div_ceil(8) {
                    let word =
                        |column| words.get((8 * at + column) * size.words(size.rows) + eighth);
                    let word = |column| word(column).map_or(0, |word| u32::from_le_bytes(*word));
                    let fields = transpose_nibbles(std::array::from_fn(word));
                    for (row, field) in
                        (8 * eighth..).zip(AWQ_FIELDS).filter(|it| band.contains(&it.0))
                    {
                        put(row, fields[field].to_le_bytes());
                    }
                }
            }
        }
        out.into_flattened()
    }
}

/// Unpacks bytes of two codes each, of which the first is in the low half.
#[inline(always)]
pub(super) fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    for (four, eight) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        // Each round moves the upper half of every run of codes up.
        let mut word = u64::from(u32::from_le_bytes(*four));
        word = (word | word << 16) & 0x0000_ffff_0000_ffff;
        word = (word | word << 8) & 0x00ff_00ff_00ff_00ff;
        *eight = ((word | word << 4) & 0x0f0f_0f0f_0f0f_0f0f).to_le_bytes();
    }
}
