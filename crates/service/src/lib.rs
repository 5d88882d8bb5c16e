//! What every role has: health, metrics, logs and drain.

mod hardening;
mod health;
mod http;
mod logs;
mod process;
mod progress;
mod quota;

pub use hardening::{forbid_inspection, has_swap, lock_memory};
pub use health::{Readiness, routes};
pub use http::{Account, Charge, NoRoom, ReadAhead, serve_http, trim_memory_with};
pub use logs::{REQUEST_LOG, init_logs};
pub use process::{Memory, host_name, shutdown_signal, spawn_thread};
pub use progress::{Heartbeat, Loading};
pub use quota::CpuQuota;
