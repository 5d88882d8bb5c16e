//! What every role has: health, metrics, logs and drain.

mod health;
mod http;
mod metrics;
mod process;

pub use health::{Readiness, routes};
pub use http::serve_http;
pub use metrics::Metrics;
pub use process::{Memory, host_name, init_logs, shutdown_signal, spawn_thread};
