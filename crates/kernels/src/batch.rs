//! What one step runs: stretches of sequences, and the attention that they get.

use crate::error::{Result, check_index, check_shape};

/// Positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 16;

/// One row entering the model.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Token(u32),
    /// Takes the place of a token's row in the embedding table.
    Embedding(&'a [f32]),
}

/// Consecutive positions of one sequence. A batch's rows are its segments' rows, in order.
#[derive(Clone, Debug)]
pub struct Segment {
    pub first_position: usize,
    pub rows: usize,
    /// The sequence's cache pages, from position 0 to the segment's end.
    pub pages: Vec<u32>,
    pub adapter: Option<u32>,
}

/// Rotary positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f32,
    /// Whether an element turns with its neighbour, or with its like in the head's other half.
    pub adjacent: bool,
}

impl Rope {
    /// In f32, as the models were trained.
    pub(crate) fn frequencies(self, pairs: usize) -> Vec<f32> {
        (0..pairs).map(|pair| 1.0 / libm::powf(self.theta, pair as f32 / pairs as f32)).collect()
    }
}

/// A row holds all query heads, then all key heads, then all value heads. A layer that reads
/// the cache of another has only the queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

impl AttentionShape {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_width
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_width
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

/// A step's segments, each with pages for all its rows.
#[derive(Default)]
pub(crate) struct Positions {
    pub segments: Vec<Segment>,
    /// For each row, its segment and its position.
    pub rows: Vec<(usize, usize)>,
    highest_page: Option<u32>,
}

impl Positions {
    pub fn set(&mut self, segments: &[Segment]) -> Result<()> {
        for segment in segments {
            let last = (segment.first_position + segment.rows).saturating_sub(1);
            check_index("set_batch", "position", last, segment.pages.len() * PAGE_TOKENS)?;
        }
        self.segments = segments.to_vec();
        self.highest_page = segments.iter().flat_map(|segment| &segment.pages).copied().max();
        self.rows.clear();
        for (index, &Segment { first_position, rows, .. }) in segments.iter().enumerate() {
            self.rows.extend((first_position..first_position + rows).map(|at| (index, at)));
        }
        Ok(())
    }

    pub fn check_rows(
        &self,
        operation: &'static str,
        (rows, width): (usize, usize),
        shape: &AttentionShape,
    ) -> Result<()> {
        check_shape(operation, "rows", self.rows.len(), rows)?;
        let only_queries = width == shape.query_width();
        check_shape(operation, "width", if only_queries { width } else { shape.qkv_width() }, width)
    }

    pub fn check_pages(&self, operation: &'static str, pages: usize) -> Result<()> {
        self.highest_page
            .map_or(Ok(()), |page| check_index(operation, "page", page as usize, pages))
    }
}
