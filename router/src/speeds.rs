//! Compares the track groups' speeds, and decides when a stream should leave a slow one.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use trackyard_wire::control::{Load, Speed};

/// Groups within this factor count as equal, since a move computes a stream's context again.
const SLOW_FACTOR: f64 = 4.0;
/// A group's prediction for a kind of work that it has not done is trusted to within this factor.
const PREDICTION_ERROR: f64 = 4.0;
/// A group is called slow only for steps that took so long together.
const LEAST_SECONDS: f64 = 0.5;
/// A speed is forgotten after so much idleness, so that a group can show that it has recovered.
pub(crate) const SPEED_LIFETIME: Duration = Duration::from_secs(60);
/// A group must have been slow for this long, beyond what the move would cost.
const LEAST_SLOW_TIME: Duration = Duration::from_secs(2);
/// A stream moves only to where it should run this many times as fast, with the streams there.
const LEAST_GAIN: f64 = 2.0;

#[derive(Clone)]
pub(crate) struct Rating {
    /// The sequences on the group, from all routers.
    pub sequences: usize,
    places: usize,
    context_tokens: usize,
    pub speed: Option<Speed>,
    /// How many times slower than the fastest group this one is, and since when it has been slow.
    pub slow: Option<(f64, Instant)>,
}

/// The rating of each track group, by its lead's id.
#[derive(Clone, Default)]
pub(crate) struct Ratings(pub BTreeMap<String, Rating>);

/// What a move of one stream would have to compute again.
pub(crate) struct StreamContext {
    pub started_at: Instant,
    pub tokens: usize,
    /// The number of those tokens that the stream found in its group's cache.
    pub cached_tokens: usize,
}

/// Returns how many times slower one group is than another.
///
/// Each group is judged on the other's work too, since either may not have seen work of that kind.
/// A group with only long contexts blames their attention for any delay, and so predicts that it
/// would be quick on short ones. A large enough difference on its own work therefore counts alone.
fn times_slower(own: &Speed, other: &Speed) -> f64 {
    let on_own_work = own.recent_seconds / other.predict(own.recent_work);
    let on_other_work = own.predict(other.recent_work) / other.recent_seconds;
    let factor = on_own_work.min(on_other_work.max(on_own_work / PREDICTION_ERROR));
    Some(factor).filter(|factor| factor.is_finite()).unwrap_or(1.0)
}

impl Ratings {
    /// Rates the groups anew, from each lead's id, its group's longest sequence, and its load.
    pub fn next(&self, loads: Vec<(String, usize, Load)>, now: Instant) -> Self {
        let rate = |(id, context_tokens, load): (String, usize, Load)| {
            let speed = load.speed.filter(|it| it.idle_seconds < SPEED_LIFETIME.as_secs_f64());
            let (sequences, places) = (load.sequences as usize, load.places as usize);
            (id, Rating { sequences, places, context_tokens, speed, slow: None })
        };
        let mut ratings: BTreeMap<_, _> = loads.into_iter().map(rate).collect();
        let speeds: Vec<_> = ratings.values().filter_map(|rating| rating.speed.clone()).collect();
        for (id, rating) in &mut ratings {
            let own = rating.speed.as_ref().filter(|speed| speed.recent_seconds >= LEAST_SECONDS);
            let factors = own.iter().flat_map(|own| speeds.iter().map(|it| times_slower(own, it)));
            let factor = factors.fold(1.0, f64::max);
            let since = self.0.get(id).and_then(|before| before.slow).map_or(now, |slow| slow.1);
            rating.slow = (factor >= SLOW_FACTOR).then_some((factor, since));
        }
        Self(ratings)
    }

    /// Returns how many times slower than the fastest a group is, or 1 if it does not count as
    /// slow.
    pub fn slowness(&self, lead: &str) -> f64 {
        self.0.get(lead).and_then(|rating| rating.slow).map_or(1.0, |(factor, _)| factor)
    }

