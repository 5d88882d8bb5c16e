//! Waits for a track to take over an interrupted generation, while the cluster makes progress.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use trackyard_generation::Failure;
use trackyard_seal::relay::Track;

/// The pause between two attempts to place a generation.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Offers a generation to the listed tracks with `place`, until one of them admits it.
///
/// `list(true)` asks the router as a new request does, and `list(false)` gets an answer at once.
/// The attempts end once there has been no sign of progress for `wait`. A finished repair, a node
/// that is loading and a full track each count as progress.
pub(crate) async fn wait_for_takeover<T, Listing, Placing>(
    wait: Duration,
    list: impl Fn(bool) -> Listing,
    place: impl Fn(Vec<Track>) -> Placing,
) -> Result<T, Failure>
where
    Listing: Future<Output = Result<Vec<Track>, Failure>>,
    Placing: Future<Output = Result<T, Failure>>,
{
    let mut deadline = Instant::now() + wait;
    loop {
        let start = async {
            let mut tracks = list(false).await?;
            if tracks.is_empty() {
                // The router holds this call for as long as a repair advances.
                tracks = list(true).await?;
                if !tracks.is_empty() {
                    deadline = Instant::now() + wait;
                }
            } else if tracks.iter().any(|track| track.others_are_loading) {
                deadline = Instant::now() + wait;
            }
            place(tracks).await
        };
        match start.await {
            // A full track is working through its queue.
            Err(Failure::Overloaded(_)) => {
                deadline = Instant::now() + wait;
                sleep(RETRY_PAUSE).await;
            }
            Err(failure) if Instant::now() >= deadline => {
                return Err(Failure::Unavailable(format!(
                    "the answer was cut off, and no track took over in {wait:?}: {failure}"
                )));
            }
            Err(_) => sleep(RETRY_PAUSE).await,
            started => return started,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Duration = Duration::from_secs(10);
    const SMALL: usize = 100;
    const LARGE: usize = 1000;

    fn track(context_tokens: usize, others_are_loading: bool) -> Track {
        Track { id: "track".into(), context_tokens, sequences: 0, others_are_loading }
    }

    /// Resumes a generation that only a large track holds. `listed` gives the only track by the
    /// seconds that have passed. Returns the result, and the seconds that it took.
    async fn resume(listed: impl Fn(u64) -> Track) -> (Result<(), Failure>, u64) {
        let start = Instant::now();
        let list = |_| std::future::ready(Ok(vec![listed(start.elapsed().as_secs())]));
        let place = async |tracks: Vec<Track>| match tracks[0].context_tokens {
            LARGE => Ok(()),
            _ => Err(Failure::Interrupted("too small".into())),
        };
        (wait_for_takeover(WAIT, list, place).await, start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_generation_waits_for_as_long_as_a_larger_track_loads() {
        let listed = |seconds| if seconds < 60 { track(SMALL, true) } else { track(LARGE, false) };
        assert!(matches!(resume(listed).await, (Ok(()), 60)));
    }

    #[tokio::test(start_paused = true)]
    async fn the_wait_runs_out_once_nothing_loads() {
        // The last listing that shows a loading node comes just before the 60th second.
        for (loading_seconds, expected_seconds) in [(0, 10), (60, 69)] {
            let (result, seconds) = resume(|seconds| track(SMALL, seconds < loading_seconds)).await;
            assert!(matches!(result, Err(Failure::Unavailable(it)) if it.ends_with("too small")));
            assert_eq!(seconds, expected_seconds);
        }
    }
}
