//! What every role needs from its process: health, HTTP, logs, signals and hardening.
//!
//! - [`Readiness`] says what a node waits for, and [`routes`] serves it beside the metrics.
//! - [`serve_http`] runs a server whose clients share one memory budget, each through an
//!   [`Account`].
//! - [`Loading`] lets a wait last for as long as other nodes make progress.
//! - [`Reloading`] follows files that an operator replaces.
//! - [`Memory`] and [`CpuQuota`] read the limits of the machine or the container.
//!
//! The modules are independent. Start reading at `http/budget.rs` for the largest of them.

mod hardening;
mod health;
mod http;
mod logs;
mod process;
mod progress;
mod quota;
mod reloading;

pub use hardening::{forbid_inspection, has_swap, lock_memory};
pub use health::{Readiness, routes};
pub use http::{
    Account, Charge, ClientAddress, HttpListener, NoRoom, ReadAhead, serve_http, trim_memory_with,
};
pub use logs::{REQUEST_LOG, init_logs};
pub use process::{
    Memory, host_name, own_addresses, resident_bytes, shutdown_signal, spawn_thread,
};
pub use progress::Loading;
pub use quota::CpuQuota;
pub use reloading::Reloading;
