//! The launches of `recurrence.cu`.

use super::batch::Batch;
use super::cache::Cache;
use super::compile::{Program, source};
use super::driver::Address;
use super::rows::{Rows, Vector};
use super::{Cuda, mirrored};
use crate::{
    DeltaShape, DeltaWeights, Error, MAX_REPLAYED, MAX_SAVES, Result, SavedState, Segment,
};

/// The widest recurrent head. A thread keeps a column of a head's matrix in its registers, and a
/// block has a thread for each column.
const MAX_WIDTH: usize = 256;

pub(super) fn program(shape: &DeltaShape) -> Result<Program<2>> {
    let widest = shape.key_width.max(shape.value_width);
    if widest > MAX_WIDTH {
        let cause = format!("on a GPU, a recurrent head is at most {MAX_WIDTH} wide, not {widest}");
        return Err(Error::Device(cause));
    }
    Ok(Program {
        source: source!("recurrence.cu"),
        kernels: ["recur", "keep_inputs"],
        threads: widest.next_multiple_of(32),
        shared_bytes: (32 + 2 * shape.key_width) * size_of::<f32>(),
        constants: vec![
            ("KEY_WIDTH", shape.key_width),
            ("VALUE_WIDTH", shape.value_width),
            ("KEY_HEADS", shape.key_heads),
            ("VALUE_HEADS", shape.value_heads),
            ("TAPS", shape.taps),
            ("MAX_REPLAYED", MAX_REPLAYED),
            ("MAX_SAVES", MAX_SAVES),
        ],
    })
}

pub(super) fn page_floats(shape: &DeltaShape) -> usize {
    shape.key_width * shape.output_width() + shape.kept_rows() * shape.input_width()
}

mirrored! {
    struct Saved { page: u32, position: u32 }
    struct Run {
        first_row: u32,
        first_position: u32,
        end: u32,
        save_count: u32,
        start: Saved,
        saves: [Saved; MAX_SAVES],
    }
    struct Recur {
        runs: Address,
        pages: Address,
        rows: Address,
        convolution: Address,
        log_rates: Address,
        biases: Address,
        out: Address,
    }
}

pub(super) fn runs(segments: &[Segment]) -> Vec<Run> {
    let saved = |state: &SavedState| Saved { page: state.page, position: state.position as u32 };
    let run = |first_row: &mut usize, segment: &Segment| {
        let saves = &segment.recurrence.saves;
        *first_row += segment.rows;
        Some(Run {
            first_row: (*first_row - segment.rows) as u32,
            first_position: segment.first_position as u32,
            end: (segment.first_position + segment.rows) as u32,
            save_count: saves.len() as u32,
            start: saved(&segment.recurrence.start),
            saves: std::array::from_fn(|index| saves.get(index).map(saved).unwrap_or_default()),
        })
    };
    segments.iter().scan(0, run).collect()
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
    shape.check(&batch.positions, (rows.count, rows.width), vectors.map(|v| v.len), cache.pages)?;
    let [convolution, log_rates, biases] = vectors.map(|vector| vector.values.address);
    let arguments = Recur {
        runs: batch.runs,
        pages: cache.memory.address,
        rows: rows.view().values,
        convolution,
        log_rates,
        biases,
        out: out.reshape(cuda, rows.count, shape.output_width())?.values,
    };
    let ([recur, keep], count) = (cache.kernels, batch.positions.segments.len());
    cuda.queue.launch(recur, [count, shape.value_heads], &arguments);
    cuda.queue.launch(keep, [count, rows.width.div_ceil(keep.threads as usize)], &arguments);
    Ok(())
}
