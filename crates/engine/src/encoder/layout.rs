//! Which row of a tile is which patch, and what each row attends to.
//!
//! The patches come window by window, and the registers after them. A window is whole pages of the
//! cache, so to attend within one is to list its pages and those of the registers.

use std::ops::Range;

use trackyard_generation::Tile;
use trackyard_kernels::{PAGE_TOKENS, Segment};
use trackyard_model::EncoderSpec;

pub(super) struct TileLayout {
    /// The four sides mean what they do in [`EncoderSpec`].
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

impl TileLayout {
    pub fn of(spec: &EncoderSpec) -> Self {
        let &EncoderSpec { patch_side, tile_side, window_side, merged_side, .. } = spec;
        let (patches, registers) = (tile_side.pow(2), spec.register_count());
        Self { patch_side, tile_side, window_side, merged_side, patches, registers }
    }

    pub fn rows(&self) -> usize {
        self.patches + self.registers
    }

    fn windows(&self) -> usize {
        (self.tile_side / self.window_side).pow(2)
    }

    /// Returns how far down and how far right a row's patch is.
    fn place(&self, row: usize) -> (usize, usize) {
        let (side, across) = (self.window_side, self.tile_side / self.window_side);
        let (window, within) = (row / side.pow(2), row % side.pow(2));
        (window / across * side + within / side, window % across * side + within % side)
    }

    /// Returns the index of a row's patch, counted along the tile's lines.
    pub fn patch(&self, row: usize) -> usize {
        let (down, right) = self.place(row);
        down * self.tile_side + right
    }

    /// Returns a row's place among the patches when they are in the order of their tokens.
    pub fn merged_place(&self, row: usize) -> usize {
        let ((down, right), side) = (self.place(row), self.merged_side);
        let token = down / side * (self.tile_side / side) + right / side;
        (token * side + down % side) * side + right % side
    }

    /// Returns the encoder's inputs for the patches of these rows, one patch after the other.
    pub fn pixels(&self, tile: &Tile, rows: Range<usize>) -> Vec<f32> {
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
        values
    }

    /// Returns the segment in which these rows attend to the whole tile.
    pub fn global(&self, rows: Range<usize>) -> Segment {
        let pages = pages(0..self.rows()).collect();
        Segment {
            attended_length: Some(self.rows()),
            ..Segment::new(rows.start, rows.len(), pages)
        }
    }

    /// Returns a segment for each window that these rows are in. Registers are in every window.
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
