//! What one step runs: stretches of sequences, and the attention that they get.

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

/// Rotary positions that turn element `i` of a head together with element `i + head_width / 2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f32,
}

/// A row holds all query heads, then all key heads, then all value heads.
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
}
