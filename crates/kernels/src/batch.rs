//! The rows that one step runs, and where each belongs in its sequence.

use crate::error::{Result, check_index, check_shape};

/// The number of positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

/// One row entering the model.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Token(u32),
    /// An embedding that takes the place of a token's row in the embedding table.
    Embedding(&'a [f32]),
}

/// Consecutive positions of one sequence. A batch's rows are its segments' rows, in order.
#[derive(Clone, Debug)]
pub struct Segment {
    pub first_position: usize,
    pub rows: usize,
    /// The sequence's cache pages, from position 0 to the segment's end.
    pub pages: Vec<u32>,
    /// The saved states to read and write. Only recurrent layers use them.
    pub recurrence: Recurrence,
    /// If this is set, attention is not causal: every row attends to this many positions, instead
    /// of to the positions up to its own.
    pub attended_length: Option<usize>,
}

impl Segment {
    pub fn new(first_position: usize, rows: usize, pages: Vec<u32>) -> Self {
        Self {
            first_position,
            rows,
            pages,
            recurrence: Recurrence::default(),
            attended_length: None,
        }
    }

    /// Returns the end of the range of positions that `position` attends to.
    pub(crate) fn attended_end(&self, position: usize) -> usize {
        self.attended_length.unwrap_or(position + 1)
    }
}

/// A page of a recurrent cache, and the number of positions that its state has taken in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SavedState {
    pub page: u32,
    pub position: usize,
}

/// Where a segment's state comes from, and where it goes.
#[derive(Clone, Debug, Default)]
pub struct Recurrence {
    /// The state to start from. At position 0 its page is not read.
    pub start: SavedState,
    /// The states to save, in order of position. Only the last may go to the page of `start`.
    pub saves: Vec<SavedState>,
}

/// Where one row of a batch belongs.
#[derive(Clone, Copy)]
pub(crate) struct RowPosition {
    /// The index of the row's segment.
    pub segment: usize,
    pub position: usize,
}

/// A step's segments, each with pages for all its rows.
#[derive(Default)]
pub(crate) struct Positions {
    pub segments: Vec<Segment>,
    pub rows: Vec<RowPosition>,
    highest_page: Option<u32>,
}

impl Positions {
    pub fn set(&mut self, segments: &[Segment]) -> Result<()> {
        for segment in segments {
            let last = (segment.first_position + segment.rows).saturating_sub(1);
            let last = last.max(segment.attended_end(last).wrapping_sub(1));
            check_index("set_batch", "position", last, segment.pages.len() * PAGE_TOKENS)?;
        }
        self.segments = segments.to_vec();
        self.highest_page = segments.iter().flat_map(|segment| &segment.pages).copied().max();
        self.rows.clear();
        for (segment, &Segment { first_position, rows, .. }) in segments.iter().enumerate() {
            let positions = first_position..first_position + rows;
            self.rows.extend(positions.map(|position| RowPosition { segment, position }));
        }
        Ok(())
    }

    pub fn check_rows(&self, operation: &'static str, rows: usize) -> Result<()> {
        check_shape(operation, "rows", self.rows.len(), rows)
    }

    /// Checks that every page of every segment is within a cache of `pages` pages.
    pub fn check_pages(&self, operation: &'static str, pages: usize) -> Result<()> {
        self.highest_page
            .map_or(Ok(()), |page| check_index(operation, "page", page as usize, pages))
    }
}
