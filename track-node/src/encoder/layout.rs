//! Which row of a tile is which patch, and what each row attends to.
//!
//! The patches come window by window, and the registers after them. A window is whole pages of the
//! cache, so to attend within one is to list its pages and those of the registers.

use std::ops::Range;

use trackyard_generation::Tile;
use trackyard_kernels::{PAGE_TOKENS, Segment};
use trackyard_model::EncoderSpec;

pub(super) struct Layout {
    /// As in [`EncoderSpec`].
    patch_side: usize,
    tile_side: usize,
    window_side: usize,
    merged_side: usize,
    pub patches: usize,
    pub registers: usize,
}

fn pages(positions: Range<usize>) -> Range<u32> {
    (positions.start / PAGE_TOKENS) as u32..positions.end.div_ceil(PAGE_TOKENS) as u32
}

impl Layout {
    pub fn of(spec: &EncoderSpec) -> Self {
        let &EncoderSpec { patch_side, tile_side, window_side, merged_side, .. } = spec;
        let (patches, registers) = (tile_side.pow(2), spec.register_count());
        Self { patch_side, tile_side, window_side, merged_side, patches, registers }
    }

    pub fn rows(&self) -> usize {
        self.patches + self.registers
    }

    pub fn windows(&self) -> usize {
        (self.tile_side / self.window_side).pow(2)
    }

    /// How far down and how far right a row's patch is.
    fn place(&self, row: usize) -> (usize, usize) {
        let (side, across) = (self.window_side, self.tile_side / self.window_side);
        let (window, within) = (row / side.pow(2), row % side.pow(2));
        (window / across * side + within / side, window % across * side + within % side)
    }

    /// Counted along the tile's lines.
    pub fn patch(&self, row: usize) -> usize {
        let (down, right) = self.place(row);
        down * self.tile_side + right
    }

    /// Its place among the patches when they are in order of their tokens.
    pub fn merged_place(&self, row: usize) -> usize {
        let ((down, right), side) = (self.place(row), self.merged_side);
        let token = down / side * (self.tile_side / side) + right / side;
        (token * side + down % side) * side + right % side
    }

    /// For each row, its patch's inputs; and how many those are.
    pub fn pixels(&self, tile: &Tile, rows: Range<usize>) -> (Vec<f32>, usize) {
        let (side, pixels) = (self.patch_side, tile.pixels.as_chunks::<3>().0);
        let mut values = Vec::with_capacity(rows.len() * 3 * side * side);
        for (down, right) in rows.map(|row| self.place(row)) {
            for (colour, (factor, offset)) in tile.levels.into_iter().enumerate() {
                for line in down * side..(down + 1) * side {
                    let pixels = &pixels[(line * self.tile_side + right) * side..][..side];
                    values.extend(pixels.iter().map(|it| f32::from(it[colour]) * factor + offset));
                }
            }
        }
        (values, 3 * side * side)
    }

    pub fn global(&self, rows: Range<usize>) -> Segment {
        let pages = pages(0..self.rows()).collect();
        Segment {
            attended_length: Some(self.rows()),
            ..Segment::new(rows.start, rows.len(), pages)
        }
    }

    /// For patches, a segment for each window that they are in. The registers are in every one.
    pub fn windowed(&self, rows: Range<usize>) -> Vec<Segment> {
        let size = self.window_side.pow(2);
        let segment = |own: Range<usize>| {
            let count = match rows.start < self.patches {
                true => rows.end.min(own.end).saturating_sub(rows.start.max(own.start)),
                false => self.registers,
            };
            let pages = || pages(own).chain(pages(self.patches..self.rows())).collect();
            let attended_length = Some(size + self.registers);
            (count > 0).then(|| Segment { attended_length, ..Segment::new(0, count, pages()) })
        };
        (0..self.windows())
            .filter_map(|window| segment(window * size..(window + 1) * size))
            .collect()
    }
}
