//! Tests of the gated delta rule.

use super::*;
use crate::cpu::batch::Batch;
use crate::{DeltaShape, DeltaWeights, MAX_REPLAYED, PageFormat, Recurrence, SavedState, Segment};

pub(super) const TOKENS: usize = 45;
const SHAPE: DeltaShape = DeltaShape {
    key_heads: 2,
    key_width: 19,
    value_heads: 4,
    value_width: 70,
    taps: 4,
    decay: crate::Decay::ByHead,
};

/// Runs a sequence in chunks. Each is followed by `rejected` draft tokens, and saves its state as
/// far behind as is allowed.
pub(super) fn outputs(cpu: &Cpu, chunk: usize, rejected: usize) -> Vec<f32> {
    let weights = DeltaWeights {
        convolution: random(1, SHAPE.taps * SHAPE.channels()),
        log_rates: random(2, 4),
        biases: random(3, 4),
    };
    let (width, mut start) = (SHAPE.input_width(), SavedState::default());
    let mut cache = cpu.new_cache(PageFormat::recurrent(SHAPE), 2).unwrap();
    let mut batch = Batch::default();
    let mut out = Rows::default();
    let mut results = Vec::new();
    for (index, accepted) in random(4, TOKENS * width).chunks(chunk * width).enumerate() {
        let (first, count) = (index * chunk, accepted.len() / width);
        let input = rows(&[accepted, &vec![f32::NAN; rejected * width]].concat(), width);
        let position =
            (first + count + rejected).saturating_sub(MAX_REPLAYED).max(start.position + 1);
        let save = SavedState { page: index as u32 / 2 % 2, position };
        let recurrence = Recurrence { start, saves: vec![save] };
        let segment = Segment { recurrence, ..Segment::new(first, input.count, vec![0; 9]) };
        cpu.set_batch(&[segment], &mut batch).unwrap();
        cpu.recur(&mut cache, &input, &weights, &batch, &mut out).unwrap();
        results.extend(&values(&out)[..count * SHAPE.output_width()]);
        start = save;
    }
    results
}

#[test]
fn neither_chunks_nor_rejected_draft_tokens_change_a_bit() {
    let whole = on_every_isa(|cpu| outputs(cpu, TOKENS, 0));
    assert!(whole.iter().all(|value| value.is_normal()));
    for (chunk, rejected) in [(1, 0), (1, 8), (3, 2), (11, 5)] {
        assert!(outputs(&cpu(Isa::fastest(), 2), chunk, rejected) == whole, "{chunk}, {rejected}");
    }
}
