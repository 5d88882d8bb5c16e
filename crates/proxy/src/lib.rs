//! The front end's backend on a user's machine: it verifies tracks, and seals requests to them.
//!
//! The router is not trusted. All that it can do here is to withhold service.

mod answer;
mod router;
mod tracks;

pub use router::Router;
pub use tracks::SealedTracks;
