//! Takes an answer from its source as fast as it comes, however slowly the client reads.
//!
//! What a client has not read would otherwise wait in the link to a track, where it is not charged
//! and blocks the streams of other clients.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::OptionFuture;
use futures::{Stream, StreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::budget::Charge;

/// A client is behind when its unread items take this much memory, and the oldest has waited this
/// long. Both are needed: a short answer is cheaper to keep than to resume, and a fast client
/// also needs a moment for a burst.
const BEHIND_BYTES: usize = 256 << 10;
const BEHIND_TIME: Duration = Duration::from_secs(1);
/// The number of items that can be handed over at once, and then leave in one write.
const BATCH_ITEMS: usize = 16;

#[derive(Default)]
pub struct ReadAhead {
    is_behind: watch::Sender<bool>,
}

impl ReadAhead {
    /// Returns a flag that is true from when the client falls behind until it has read everything.
    /// The source should produce nothing meanwhile.
    pub fn is_behind(&self) -> watch::Receiver<bool> {
        self.is_behind.subscribe()
    }

    /// Polls `source` in a task of its own, until the returned stream is dropped.
    pub fn run<T: Send + 'static, S: Stream<Item = (T, Charge)> + Send + 'static>(
        self,
        source: S,
    ) -> impl Stream<Item = (T, Charge)> + use<T, S> {
        let (sender, receiver) = mpsc::channel(BATCH_ITEMS);
        let task = AbortOnDropHandle::new(tokio::spawn(self.forward(source, sender)));
        stream::unfold((receiver, task), async |(mut receiver, task)| {
            Some((receiver.recv().await?, (receiver, task)))
        })
    }

    async fn forward<T>(
        self,
        source: impl Stream<Item = (T, Charge)>,
        sender: mpsc::Sender<(T, Charge)>,
    ) {
        let (mut source, mut has_ended) = (Box::pin(source).left_stream(), false);
        let (mut unread, mut unread_bytes) = (VecDeque::<(Instant, (T, Charge))>::new(), 0);
        while !(has_ended && unread.is_empty()) {
            let may_fall_behind = unread_bytes >= BEHIND_BYTES && !*self.is_behind.borrow();
            let oldest = unread.front().filter(|_| may_fall_behind).map(|(arrival, _)| *arrival);
            let late = OptionFuture::from(oldest.map(|arrival| sleep_until(arrival + BEHIND_TIME)));
            tokio::select! {
                biased;
                Some(()) = late => drop(self.is_behind.send_replace(true)),
                place = sender.reserve(), if !unread.is_empty() => {
                    let (Ok(place), Some((_, item))) = (place, unread.pop_front()) else { return };
                    unread_bytes -= item.1.bytes();
                    place.send(item);
                    if unread.is_empty() {
                        self.is_behind.send_if_modified(std::mem::take);
                    }
                }
                item = source.next(), if !has_ended => match item {
                    Some(item) => {
                        unread_bytes += item.1.bytes();
                        unread.push_back((Instant::now(), item));
                    }
                    // The source is dropped at once, since it may hold a place on a track.
                    None => (source, has_ended) = (stream::empty().right_stream(), true),
                },
            }
        }
    }
}
