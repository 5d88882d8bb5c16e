//! The codes of llama.cpp's IQ1, IQ2 and IQ3 types, where an index picks four or eight weights from
//! a grid.
//!
//! An entry gives each weight's magnitude as a code of three bits, and a sign adds the fourth. A run
//! is eight weights, which is two groups. A block stores:
//!
//! - the low byte of each index, in one word or two;
//! - a word of signs, unless the signs are extra bits. Weight `i` of run `r` has the bit `r` of byte
//!   `i` if `i` is below 4, and otherwise the bit `r + 4` of byte `i - 4`;
//! - extra bits: the rest of each index, any signs, and then four bits for each span's multiplier.

use crate::block::BLOCK;

/// `tests/fixtures/make_ggml_types.py` takes these from llama.cpp's `gguf` package. An entry is 16
/// bits, which give the rank of each of its weights among the grid's magnitudes.
const RANKS: &[[u8; 2]] = include_bytes!("grids.bin").as_chunks().0;

/// The entries of all grids. Each byte has the code of one column of a group in its low half, and in
/// an entry of eight weights, that of the next group in its high half.
pub(crate) static GRID_ENTRIES: [u32; RANKS.len()] = {
    let (mut entries, mut index) = ([0; RANKS.len()], 0);
    while index < RANKS.len() {
        let weights = Grid::entry_weights(index);
        let (ranks, bits, mut at) = (u16::from_le_bytes(RANKS[index]) as u32, 16 / weights, 0);
        while at < weights {
            entries[index] |=
                (ranks >> (at * bits) & ((1 << bits) - 1)) << (at % 4 * 8 + at / 4 * 4);
            at += 1;
        }
        index += 1;
    }
    entries
};

/// In IQ1, a weight is -1, 0 or 1, and its "sign" moves it up or down by an eighth.
pub(super) const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
pub(super) const IQ2_LEVELS: [i8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0];
pub(super) const IQ3_XXS_LEVELS: [i8; 16] =
    [2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31];
