//! The one value that says whether a node runs in private mode, and what follows from that.
//!
//! The binary makes a [`Privacy`] from `--private` and passes it down. Code asks it about the
//! consequence that it cares for, so start with its methods, which list all that the mode changes
//! inside a node. The keys and the evidence of a private node are in `trackyard-seal`.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Privacy {
    #[default]
    Plain,
    Private,
}

impl Privacy {
    /// Whether requests arrive sealed to a track, so that no other node can read or make one.
    pub fn seals_requests(self) -> bool {
        self == Self::Private
    }

    /// Whether a request's KV pages and buffers are zeroed as soon as it has released them.
    pub fn wipes_memory(self) -> bool {
        self == Self::Private
    }

    /// Whether prefixes, grammars and image tiles may serve a later request, whose speed would
    /// reveal them.
    pub fn shares_caches(self) -> bool {
        self == Self::Plain
    }

    /// Whether metrics and load reports may follow one request's choice of experts.
    pub fn shows_exact_counts(self) -> bool {
        self == Self::Plain
    }

    /// Whether a node may use what nothing vouches for: shards cached on disk, and NCCL's links.
    pub fn trusts_unverified_sources(self) -> bool {
        self == Self::Plain
    }
}
