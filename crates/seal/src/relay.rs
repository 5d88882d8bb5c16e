//! What a private router tells a proxy in the clear. Secrecy depends on none of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The prefix of the private routes. A change to these routes needs a new number.
pub const ROUTES: &str = "/v1/private";
/// A track may be silent for long. So after this time a router sends [`FILLER`], to show that it
/// lives.
pub const FILLER_AFTER: Duration = Duration::from_secs(2);
pub static FILLER: [u8; crate::CHUNK_BYTES] = [0; _];

#[derive(Serialize, Deserialize)]
pub struct ServedModel {
    pub name: String,
    /// The other names and patterns that clients may ask for.
    #[serde(default)]
    pub aliases: Vec<String>,
    pub context_tokens: usize,
}

/// The lead of a group that takes requests.
#[derive(Clone, Serialize, Deserialize)]
pub struct Track {
    pub id: String,
    pub context_tokens: usize,
    /// The number of sequences that this router is relaying to the group.
    pub sequences: usize,
    /// Whether some node's loading is advancing, so that a larger group may yet come.
    #[serde(default)]
    pub others_are_loading: bool,
}
