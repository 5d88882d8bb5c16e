//! Sparse attention, and the caches of rows that it and its indexer read.
//!
//! A sequence's positions form groups of `ratio`. An indexer has a key for each whole group, and
//! picks the groups with the best scores. A query then attends to its most recent positions, and
//! to either the positions or the summary of each picked group.

use std::ops::Range;

use crate::batch::{PAGE_TOKENS, Positions};
use crate::device::Backend;
use crate::error::{Error, Result, check_index, check_shape};
use crate::row_ops::RowsShape;

/// The parts of a cached row are padded with zeros to a multiple of this many values.
const PART_ALIGNMENT: usize = 16;
/// The most scores that an indexer holds at a time. It takes fewer rows at once in a long context.
const MAX_SCORES: usize = 1 << 22;

/// A cache with one row for each group of `ratio` positions.
///
/// A row is in the page of its group's last position, so a page depends on no later token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowsLayout {
    /// The number of equal parts in a row, such as the keys and the values of each head.
    pub parts: usize,
    pub part_width: usize,
    pub ratio: usize,
}

impl RowsLayout {
    pub fn width(self) -> usize {
        self.parts * self.part_width
    }

    pub(crate) fn part_stride(self) -> usize {
        self.part_width.next_multiple_of(PART_ALIGNMENT)
    }

    fn page_rows(self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio)
    }

    pub(crate) fn page_elements(self) -> usize {
        self.page_rows() * self.parts * self.part_stride()
    }

    /// Returns the index in the whole cache of a group's row. `pages` are its sequence's.
    #[inline(always)]
    pub(crate) fn row_of(self, pages: &[u32], group: usize) -> usize {
        let last = (group + 1) * self.ratio - 1;
        pages[last / PAGE_TOKENS] as usize * self.page_rows() + last % PAGE_TOKENS / self.ratio
    }

    /// Checks that the last columns of `rows` can be appended to a cache of `pages` pages.
    pub(crate) fn check_append(
        self,
        batch: &Positions,
        rows: RowsShape,
        pages: usize,
    ) -> Result<()> {
        batch.check_rows("append", rows.count)?;
        check_index("append", "column", self.width() - 1, rows.width)?;
        batch.check_pages("append", pages)
    }

    /// Checks an indexer's inputs, and returns its number of heads.
    pub(crate) fn check_pick(
        self,
        batch: &Positions,
        queries: RowsShape,
        weights: Option<RowsShape>,
        pages: usize,
    ) -> Result<usize> {
        let heads = (queries.width / self.part_width).max(1);
        batch.check_rows("pick", queries.count)?;
        check_shape("pick", "parts", 1, self.parts)?;
        check_shape("pick", "width", heads * self.part_width, queries.width)?;
        if let Some(weights) = weights {
            batch.check_rows("pick", weights.count)?;
            check_shape("pick", "weights", heads, weights.width)?;
        }
        batch.check_pages("pick", pages).map(|()| heads)
    }

    /// Returns the most groups that a row of the batch can pick from, and the number of rows whose
    /// scores are held at a time.
    pub(crate) fn score_band(self, batch: &Positions) -> (usize, usize) {
        let ends = batch.segments.iter().map(|segment| segment.first_position + segment.rows);
        // A power of two keeps a GPU's launches the same from one step to the next.
        let groups = (ends.max().unwrap_or(0) / self.ratio).next_power_of_two();
        (groups, (MAX_SCORES / groups).min(batch.rows.len()).max(1))
    }
}

/// A cache, with the batch that has its pages.
pub struct Paged<'a, D: Backend> {
    pub cache: &'a D::Cache,
    pub batch: &'a D::Batch,
}

/// How a row's result is made of the cached rows up to its own. Each column is made by itself.
#[derive(Clone, Copy, Debug)]
pub enum Filter<V> {
    /// The mean of the last `ratio` rows, at the end of each group.
    Mean { ratio: usize },
    /// A sum weighted by a softmax, at the end of each group. A cached row has its values and then
    /// its logits, and `biases` has a row of logits for each place in a group.
    ///
    /// Where groups overlap, values and logits have two parts each. The first counts for the next
    /// group, and the second for the row's own.
    Softmax { ratio: usize, overlaps: bool, biases: V },
    /// A convolution over every `dilation`-th row, with the oldest tap's weights first.
    Convolution { taps: usize, dilation: usize, weights: V },
}

impl<V> Filter<V> {
    /// Returns the number of positions for each result.
    pub fn ratio(&self) -> usize {
        match *self {
            Self::Mean { ratio } | Self::Softmax { ratio, .. } => ratio,
            Self::Convolution { .. } => 1,
        }
    }

    /// Returns the number of rows in a result, and the distance from one to the next.
    pub(crate) fn taps(&self) -> (usize, usize) {
        match *self {
            Self::Mean { ratio } => (ratio, 1),
            Self::Softmax { ratio, overlaps, .. } => (ratio << usize::from(overlaps), 1),
            Self::Convolution { taps, dilation, .. } => (taps, dilation),
        }
    }

