//! Describes a weight format to `readers.cuh`, as the macros that it is compiled with.

use super::compile::Constants;
use crate::WeightFormat;
use crate::affine::{Codes, FP4_LEVELS, GRID_ENTRIES, Grid, Levels, Scales};
use crate::format::{BLOCK, PANEL_ROWS};

/// What a code stands for, numbered as in `readers.cuh`.
enum LevelKind {
    Floats,
    Unsigned,
    Centered,
    Signed,
    Table,
    PaletteTable,
    Astc,
}

/// The kinds of scale that only formats without a [`Scales`] have. Their numbers follow its own.
enum OtherScales {
    Exponent = Scales::Odd as isize + 1,
    PaletteMultiplier,
    One,
}

/// Returns the number by which kernels tell a format from the others. It is never zero.
pub(super) fn format_id(format: WeightFormat) -> usize {
    1 + WeightFormat::every().position(|other| other == format).unwrap_or_default()
}

fn grid_of(format: WeightFormat) -> Option<Grid> {
    let WeightFormat::Affine(format) = format else { return None };
    let Codes::Indices(grid) = format.layout().codes else { return None };
    Some(grid)
}

/// Returns the entries of a format's grid, which are none if it has no grid.
pub(super) fn grid_entries(format: WeightFormat) -> &'static [u32] {
    grid_of(format).map_or(&[], |grid| &GRID_ENTRIES[grid.first..][..grid.entries()])
}

/// The blocks of a panel that share factors, or else a single block.
pub(super) struct SuperBlockSize {
    pub blocks: usize,
    pub bytes: usize,
}

impl SuperBlockSize {
    pub fn of(format: WeightFormat) -> Self {
        let WeightFormat::Affine(affine) = format else {
            return Self { blocks: 1, bytes: format.block_bytes() };
        };
        Self { blocks: affine.layout().blocks(), bytes: PANEL_ROWS * affine.super_block_bytes() }
    }
}

/// Returns a format's kind of levels, with its table, and the number of its kind of scales.
fn coding(format: WeightFormat) -> (LevelKind, [i8; 16], usize) {
    let plain = |levels, scales| (levels, [0; 16], scales);
    match format {
        WeightFormat::Bf16 => plain(LevelKind::Floats, OtherScales::One as usize),
        WeightFormat::Q8 => plain(LevelKind::Signed, Scales::F16 as usize),
        WeightFormat::Q4 => plain(LevelKind::Centered, Scales::F16 as usize),
        WeightFormat::Mxfp4 => (LevelKind::Table, FP4_LEVELS, OtherScales::Exponent as usize),
        WeightFormat::Astc => plain(LevelKind::Astc, OtherScales::One as usize),
        WeightFormat::Palette2 | WeightFormat::Palette3 | WeightFormat::Palette4 => {
            plain(LevelKind::PaletteTable, OtherScales::PaletteMultiplier as usize)
        }
        WeightFormat::Affine(affine) => {
            let scales = affine.layout().scales as usize;
            match affine.layout().levels {
                Levels::Unsigned => plain(LevelKind::Unsigned, scales),
                Levels::Centered => plain(LevelKind::Centered, scales),
                Levels::Signed => plain(LevelKind::Signed, scales),
                Levels::Table(table) => (LevelKind::Table, *table, scales),
            }
        }
    }
}

pub(super) fn constants(format: WeightFormat) -> Constants {
    let words = format.code_bits();
    // These are where a super-block's three parts start, and a block's share of the second.
    let ([factors_at, bytes_at, words_at], block_bytes) = match format {
        WeightFormat::Affine(affine) => {
            let [factors, bytes, _] = affine.layout().parts();
            ([0, factors, factors + bytes], affine.layout().block_bytes())
        }
        _ => ([4 * words, 4 * words, 0], 0),
    };
    let ((levels, table, scales), size) = (coding(format), SuperBlockSize::of(format));
    let table = bytemuck::cast::<_, [u32; 4]>(table).map(|word| word as usize);
    let of_grid = |get: fn(Grid) -> usize| grid_of(format).map_or(0, get);
    let mut constants = vec![
        ("FORMAT", format_id(format)),
        ("LEVELS", levels as usize),
        ("SCALES", scales),
        ("SPANS", BLOCK.div_ceil(format.span())),
        ("HEADER_BYTES", format.header_bytes()),
        ("SUPER_BLOCKS", size.blocks),
        ("SUPER_BYTES", size.bytes),
        ("FACTORS_AT", PANEL_ROWS * factors_at),
        ("BYTES_AT", PANEL_ROWS * bytes_at),
        ("WORDS_AT", PANEL_ROWS * words_at),
        ("BLOCK_BYTES", block_bytes),
        ("BLOCK_WORDS", words),
        ("INDICES", of_grid(|grid| grid.indices)),
        ("HIGH_BITS", of_grid(|grid| grid.high_bits)),
        ("SIGNS", of_grid(|grid| grid.signs as usize)),
        ("MULTIPLIERS_AT", of_grid(Grid::multipliers_at)),
        ("UNIT_BITS", of_grid(|grid| grid.unit.to_bits() as usize)),
    ];
    constants.extend(["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"].into_iter().zip(table));
    constants
}