pub(super) const IQ3_S_LEVELS: [i8; 16] =
    [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

#[derive(Clone, Copy)]
pub(crate) enum Signs {
    /// Each weight has its own.
    Own,
    /// Each run has an even number of negative weights, which leaves room for the first four extra
    /// bits. Each flips the last sign of one run, and so is the parity of that run.
    Even,
    /// Each run has one, among the extra bits.
    ByRun,
    /// The block has one, among the extra bits.
    ByBlock,
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// The place of its first entry in [`GRID_ENTRIES`].
    pub first: usize,
    /// The indices of a block: four or eight.
    pub indices: usize,
    /// The bits of an index beyond its low byte.
    pub high_bits: usize,
    pub signs: Signs,
    /// The bytes that hold those of a block's extra bits that its signs do not.
    pub extra_bytes: usize,
    /// The power of two that a level counts.
    pub unit: f32,
}

pub(super) const IQ2_XXS: Grid =
    Grid { first: 0, indices: 4, high_bits: 0, signs: Signs::Even, extra_bytes: 0, unit: 0.125 };
pub(super) const IQ2_XS: Grid = Grid { high_bits: 1, extra_bytes: 1, ..IQ2_XXS.next() };
pub(super) const IQ2_S: Grid =
    Grid { high_bits: 2, signs: Signs::Own, extra_bytes: 2, ..IQ2_XS.next() };
pub(super) const IQ3_XXS: Grid =
    Grid { first: IQ2_S.next().first, indices: 8, unit: 0.5, ..IQ2_XXS };
pub(super) const IQ3_S: Grid =
    Grid { high_bits: 1, signs: Signs::Own, extra_bytes: 2, unit: 1.0, ..IQ3_XXS.next() };
pub(super) const IQ1_S: Grid =
    Grid { indices: 4, high_bits: 3, signs: Signs::ByBlock, unit: 0.125, ..IQ3_S.next() };
pub(super) const IQ1_M: Grid = Grid { signs: Signs::ByRun, extra_bytes: 3, ..IQ1_S };

/// The runs of a block.
const RUNS: usize = BLOCK / 8;

impl Grid {
    /// Returns the number of weights in this one of [`GRID_ENTRIES`].
    pub const fn entry_weights(index: usize) -> u32 {
        if index >= IQ3_XXS.first && index < IQ1_S.first { 4 } else { 8 }
    }

    const fn next(self) -> Self {
        Self { first: self.first + self.entries(), ..self }
    }

    #[inline(always)]
    pub const fn entries(self) -> usize {
        256 << self.high_bits
    }

    #[inline(always)]
    pub const fn words(self) -> usize {
        self.indices / 4 + matches!(self.signs, Signs::Own | Signs::Even) as usize
    }

    /// Returns the number of extra bits that the signs hold.
    #[inline(always)]
    pub const fn hidden_bits(self) -> usize {
        if matches!(self.signs, Signs::Even) { RUNS } else { 0 }
    }

    /// Returns the place of the first sign among the extra bits.
    #[inline(always)]
    pub const fn signs_at(self) -> usize {
        self.indices * self.high_bits
    }

    /// Returns the place of the first multiplier among the extra bits.
    #[inline(always)]
    pub const fn multipliers_at(self) -> usize {
        self.signs_at()
            + match self.signs {
                Signs::Own | Signs::Even => 0,
                Signs::ByRun => RUNS,
                Signs::ByBlock => 1,
            }
    }

    /// Packs one block into `words` and `bytes`. `signs` has a byte for each run.
    #[inline(always)]
    pub(super) fn pack(
        self,
        indices: &[u16],
        signs: &[u8; RUNS],
        multipliers: &[i8],
        words: &mut [[u8; 4]],
        bytes: &mut [u8],
    ) {
        let (mut extra, mut word) = (0, 0);
        for (at, &index) in indices.iter().enumerate() {
            words[at / 4][at % 4] = index as u8;
            extra |= (u32::from(index >> 8) % (1 << self.high_bits)) << (at * self.high_bits);
        }
        for (span, multiplier) in multipliers.iter().enumerate() {
            extra |=
                u32::from(multiplier.cast_unsigned() & 0xf) << (self.multipliers_at() + 4 * span);
        }
        for (run, &signs) in signs.iter().enumerate() {
            let mut signs = u32::from(signs);
            match self.signs {
                Signs::Own => {}
                Signs::Even => signs ^= ((signs.count_ones() ^ extra >> run) & 1) << 7,
                Signs::ByRun => extra |= (signs & 1) << (self.signs_at() + run),
                Signs::ByBlock => extra |= (signs & u32::from(run == 0)) << self.signs_at(),
            }
            // The product spreads four bits over four bytes.
            let spread = |four: u32| (four * 0x0020_4081) & 0x0101_0101;
            word |= (spread(signs & 0xf) | spread(signs >> 4) << 4) << run;
        }
        if let Some(out) = words.get_mut(self.indices / 4) {
            *out = word.to_le_bytes();
        }
        bytes.copy_from_slice(&(extra >> self.hidden_bits()).to_le_bytes()[..self.extra_bytes]);
    }

    /// Returns a packed block's codes, and its multipliers with the first in the lowest four bits.
    #[inline(always)]
    pub(super) fn unpack(self, words: &[[u8; 4]], bytes: &[u8]) -> ([u8; BLOCK], u32) {
        let mut extra = bytes.iter().rfold(0, |extra, &byte| extra << 8 | u32::from(byte));
        let mut signs = words.get(self.indices / 4).map_or(0, |word| u32::from_le_bytes(*word));
        match self.signs {
            Signs::Own => {}
            Signs::Even => {
                let parities = [16, 8, 4].iter().fold(signs, |bits, by| bits ^ bits << by) >> 28;
                (signs, extra) = (signs ^ parities << 28, extra << RUNS | parities);
            }
            Signs::ByRun => signs = (extra >> self.signs_at() & 0xf) * 0x1111_1111,
            Signs::ByBlock => signs = (extra >> self.signs_at() & 1) * u32::MAX,
        }
        let groups: [u32; 8] = std::array::from_fn(|group| {
            let (at, half) = if self.indices == 8 { (group, 0) } else { (group / 2, group % 2) };
            let high = (extra >> (at * self.high_bits)) as usize % (1 << self.high_bits);
            let entry = GRID_ENTRIES[self.first + (high << 8 | usize::from(words[at / 4][at % 4]))];
            let own = signs >> (group / 2 + group % 2 * 4) & 0x0101_0101;
            entry >> (4 * half) & 0x0707_0707 | own << 3
        });
        (bytemuck::cast(groups), extra >> self.multipliers_at())
    }
}
