//! The rows that one step runs, and where each belongs in its sequence.

use crate::error::{Error, Result, check_index, check_shape};
use crate::{DeltaShape, Recurrence};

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
    pub(crate) fn end_for(&self, position: usize) -> usize {
        self.attended_length.unwrap_or(position + 1)
    }
}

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
}

/// What a page of a cache holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageLayout {
    /// The keys and values of [`PAGE_TOKENS`] positions.
    Attention(AttentionShape),
    /// One recurrent state.
    Recurrent(DeltaShape),
}

impl PageLayout {
    pub(crate) fn attention(self) -> Result<AttentionShape> {
        let Self::Attention(shape) = self else {
            return Err(Error::Device("the cache has no keys".into()));
        };
        Ok(shape)
    }

    pub(crate) fn recurrent(self) -> Result<DeltaShape> {
        let Self::Recurrent(shape) = self else {
            return Err(Error::Device("the cache has no recurrent state".into()));
        };
        Ok(shape)
    }
}

/// The type of the numbers in a cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F16,
    F32,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// What a page of a cache holds, and how its numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PageFormat {
    pub layout: PageLayout,
    pub element: Element,
}

impl PageFormat {
    /// Returns the format that stores keys and values as f16.
    pub fn attention(shape: AttentionShape) -> Self {
        Self { layout: PageLayout::Attention(shape), element: Element::F16 }
    }

    /// Returns the format that stores a recurrent state as f32.
    pub fn recurrent(shape: DeltaShape) -> Self {
        Self { layout: PageLayout::Recurrent(shape), element: Element::F32 }
    }

    /// Returns the layout, if there are kernels for it with these elements.
    pub(crate) fn checked(self) -> Result<PageLayout> {
        match (self.layout, self.element) {
            (PageLayout::Attention(_), Element::F16) | (PageLayout::Recurrent(_), Element::F32) => {
                Ok(self.layout)
            }
            _ => Err(Error::Device(format!("no kernel reads a cache of {self:?}"))),
        }
    }
}

/// A step's segments, each with pages for all its rows.
#[derive(Default)]
pub(crate) struct Positions {
    pub segments: Vec<Segment>,
    pub rows: Vec<(usize, usize)>,
    highest_page: Option<u32>,
}

impl Positions {
    pub fn set(&mut self, segments: &[Segment]) -> Result<()> {
        for segment in segments {
            let last = (segment.first_position + segment.rows).saturating_sub(1);
            let last = last.max(segment.end_for(last).wrapping_sub(1));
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

    pub fn check_rows(&self, operation: &'static str, rows: usize) -> Result<()> {
        check_shape(operation, "rows", self.rows.len(), rows)
    }

    /// Checks that `qkv` and a cache of `pages` pages fit the batch. The rows hold either all of
    /// this shape or only the `needed_width` columns that the operation reads.
    pub fn check_attention(
        &self,
        operation: &'static str,
        (rows, width): (usize, usize),
        (shape, needed): (&AttentionShape, usize),
        pages: usize,
    ) -> Result<()> {
        self.check_rows(operation, rows)?;
        check_shape(
            operation,
            "width",
            if width == needed { width } else { shape.qkv_width() },
            width,
        )?;
        self.highest_page
            .map_or(Ok(()), |page| check_index(operation, "page", page as usize, pages))
    }
}
