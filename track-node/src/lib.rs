//! The track node: the network role around `trackyard-engine`.
//!
//! It takes generations from routers, dispatches rows to expert nodes, forms track groups, and
//! keeps its adapters in line with the cluster. [`run`] is the entry point, and [`Options`] are its
//! settings.
//!
//! Start reading at `roles.rs`. A request arrives in `intake.rs`, `compute.rs` drives the engine,
//! `dispatch/` is the engine's executor for remote experts, and `contexts/` copies cached pages.

mod adapters;
mod compute;
mod contexts;
mod directory;
mod dispatch;
mod drafting;
mod grammars;
mod group;
mod intake;
mod load;
mod options;
mod queue;
mod roles;
mod speedometer;
mod startup;
mod watchdog;

pub use self::options::{ContextOptions, DraftOptions, Options, PrefixSharing, PrivateKeys};
pub use self::roles::{Surplus, run};