    /// Returns the number of positions that the cache must keep, the current one included.
    pub fn window(&self) -> usize {
        let (taps, distance) = self.taps();
        (taps - 1) * distance + 1
    }

    /// Returns the layout of the cache from which this filter makes rows of `width`.
    pub fn layout(&self, width: usize) -> RowsLayout {
        let parts = match *self {
            Self::Softmax { overlaps, .. } => 2 << usize::from(overlaps),
            _ => 1,
        };
        RowsLayout { parts, part_width: width, ratio: 1 }
    }

    pub fn vector(&self) -> Option<&V> {
        match self {
            Self::Mean { .. } => None,
            Self::Softmax { biases: vector, .. } | Self::Convolution { weights: vector, .. } => {
                Some(vector)
            }
        }
    }

    /// Returns the same filter with its vector in another form.
    pub fn try_map<W, E>(&self, map: impl FnOnce(&V) -> Result<W, E>) -> Result<Filter<W>, E> {
        Ok(match *self {
            Self::Mean { ratio } => Filter::Mean { ratio },
            Self::Softmax { ratio, overlaps, ref biases } => {
                Filter::Softmax { ratio, overlaps, biases: map(biases)? }
            }
            Self::Convolution { taps, dilation, ref weights } => {
                Filter::Convolution { taps, dilation, weights: map(weights)? }
            }
        })
    }

    /// `length` is that of the filter's vector, if it has one.
    pub(crate) fn check(&self, layout: RowsLayout, length: Option<usize>) -> Result<()> {
        let (taps, width) = (self.taps().0, layout.part_width);
        check_index("filter", "tap", 0, taps)?;
        check_shape("filter", "parts", self.layout(width).parts, layout.parts)?;
        check_shape("filter", "ratio", 1, layout.ratio)?;
        check_shape("filter", "weights", taps * width, length.unwrap_or(taps * width))
    }
}

/// All that sparse attention reads beside its queries.
pub struct Sparse<'a, D: Backend> {
    /// The keys and values of each position.
    pub own: Paged<'a, D>,
    /// With a window, a query attends to that many last positions and to `summaries`. Without one,
    /// it attends to the positions of the picked groups and of its own unfinished one.
    pub window: Option<usize>,
    pub ratio: usize,
    /// A latent for each group, which stands for its positions.
    pub summaries: Option<Paged<'a, D>>,
    /// What [`crate::SparseOps::pick`] gave. Without this, every group counts as picked.
    pub picks: Option<&'a D::Rows>,
    pub sinks: Option<&'a D::Vector>,
}

/// Which rows each query of a [`Sparse`] attends to.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub window: Option<usize>,
    pub ratio: usize,
    pub most_picks: usize,
}

/// The rows that one query attends to: first those of the picked groups, then the recent ones.
pub(crate) struct Attended {
    pub picked_rows: usize,
    pub recent: Range<usize>,
}

impl Attended {
    pub fn len(&self) -> usize {
        self.picked_rows + self.recent.len()
    }
}

impl Pattern {
    /// Checks that the parts of a [`Sparse`] fit each other. `summaries` has their layout,
    /// positions and number of pages.
    pub fn of<D: Backend>(
        sparse: &Sparse<D>,
        own: (RowsLayout, &Positions),
        summaries: Option<(RowsLayout, &Positions, usize)>,
        picks: Option<RowsShape>,
    ) -> Result<Self> {
        let &Sparse { window, ratio, .. } = sparse;
        check_index("attend", "position", 0, ratio.min(window.unwrap_or(1)))?;
        if let Some(picks) = picks {
            own.1.check_rows("attend", picks.count)?;
            check_index("attend", "pick", 0, picks.width)?;
        }
        if let Some((layout, positions, pages)) = summaries {
            let spans = |batch: &Positions| -> Vec<_> {
                batch
                    .segments
                    .iter()
                    .map(|it| (it.first_position, it.rows, it.pages.len()))
                    .collect()
            };
            let fits = layout == RowsLayout { ratio, ..own.0 } && spans(positions) == spans(own.1);
            if !fits || window.is_none() {
                return Err(Error::Device("attend: the summaries do not fit the window".into()));
            }
            positions.check_pages("attend", pages)?;
        }
        let has_groups = window.is_none() || summaries.is_some();
        let most_picks = if has_groups { picks.map_or(usize::MAX, |it| it.width) } else { 0 };
        Ok(Self { window, ratio, most_picks })
    }

    pub fn at(self, position: usize) -> Attended {
        let end = position + 1;
        let groups = (end / self.ratio).min(self.most_picks);
        match self.window {
            Some(size) => Attended { picked_rows: groups, recent: end.saturating_sub(size)..end },
            None => {
                Attended { picked_rows: groups * self.ratio, recent: end - end % self.ratio..end }
            }
        }
    }
}
