//! Rotary positions, and the ways in which models stretch them over a longer context.

use std::f32::consts::TAU;

use crate::error::{Result, check_index};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f32,
    /// The first column of a head that turns, and how many pairs do.
    pub first: usize,
    pub pairs: usize,
    /// Whether an element turns with its neighbour, or with its like in the other half.
    pub adjacent: bool,
    pub scaling: RopeScaling,
    /// Multiplies the columns that turn.
    pub amplitude: f32,
}

/// Each pair's frequency is its own, or that divided by `factor`, or between the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// Divided below `turns[0]` turns within `context`, and its own above `turns[1]`.
    Llama3 {
        factor: f32,
        context: f32,
        turns: [f32; 2],
    },
    /// Its own up to pair `ramp[0]`, and divided from `ramp[1]` on.
    Yarn {
        factor: f32,
        ramp: [f32; 2],
    },
}

fn share_of_the_way(value: f32, [from, to]: [f32; 2]) -> f32 {
    ((value - from) / (to - from)).clamp(0.0, 1.0)
}

impl Rope {
    pub fn new(theta: f32, width: usize) -> Self {
        let (pairs, scaling) = (width / 2, RopeScaling::None);
        Self { theta, first: 0, pairs, adjacent: false, scaling, amplitude: 1.0 }
    }

    pub(crate) fn check(&self, head_width: usize) -> Result<()> {
        check_index("rotate", "column", (self.first + 2 * self.pairs).wrapping_sub(1), head_width)
    }

    /// In f32, as the models were trained.
    pub(crate) fn frequencies(self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let own = 1.0 / libm::powf(self.theta, pair as f32 / self.pairs as f32);
            let (factor, divided) = match self.scaling {
                RopeScaling::None => return own,
                RopeScaling::Linear { factor } => (factor, 1.0),
                RopeScaling::Llama3 { factor, context, turns } => {
                    (factor, 1.0 - share_of_the_way(context * own / TAU, turns))
                }
                RopeScaling::Yarn { factor, ramp } => (factor, share_of_the_way(pair as f32, ramp)),
            };
            own / factor * divided + own * (1.0 - divided)
        };
        (0..self.pairs).map(frequency).collect()
    }
}
