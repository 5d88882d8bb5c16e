//! What a page of a KV cache or of a recurrent cache holds, and how it is stored.

use crate::attention::AttentionShape;
use crate::error::{Error, Result};
use crate::recurrence::DeltaShape;

/// What a page of a cache holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageLayout {
    /// The keys and values of [`crate::PAGE_TOKENS`] positions.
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
