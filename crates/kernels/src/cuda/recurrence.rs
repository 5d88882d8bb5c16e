//! The launches of `recurrence.cu`.

use super::batch::Batch;
use super::cache::Cache;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::rows::{Rows, Vector};
use crate::{Decay, DeltaWeights, Result};

mirrored! {
    struct Recur {
        runs: Address,
        pages: Address,
        rows: Address,
        convolution: Address,
        log_rates: Address,
        biases: Address,
        out: Address,
        floor: f32,
        is_bounded: u32,
    }
}

pub(super) fn recur(
    cuda: &Cuda,
    cache: &mut Cache,
    rows: &Rows,
    weights: &DeltaWeights<Vector>,
    batch: &Batch,
    out: &mut Rows,
) -> Result<()> {
    let shape = cache.layout.recurrent()?;
    let vectors = [&weights.convolution, &weights.log_rates, &weights.biases];
    shape.check(&batch.positions, rows.shape(), vectors.map(|v| v.len), cache.pages)?;
    let [convolution, log_rates, biases] = vectors.map(|vector| vector.values.address);
    let floor = if let Decay::Bounded { floor } = shape.decay { Some(floor) } else { None };
    let arguments = Recur {
        runs: batch.runs,
        pages: cache.memory.address,
        rows: rows.view().values,
        convolution,
        log_rates,
        biases,
        out: out.reshape(cuda, rows.count, shape.output_width())?.values,
        floor: floor.unwrap_or(0.0),
        is_bounded: floor.is_some().into(),
    };
    let [recur, keep] = cache.kernels()?;
    let count = batch.positions.segments.len();
    cuda.queue.launch(recur, [count, shape.value_heads], &arguments);
    cuda.queue.launch(keep, [count, rows.width.div_ceil(keep.threads as usize)], &arguments);
    Ok(())
}
