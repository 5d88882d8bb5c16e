//! The one line that a request leaves in the log, and its tokens in the metrics of its key.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use trackyard_service::REQUEST_LOG;

use crate::metrics::{KeyCounters, RequestMetrics};

/// nginx's status for a client that left before the answer began.
const CLIENT_LEFT: u16 = 499;
/// The outcomes of a sequence that did not run to its end.
pub const CANCELLED: &str = "cancelled";
pub const FAILED: &str = "failed";
pub const REFUSED: &str = "refused";

/// Where a request came from and went to. None of it is the request's content.
pub struct RequestHead {
    pub id: String,
    pub address: Option<SocketAddr>,
    pub method: Method,
    /// The route's pattern, never the path, which is the client's text.
    pub route: String,
}

#[derive(Default)]
struct Progress {
    key: Option<Arc<str>>,
    counters: Option<KeyCounters>,
    status: Option<StatusCode>,
    cause: Option<String>,
    outcome: Option<&'static str>,
    prompt_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
}

struct Entry {
    head: RequestHead,
    is_shown: bool,
    arrival: Instant,
    progress: Mutex<Progress>,
}

/// The line is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub struct RequestLog(Arc<Entry>);

impl RequestLog {
    pub fn new(head: RequestHead, is_shown: bool) -> Self {
        Self(Arc::new(Entry {
            head,
            is_shown,
            arrival: Instant::now(),
            progress: Mutex::default(),
        }))
    }

    pub fn note_key(&self, name: Arc<str>) {
        self.0.progress.lock().key = Some(name);
    }

    /// Returns the [`trackyard_generation::Generation::tenant`] of the request's key.
    pub fn tenant(&self) -> u64 {
        let hash = self.0.progress.lock().key.as_ref().map(|name| blake3::hash(name.as_bytes()));
        hash.and_then(|it| it.as_bytes().first_chunk().copied()).map_or(0, u64::from_le_bytes)
    }

    pub fn note_status(&self, status: StatusCode) {
        self.0.progress.lock().status = Some(status);
    }

    pub fn note_cause(&self, cause: String) {
        self.0.progress.lock().cause = Some(cause);
    }

    pub fn note_admitted(&self, prompt_tokens: usize, metrics: &RequestMetrics) {
        let progress = &mut *self.0.progress.lock();
        progress.counters = progress.key.as_ref().map(|name| metrics.of_key(name));
        progress.counters.iter().for_each(|it| it.prompt.inc_by(prompt_tokens as u64));
        progress.prompt_tokens = prompt_tokens;
    }

    pub fn note_cached(&self, tokens: usize) {
        let progress = &mut *self.0.progress.lock();
        progress.counters.iter().for_each(|it| it.cached.inc_by(tokens as u64));
        progress.cached_tokens += tokens;
    }

    pub fn note_token(&self) {
        let progress = &mut *self.0.progress.lock();
        progress.counters.iter().for_each(|it| it.generated.inc());
        progress.generated_tokens += 1;
    }

    /// Notes how one sequence ended. The first that was cut short speaks for the request.
    pub fn note_outcome(&self, outcome: &'static str) {
        let known = &mut self.0.progress.lock().outcome;
        if known.is_none_or(|known| ![CANCELLED, FAILED, REFUSED].contains(&known)) {
            *known = Some(outcome);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.is_shown {
            return;
        }
        let RequestHead { id, address, method, route } = &self.head;
        let progress = self.progress.get_mut();
        let has_left = progress.status.is_none() || progress.outcome == Some(CANCELLED);
        tracing::info!(
            target: REQUEST_LOG,
            request_id = id.as_str(),
            key = progress.key.as_deref(),
            address = address.map(|it| display(it.ip().to_canonical())),
            method = method.as_str(),
            route = route.as_str(),
            status = progress.status.map_or(CLIENT_LEFT, |status| status.as_u16()),
            cause = progress.cause.as_deref().or(has_left.then_some("the connection closed")),
            outcome = progress.outcome,
            prompt_tokens = progress.prompt_tokens,
            cached_tokens = progress.cached_tokens,
            generated_tokens = progress.generated_tokens,
            milliseconds = self.arrival.elapsed().as_millis() as u64,
            "a request ended"
        );
    }
}
