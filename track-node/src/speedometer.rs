//! Measures how fast the engine's recent steps were, so that routers can compare tracks.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use trackyard_engine::{Pace, StepTimer};
use trackyard_wire::control::Speed;

/// The weight of past steps halves in so much time spent in steps, and at the latest in so many
/// steps.
const HALF_LIFE_SECONDS: f64 = 1.0;
const HALF_LIFE_STEPS: f64 = 500.0;
/// A step that has waited for a repair counts with at most so much of that wait, once it is over.
const LONGEST_STALL_SECONDS: f64 = 1.0;
/// With fewer steps, the pace is still the one that it starts with.
const LEAST_STEPS: u32 = 8;

#[derive(Default)]
struct Steps {
    speed: Speed,
    count: u32,
    last_ended: Option<Instant>,
    /// The start of the running step, and its work.
    running: Option<(Instant, [f64; 5])>,
}

#[derive(Clone, Default)]
pub(crate) struct Speedometer(Arc<Mutex<Steps>>);

fn add(speed: &mut Speed, amounts: [f64; 5], seconds: f64) {
    let kept = 0.5_f64.powf((seconds / HALF_LIFE_SECONDS).max(1.0 / HALF_LIFE_STEPS));
    speed.recent_seconds = kept * speed.recent_seconds + seconds;
    speed.recent_work = std::array::from_fn(|i| kept * speed.recent_work[i] + amounts[i]);
}

impl StepTimer for Speedometer {
    fn begin(&self, work: [f64; 5]) {
        self.0.lock().running = Some((Instant::now(), work));
    }

    fn end(&self, pace: &Pace, chunk_tokens: usize) {
        let mut steps = self.0.lock();
        let Some((start, amounts)) = steps.running.take() else { return };
        steps.speed.unit_seconds = pace.unit_seconds();
        let most = LONGEST_STALL_SECONDS + 4.0 * steps.speed.predict(amounts);
        add(&mut steps.speed, amounts, start.elapsed().as_secs_f64().min(most));
        steps.speed.prefill_seconds = pace.prefill_seconds(chunk_tokens);
        (steps.count, steps.last_ended) = (steps.count.saturating_add(1), Some(Instant::now()));
    }
}

impl Speedometer {
    /// Returns the speed, once enough steps have run to tell it.
    pub fn read(&self) -> Option<Speed> {
        let steps = self.0.lock();
        let mut speed = steps.speed.clone();
        speed.idle_seconds = steps.last_ended?.elapsed().as_secs_f64();
        if let Some((start, amounts)) = steps.running {
            speed.idle_seconds = 0.0;
            // A step that is overdue says more than those before it, and may not end for a while.
            let seconds = start.elapsed().as_secs_f64();
            if seconds > speed.predict(amounts) {
                add(&mut speed, amounts, seconds);
            }
        }
        // The pace discounts rare long steps, which on a throttled node take most of the time.
        let correction = speed.recent_seconds / speed.predict(speed.recent_work);
        let terms = speed.unit_seconds.iter_mut().chain(&mut speed.prefill_seconds);
        terms.for_each(|seconds| *seconds *= correction);
        (steps.count >= LEAST_STEPS && correction.is_finite()).then_some(speed)
    }
}
