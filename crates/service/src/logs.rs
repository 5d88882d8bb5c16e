//! Sets up logging.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::ParseError;

/// The target of the one line that a request gets on its router, and a sequence on its track.
pub const REQUEST_LOG: &str = "trackyard::requests";

/// Logs to stderr, filtered as `RUST_LOG` would be.
pub fn init_logs(filter: &str, json: bool) -> Result<(), ParseError> {
    // At its finest level, the tokenizer logs every character of a prompt.
    let parts = filter.split(',').filter(|part| !part.trim().starts_with("tokenizers"));
    // tarpc logs every link that closes and every call that is late, without saying which one.
    let defaults = ["error", "tarpc=off"].into_iter();
    let filter: Vec<_> = defaults.chain(parts).chain(["tokenizers=off"]).collect();
    let filter = EnvFilter::try_new(filter.join(","))?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    match json {
        true => logs.json().flatten_event(true).with_span_list(false).init(),
        false => logs.with_ansi(io::stderr().is_terminal()).with_target(false).init(),
    }
    Ok(())
}
