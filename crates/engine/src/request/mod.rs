//! A request inside the engine: its limits, its sampling, its constraint and its events.

mod active;
mod constraint;
mod limits;
mod sampling;

pub use active::{Arrival, EventSink};
pub(crate) use active::{Draws, Request};
pub(crate) use constraint::prepare_in_turn;
pub use constraint::{Constraint, MASK_TIME};
pub use limits::Limits;
