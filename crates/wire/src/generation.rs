//! The stream on which a router gives a track one generation, and gets its events back.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use trackyard_generation::{Event, Generation, Spellings};

/// The most prefix keys that a router asks a track about at once.
pub const MAX_ASKED_KEYS: usize = 32;

/// What a router sends on a generation's stream: the generation, and its spellings if asked.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Generate(Box<Generation>),
    Spell(Spellings),
    /// A generation that only the track can read.
    Sealed(Bytes),
}

/// What a track sends on a generation's stream: perhaps `NeedsSpellings`; then `Admitted` and
/// events, or one `Failed`.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Admitted,
    Event(Event),
    NeedsSpellings,
    /// An `Admitted` or an event, which only the sender of a sealed order can read.
    Sealed(Bytes),
}