    /// Returns whether a stream should leave its group. It leaves once it has lost as much time as
    /// its move would take. Whatever its length turns out to be, it then loses at most twice what
    /// the best choice would have.
    ///
    /// `sequences` counts this router's streams on a group, which the ratings may not show yet.
    pub fn should_leave(
        &self,
        lead: &str,
        context: &StreamContext,
        sequences: impl Fn(&str) -> usize,
        now: Instant,
    ) -> bool {
        let Some((factor, since)) = self.0.get(lead).and_then(|rating| rating.slow) else {
            return false;
        };
        let slow_time = now.saturating_duration_since(since.max(context.started_at));
        let fast_seconds = since.saturating_duration_since(context.started_at).as_secs_f64();
        self.0.iter().any(|(id, other)| {
            let Some(speed) = other.speed.as_ref().filter(|_| id != lead) else { return false };
            let there = other.sequences.max(sequences(id));
            let has_room = there < other.places && context.tokens <= other.context_tokens;
            let gain = sequences(lead) as f64 * factor / ((there + 1) as f64 * self.slowness(id));
            // A prompt that is still being computed loses only what has been done of it.
            let done = speed.predict_prefill(context.cached_tokens) + fast_seconds;
            let cost = speed.predict_prefill(context.tokens).min(done);
            has_room
                && gain >= LEAST_GAIN
                && slow_time.as_secs_f64() >= LEAST_SLOW_TIME.as_secs_f64() + cost
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const DECODE: [f64; 5] = [50.0, 10.0, 50.0, 0.0, 0.0];
    const PREFILL: [f64; 5] = [2.0, 2.0, 1000.0, 0.0, 0.0];

    fn speed(slowness: f64, recent_work: [f64; 5]) -> Speed {
        let unit_seconds = [0.01, 0.01, 0.001, 0.0, 0.0].map(|seconds| seconds * slowness);
        let prefill_seconds = [0.001 * slowness, 0.0];
        let speed = Speed { recent_work, unit_seconds, prefill_seconds, ..Speed::default() };
        Speed { recent_seconds: speed.predict(recent_work), ..speed }
    }

    fn rate(a: Speed, b: Speed, sequences_on_b: u64, now: Instant) -> Ratings {
        let load = |id: &str, speed, sequences| {
            (
                id.into(),
                50_000,
                Load { speed: Some(speed), sequences, places: 99, ..Load::default() },
            )
        };
        Ratings::default().next(vec![load("a", a, 1), load("b", b, sequences_on_b)], now)
    }

    #[test]
    fn only_a_large_recent_and_mutual_difference_is_slowness() {
        let slowness = |a, b| rate(a, b, 0, Instant::now()).slowness("a").round();
        assert_eq!(slowness(speed(50.0, PREFILL), speed(1.0, DECODE)), 50.0);
        assert_eq!(slowness(speed(3.0, DECODE), speed(1.0, DECODE)), 1.0);
        let long_idle = Speed { idle_seconds: 61.0, ..speed(1.0, DECODE) };
        assert_eq!(slowness(speed(50.0, DECODE), long_idle), 1.0);
        let mut never_prefilled = speed(1.0, DECODE);
        never_prefilled.unit_seconds[2] /= 10.0;
        assert_eq!(slowness(speed(1.0, PREFILL), never_prefilled), 1.0);
        let mut long_contexts = speed(1.0, [50.0, 10.0, 50.0, 1e6, 0.0]);
        long_contexts.unit_seconds[3] = 3e-5;
        long_contexts.recent_seconds = long_contexts.predict(long_contexts.recent_work);
        assert_eq!(slowness(long_contexts, speed(1.0, DECODE)), 12.0);
    }

    #[test]
    fn a_stream_leaves_when_it_has_lost_what_the_move_costs() {
        let now = Instant::now() + 1000 * SECOND;
        let leaves_after = |age: u32, tokens: usize, sequences_on_b: u64| {
            let ratings = rate(speed(50.0, DECODE), speed(1.0, DECODE), sequences_on_b, now);
            let context =
                StreamContext { started_at: now - age * SECOND, tokens, cached_tokens: 0 };
            let own = |id: &str| usize::from(id == "a");
            (0..100).find(|&later| ratings.should_leave("a", &context, own, now + later * SECOND))
        };
        assert_eq!(leaves_after(600, 500, 0), Some(3));
        assert_eq!(leaves_after(600, 29_500, 0), Some(32));
        assert_eq!(leaves_after(0, 29_500, 0), Some(2), "it has computed next to nothing");
        assert_eq!(leaves_after(600, 500, 40), None, "the other group is as slow under its load");
        assert_eq!(leaves_after(0, 60_000, 0), None, "the other group is too small");
    }
}
