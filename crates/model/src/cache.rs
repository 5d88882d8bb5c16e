//! What each layer keeps of a sequence's earlier positions.
//!
//! Layers declare their caches here. The engine groups equal declarations, and its scheduler,
//! prefix cache, wiping and memory plan work on those groups without knowing the layers.

use trackyard_kernels::PageFormat;

use crate::spec::{BodySpec, ModelSpec};

/// Which positions a cache keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retention {
    /// The cache has a row for every position.
    All,
    /// The cache has rows for so many of the last positions, the current one included.
    Window(usize),
    /// The cache has one state that stands for all positions so far.
    Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheSpec {
    pub format: PageFormat,
    pub retention: Retention,
}

/// A cache that a layer uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LayerCache {
    Own(CacheSpec),
    /// The layer only reads the cache at this earlier index of [`ModelSpec::caches`].
    Shared(usize),
}

impl LayerCache {
    pub fn own(self) -> Option<CacheSpec> {
        match self {
            Self::Own(spec) => Some(spec),
            Self::Shared(_) => None,
        }
    }
}

impl BodySpec {
    pub fn caches(&self) -> Vec<LayerCache> {
        match self {
            Self::Attention(attention) => {
                let own = LayerCache::Own(CacheSpec {
                    format: PageFormat::attention(attention.shape),
                    retention: attention.window.map_or(Retention::All, Retention::Window),
                });
                vec![attention.shares_cache.map_or(own, LayerCache::Shared)]
            }
            Self::Delta(delta) => vec![LayerCache::Own(CacheSpec {
                format: PageFormat::recurrent(delta.shape),
                retention: Retention::Snapshot,
            })],
            Self::Dense(_) | Self::Experts(_) => Vec::new(),
        }
    }
}

impl ModelSpec {
    /// Returns the caches that a track's layers use, in the order of the layers.
    pub fn caches(&self, track: usize) -> impl Iterator<Item = LayerCache> {
        self.parts(track).flat_map(|part| part.body.caches())
    }
}
