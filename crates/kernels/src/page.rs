//! What a page of a KV cache or of a recurrent cache holds, and how it is stored.

use std::str::FromStr;

use crate::attention::AttentionShape;
use crate::error::{Error, Result};
use crate::recurrence::DeltaShape;
use crate::sparse::RowsLayout;

/// What a page of a cache holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageLayout {
    /// The keys and values of [`crate::PAGE_TOKENS`] positions.
    Attention(AttentionShape),
    /// The same, stored position by position, since sparse attention reads single ones.
    Sparse(AttentionShape),
    /// Rows that an indexer, a filter or sparse attention reads.
    Rows(RowsLayout),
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

    pub(crate) fn sparse(self) -> Result<AttentionShape> {
        let Self::Sparse(shape) = self else {
            return Err(Error::Device("the cache is not for sparse attention".into()));
        };
        Ok(shape)
    }

    pub(crate) fn rows(self) -> Result<RowsLayout> {
        match self {
            Self::Rows(layout) => Ok(layout),
            Self::Sparse(shape) => Ok(shape.rows_layout()),
            _ => Err(Error::Device("the cache has no rows".into())),
        }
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
    /// Codes of 8 bits, with a scale for each position and head.
    Q8,
    F16,
    F32,
}

impl Element {
    /// Returns the size of one number, without its share of any scale.
    pub fn bytes(self) -> usize {
        match self {
            Self::Q8 => 1,
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How keys and values are cached.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KvFormat {
    #[default]
    F16,
    /// This is for attention that is neither latent nor sparse. Other caches stay as they are.
    Q8,
}

impl FromStr for KvFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f16" => Ok(Self::F16),
            "q8" => Ok(Self::Q8),
            _ => Err("use f16 or q8"),
        }
    }
}

impl KvFormat {
    /// Returns what this format adds to a device's numerics class.
    pub fn numerics_suffix(self) -> &'static str {
        match self {
            Self::F16 => "",
            Self::Q8 => "+kv-q8-v1",
        }
    }

    /// Returns the format that a cache takes, given the one that its layer has declared.
    pub fn apply(self, declared: PageFormat) -> PageFormat {
        match (self, declared.layout) {
            (Self::Q8, PageLayout::Attention(AttentionShape { latent_width: None, .. })) => {
                PageFormat { element: Element::Q8, ..declared }
            }
            _ => declared,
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

    /// Returns the format that stores the keys and values of sparse attention as f16.
    pub fn sparse(shape: AttentionShape) -> Self {
        Self { layout: PageLayout::Sparse(shape), element: Element::F16 }
    }

    /// Returns the format that stores rows as f16.
    pub fn rows(layout: RowsLayout) -> Self {
        Self { layout: PageLayout::Rows(layout), element: Element::F16 }
    }

    /// Returns the format that stores a recurrent state as f32.
    pub fn recurrent(shape: DeltaShape) -> Self {
        Self { layout: PageLayout::Recurrent(shape), element: Element::F32 }
    }

    /// Returns the layout, if there are kernels for it with these elements.
    pub(crate) fn checked(self) -> Result<PageLayout> {
        match (self.layout, self.element) {
            (
                PageLayout::Attention(_) | PageLayout::Sparse(_) | PageLayout::Rows(_),
                Element::F16,
            )
            | (PageLayout::Attention(AttentionShape { latent_width: None, .. }), Element::Q8)
            | (PageLayout::Recurrent(_), Element::F32) => Ok(self.layout),
            _ => Err(Error::Device(format!("no kernel reads a cache of {self:?}"))),
        }
    }
}
