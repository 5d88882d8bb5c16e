//! The engine's executor for experts on other nodes.
//!
//! `layer.rs` turns a layer's pairs into frames and adds up the replies, with no socket and no
//! clock. `dispatcher.rs` is its I/O.

mod dispatcher;
mod layer;
mod metrics;
#[cfg(test)]
mod tests;

pub(crate) use self::dispatcher::Dispatcher;
pub(crate) use self::metrics::DispatchMetrics;
