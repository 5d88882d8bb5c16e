//! What each layer keeps of a sequence's earlier positions.
//!
//! Layers declare their caches here. The engine groups equal declarations, and its scheduler,
//! prefix cache, wiping and memory plan work on those groups without knowing the layers.

use trackyard_kernels::{Filter, PageFormat};

use crate::{AttentionSpec, BodySpec, CompressorSpec, ModelSpec, Slice};

/// Which positions a cache keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retention {
    /// The cache has a row for every position, or for every group of them.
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

fn own(format: PageFormat, window: Option<usize>) -> LayerCache {
    LayerCache::Own(CacheSpec {
        format,
        retention: window.map_or(Retention::All, Retention::Window),
    })
}

/// Returns the cache of the last rows that a filter makes rows of `width` from.
fn filtered(filter: &Filter<Slice>, width: usize) -> LayerCache {
    own(PageFormat::rows(filter.layout(width)), Some(filter.window()))
}

impl CompressorSpec {
    /// Returns the cache of the results, and then that of the filter if there is one.
    fn caches(&self) -> impl Iterator<Item = LayerCache> {
        let pending = self.filter.as_ref().map(|filter| filtered(filter, self.width));
        [own(PageFormat::rows(self.layout()), None)].into_iter().chain(pending)
    }
}

impl AttentionSpec {
    /// Returns the cache of keys and values, then those of summaries, then those of an indexer.
    fn caches(&self) -> Vec<LayerCache> {
        let Some(sparse) = &self.sparse else {
            let cache = own(PageFormat::attention(self.shape), self.window);
            return vec![self.shares_cache.map_or(cache, LayerCache::Shared)];
        };
        let compressors = sparse.summaries.iter().chain(sparse.indexer.iter().map(|it| &it.keys));
        let keys = own(PageFormat::sparse(self.shape), self.window);
        [keys].into_iter().chain(compressors.flat_map(CompressorSpec::caches)).collect()
    }
}

impl BodySpec {
    pub fn caches(&self) -> Vec<LayerCache> {
        match self {
            Self::Attention(attention) => attention.caches(),
            Self::Ngram(ngram) => vec![filtered(&ngram.convolution, ngram.key.shape().rows)],
            Self::Delta(delta) => vec![LayerCache::Own(CacheSpec {
                format: PageFormat::recurrent(delta.shape),
                retention: Retention::Snapshot,
            })],
            Self::LayerEmbedding(_) | Self::Join(_) | Self::Dense(_) | Self::Experts(_) => {
                Vec::new()
            }
        }
    }
}

impl ModelSpec {
    /// Returns the caches that a track's layers use, in the order of the layers.
    pub fn caches(&self, track: usize) -> impl Iterator<Item = LayerCache> {
        self.parts(track).flat_map(|part| part.body.caches())
    }
}
