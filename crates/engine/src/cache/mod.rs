//! The KV cache and the recurrent states, as groups of layers that draw pages from pools.
//!
//! `layout.rs` forms the groups, `demand.rs` counts the pages that a sequence needs, and
//! `store.rs` holds the pages on a device. The scheduler decides who holds which page.

mod demand;
mod layout;
mod store;

pub(crate) use demand::Demand;
pub(crate) use layout::{CacheGroup, CacheLayout, CacheSlot};
pub(crate) use store::CacheStore;
