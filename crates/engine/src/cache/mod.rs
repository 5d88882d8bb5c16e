//! The KV cache and the recurrent states, as groups of layers that draw pages from pools.
//!
//! `layout.rs` forms the groups, `demand.rs` counts the pages that a sequence needs,
//! `prefixes.rs` says which pages make up a prefix, and `store.rs` holds the pages on a device. The
//! scheduler decides who holds which page.

mod demand;
mod layout;
mod lending;
mod prefixes;
mod store;

pub use demand::Demand;
pub(crate) use layout::{CacheGroup, CacheLayout, CacheSlot, CacheSlots};
pub(crate) use lending::Lending;
pub(crate) use prefixes::first_needed;
pub use prefixes::{Entry, PrefixHit, lasting_pages};
pub(crate) use store::CacheStore;
