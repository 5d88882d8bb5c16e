//! Why a request to the hub has failed, and when to make it again.

use std::time::{Duration, Instant};

use crate::progress;

/// How long attempts go on without a byte while the hub has never answered.
const BRIEF_PATIENCE: Duration = Duration::from_secs(3);
/// How long attempts go on without a byte once the hub has answered.
const LONG_PATIENCE: Duration = Duration::from_secs(120);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// The fewest attempts of a job, since one dead connection may use up all the patience.
const FEWEST_ATTEMPTS: u32 = 3;
/// The longest rate limit whose wait counts as progress, which is two of the hub's windows.
const LONGEST_ORDINARY_LIMIT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The repository has no such file. The hub names the commit that it looked in.
    #[error("the hub has no such file")]
    Missing { commit: Option<String> },
    #[error("the hub has no such revision")]
    NoRevision,
    /// The hub's rate limit is spent, and ends after this long.
    #[error("the hub limits requests")]
    Limited(Duration),
    /// Another attempt may succeed.
    #[error("{0}")]
    Transient(String),
    /// Another attempt may succeed with a new link.
    #[error("{0}")]
    Expired(String),
    #[error("{0}")]
    Permanent(String),
}

impl From<std::io::Error> for Failure {
    fn from(cause: std::io::Error) -> Self {
        Self::Permanent(cause.to_string())
    }
}

/// The attempts of one job since it last gained a byte.
pub(super) struct Retry {
    patience: Duration,
    since: Instant,
    attempts: u32,
    limited_for: Duration,
}

impl Retry {
    pub fn brief() -> Self {
        Self::new(BRIEF_PATIENCE)
    }

    pub fn long() -> Self {
        Self::new(LONG_PATIENCE)
    }

    /// Returns a retry that gives up once `patience` has passed without a byte.
    fn new(patience: Duration) -> Self {
        Self { patience, since: Instant::now(), attempts: 0, limited_for: Duration::ZERO }
    }

    pub fn note_progress(&mut self) {
        *self = Self::new(self.patience);
    }

    /// Waits until the next attempt is due, or gives the failure back if there is to be none.
    pub fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        match failure {
            Failure::Limited(wait) => self.wait_out(wait),
            Failure::Transient(ref cause) | Failure::Expired(ref cause) => {
                self.attempts += 1;
                if self.attempts >= FEWEST_ATTEMPTS && self.since.elapsed() >= self.patience {
                    return Err(failure);
                }
                tracing::debug!("asking the hub again: {cause}");
                // The first failure is mostly a link that has expired, or a connection that broke.
                let factor = 2_u32.saturating_pow(self.attempts - 1) / 2;
                std::thread::sleep(FIRST_PAUSE.saturating_mul(factor).min(LONGEST_PAUSE));
            }
            failure => return Err(failure),
        }
        Ok(())
    }

    fn wait_out(&mut self, wait: Duration) {
        tracing::warn!("the hub limits requests; waiting {} s", wait.as_secs());
        let second = Duration::from_secs(1);
        for _ in 0..wait.as_secs() {
            std::thread::sleep(second);
            self.limited_for += second;
            // The wait has a known end, so other nodes should go on waiting for this one.
            progress::advance(u64::from(self.limited_for <= LONGEST_ORDINARY_LIMIT));
        }
        (self.since, self.attempts) = (Instant::now(), 0);
    }

    pub fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.after(failure)?,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_without_progress_use_up_the_patience() {
        let mut retry = Retry::new(Duration::ZERO);
        let broken = || Failure::Transient("broken".into());
        for _ in 0..100 {
            retry.note_progress();
            retry.after(broken()).unwrap();
        }
        retry.after(broken()).unwrap();
        assert!(retry.after(broken()).is_err());
        retry.after(Failure::Limited(Duration::ZERO)).unwrap();
    }
}
