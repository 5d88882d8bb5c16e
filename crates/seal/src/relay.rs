//! What a private router tells a proxy in the clear. The proxy relies on none of it.

use serde::{Deserialize, Serialize};

/// A change to these routes needs a new number.
pub const ROUTES: &str = "/v1/private";

#[derive(Serialize, Deserialize)]
pub struct ServedModel {
    pub name: String,
    pub context_tokens: usize,
}

/// The lead of a group that takes requests.
#[derive(Clone, Serialize, Deserialize)]
pub struct Track {
    pub id: String,
    pub context_tokens: usize,
    /// Those that this router is relaying to it.
    pub sequences: usize,
}
