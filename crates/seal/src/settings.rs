//! The settings that a node states in its claims, and that a policy limits.

use serde::{Deserialize, Serialize};

/// Why no page of a node can be written to disk.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Swap {
    /// The node has locked its memory.
    Locked,
    /// The node's machine or control group had no swap at its start.
    Absent,
}

/// The settings that can differ between private nodes. All others follow from the binary.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub swap: Swap,
    /// Whether the node may propose draft tokens. The field's name is part of the signed format.
    #[serde(rename = "guesses")]
    pub draft_tokens: bool,
    /// The age in seconds by which the node has stopped and its keys are gone, if it retires.
    pub key_seconds: Option<u64>,
}
