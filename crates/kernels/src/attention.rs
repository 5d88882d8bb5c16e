//! The shape of an attention layer.

use crate::batch::Positions;
use crate::error::{Result, check_shape};
use crate::row_ops::RowsShape;
use crate::sparse::RowsLayout;

/// The shape of an attention layer.
///
/// A `qkv` row holds all query heads, then all key heads, then all value heads. It may also hold
/// only the queries, or only the keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// The factor that multiplies the scores before the softmax.
    pub scale: f32,
    /// The latent's width, for multi-head latent attention (MLA). There is then one key head and no
    /// value head: the value is this many of the key's first columns.
    pub latent_width: Option<usize>,
}

impl AttentionShape {
    pub const fn new(heads: usize, kv_heads: usize, head_width: usize, scale: f32) -> Self {
        Self { heads, kv_heads, head_width, scale, latent_width: None }
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_width
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_width
    }

    /// Returns the width of one head's values.
    pub fn value_width(&self) -> usize {
        self.latent_width.unwrap_or(self.head_width)
    }

    /// Returns the number of values that the KV cache keeps for one position.
    pub fn cached_width(&self) -> usize {
        self.kv_width() * if self.latent_width.is_some() { 1 } else { 2 }
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + self.cached_width()
    }

    /// Returns the layout in which a row has each KV head's key, and then each one's value.
    pub(crate) fn rows_layout(&self) -> RowsLayout {
        let parts = self.cached_width() / self.head_width;
        RowsLayout { parts, part_width: self.head_width, ratio: 1 }
    }

    /// Checks that `qkv` and a cache of `pages` pages fit the batch. The rows hold either all of
    /// this shape or only the `needed_width` columns that the operation reads.
    pub(crate) fn check(
        &self,
        operation: &'static str,
        batch: &Positions,
        qkv: RowsShape,
        needed_width: usize,
        pages: usize,
    ) -> Result<()> {
        batch.check_rows(operation, qkv.count)?;
        let width = if qkv.width == needed_width { needed_width } else { self.qkv_width() };
        check_shape(operation, "width", width, qkv.width)?;
        batch.check_pages(operation, pages)
    }
}
