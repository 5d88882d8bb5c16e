//! Checks the gated delta rule.

use anyhow::Result;
use trackyard_kernels::{
    Decay, DeltaShape, DeltaWeights, Device, MAX_REPLAYED, PageFormat, Recurrence, SavedState,
    Segment, Tensor,
};

use super::checker::Checker;
use crate::data::{random, rows};

const TOKENS: usize = 24;

/// Runs two sequences in chunks. Each chunk ends in `rejected` draft tokens, and the second
/// sequence always goes on from a snapshot.
fn recur<D: Device>(
    device: &D,
    shape: DeltaShape,
    chunk: usize,
    rejected: usize,
) -> Result<Vec<f32>> {
    let vector = |seed, count, scale: f32| {
        let values: Vec<_> = random(seed, count).iter().map(|value| value * scale).collect();
        device.load_vector(&Tensor::from_floats(&values, count)?)
    };
    let weights = DeltaWeights {
        convolution: vector(1, shape.taps * shape.channels(), 1.0)?,
        log_rates: vector(2, shape.value_heads, 2.0)?,
        biases: vector(3, shape.value_heads * shape.decays(), 8.0)?,
    };
    let width = shape.input_width();
    let inputs = [4, 5].map(|seed| random(seed, TOKENS * width));
    let mut cache = device.new_cache(PageFormat::recurrent(shape), 4)?;
    let mut batch = D::Batch::default();
    let mut out = D::Rows::default();
    let mut results = [vec![], vec![]];
    let mut starts = [SavedState::default(); 2];
    for (step, first) in (0..).zip((0..TOKENS).step_by(chunk)) {
        let position =
            (first + chunk + rejected).saturating_sub(MAX_REPLAYED).max(starts[0].position + 1);
        let at = |page| SavedState { page, position };
        let saves = [vec![at(0)], vec![at(2 + step % 2), at(1)]];
        let segments = [0, 1].map(|index| Segment {
            recurrence: Recurrence { start: starts[index], saves: saves[index].clone() },
            ..Segment::new(first, chunk + rejected, vec![0; 3])
        });
        starts = saves.map(|saves| saves[0]);
        let drafts = vec![f32::NAN; rejected * width];
        let input =
            inputs.each_ref().map(|all| [&all[first * width..][..chunk * width], &drafts].concat());
        device.set_batch(&segments, &mut batch)?;
        device.recur(
            &mut cache,
            &rows(device, &input.concat(), width)?,
            &weights,
            &batch,
            &mut out,
        )?;
        let values = device.download_rows(&out)?;
        for (result, values) in results.iter_mut().zip(values.chunks(values.len() / 2)) {
            result.extend(&values[..chunk * shape.output_width()]);
        }
    }
    Ok(results.concat())
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    for (key_heads, key_width, value_heads, value_width, decay) in [
        (2, 37, 6, 10, Decay::ByHead),
        (1, 128, 2, 128, Decay::ByHead),
        (2, 19, 2, 19, Decay::ByColumn),
        (3, 19, 3, 19, Decay::Bounded { floor: -5.0 }),
    ] {
        let shape = DeltaShape { key_heads, key_width, value_heads, value_width, taps: 4, decay };
        let name = format!("delta rule {value_heads}×{key_width}×{value_width}");
        let whole = recur(&*checker.device, shape, TOKENS, 0)?;
        checker.close(&name, &whole, &recur(&*checker.reference, shape, TOKENS, 0)?, 1e-4);
        checker.same(format!("{name}, any chunks"), &recur(&*checker.device, shape, 3, 2)?, &whole);
    }
    Ok(())
}
