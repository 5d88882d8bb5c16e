//! The front end's backend on a user's machine: it verifies tracks, and seals requests to them.
//!
//! [`SealedTracks`] is that backend, and it reaches the tracks through a [`Router`] client. Start
//! reading at `tracks.rs`.
//!
//! The router is not trusted. It can withhold service or understate the context, and no more.

mod answer;
mod router;
mod takeover;
mod tracks;

pub use router::Router;
pub use tracks::SealedTracks;
