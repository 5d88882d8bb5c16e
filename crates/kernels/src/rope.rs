//! Rotary position embeddings (RoPE), and the ways in which models scale them to a longer context.

use std::f32::consts::TAU;

use crate::error::{Result, check_index};

/// The RoPE settings of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f32,
    /// The first column of a head that is rotated.
    pub first: usize,
    /// The number of pairs of columns that are rotated.
    pub pairs: usize,
    /// Whether a column pairs with its neighbour (interleaved), or with the same column of the
    /// other half.
    pub adjacent: bool,
    pub scaling: RopeScaling,
    /// The factor that multiplies the rotated columns.
    pub amplitude: f32,
    /// A row is rotated as if it stood this many positions earlier. The summary of a group has the
    /// position of the group's start.
    pub lag: usize,
    /// Whether the rotation is backwards, which undoes an earlier one.
    pub is_inverse: bool,
}

/// How RoPE is scaled. Each pair's frequency is unchanged, divided by `factor`, or between the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// A pair that makes fewer than `rotations[0]` full rotations within `context` is divided, and
    /// one that makes more than `rotations[1]` is unchanged.
    Llama3 {
        factor: f32,
        context: f32,
        rotations: [f32; 2],
    },
    /// Pairs up to index `ramp[0]` are unchanged, and pairs from `ramp[1]` on are divided.
    Yarn {
        factor: f32,
        ramp: [f32; 2],
    },
    /// The first `rotated_pairs` are divided, and the others are not rotated at all.
    Proportional {
        factor: f32,
        rotated_pairs: usize,
    },
}

/// Returns how far `value` is along the ramp, from 0 at its start to 1 at its end.
fn ramp_fraction(value: f32, ramp: [f32; 2]) -> f32 {
    let [from, to] = ramp;
    ((value - from) / (to - from)).clamp(0.0, 1.0)
}

impl Rope {
    pub fn new(theta: f32, width: usize) -> Self {
        let (pairs, scaling) = (width / 2, RopeScaling::None);
        Self {
            theta,
            first: 0,
            pairs,
            adjacent: false,
            scaling,
            amplitude: 1.0,
            lag: 0,
            is_inverse: false,
        }
    }

    pub(crate) fn check(&self, head_width: usize) -> Result<()> {
        check_index("rotate", "column", (self.first + 2 * self.pairs).wrapping_sub(1), head_width)
    }

    /// Returns each pair's frequency. They are computed in f32, as the models were trained.
    pub(crate) fn frequencies(self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let own = 1.0 / libm::powf(self.theta, pair as f32 / self.pairs as f32);
            let (factor, divided) = match self.scaling {
                RopeScaling::None => return own,
                RopeScaling::Proportional { rotated_pairs, .. } if pair >= rotated_pairs => {
                    return 0.0;
                }
                RopeScaling::Linear { factor } | RopeScaling::Proportional { factor, .. } => {
                    (factor, 1.0)
                }
                RopeScaling::Llama3 { factor, context, rotations } => {
                    (factor, 1.0 - ramp_fraction(context * own / TAU, rotations))
                }
                RopeScaling::Yarn { factor, ramp } => (factor, ramp_fraction(pair as f32, ramp)),
            };
            own / factor * divided + own * (1.0 - divided)
        };
        let sign = if self.is_inverse { -1.0 } else { 1.0 };
        (0..self.pairs).map(|pair| sign * frequency(pair)).collect()
    }
}
