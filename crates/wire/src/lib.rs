//! Messages between nodes, and their transport.

pub mod generation;
