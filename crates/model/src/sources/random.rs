//! Weights from a seed, for checks and measurements without a checkpoint.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use trackyard_kernels::{
    Dtype, Expansion, LoraShape, LoraUpdate, LowRank, MlpShape, Shrink, Tensor,
};

use super::located::Located;
use super::tensor_source::TensorSource;
use crate::digest::{ExtentBytes, HashingReader};
use crate::files::Extent;
use crate::stored::StoredTensor;
use crate::{Error, MlpSpec, ModelSpec, Result, Slice};

/// Returns bf16 values that are uniform within `spread` of `mean`.
fn uniform(
    seed: u64,
    rows: usize,
    columns: usize,
    mean: f32,
    spread: f32,
) -> trackyard_kernels::Result<Tensor> {
    let mut bytes = vec![0; rows * columns * Dtype::Bf16.bytes()];
    let start = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    // A hash of the index vectorises, where a generator's state would not.
    for (index, out) in bytes.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        let x = start.wrapping_add(index as u32).wrapping_mul(0x9e37_79b9);
        let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
        let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
        let value = mean + spread * (x as i32 as f32 / i32::MAX as f32);
        *out = ((value.to_bits() >> 16) as u16).to_le_bytes();
    }
    Tensor::new(Dtype::Bf16, rows, columns, bytes)
}

/// Returns a random matrix whose outputs are as large as its inputs.
pub fn random_tensor(seed: u64, rows: usize, columns: usize) -> trackyard_kernels::Result<Tensor> {
    uniform(seed, rows, columns, 0.0, (3.0 / columns as f32).sqrt())
}

fn random_recovery(shape: MlpShape) -> trackyard_kernels::Result<LoraUpdate> {
    let [first, second] =
        LoraShape::of_mlp(shape.width, shape.inner).map(|LoraShape { outputs, inputs }| {
            let shrink = Shrink {
                weights: random_tensor(1, shape.recovery_rank, inputs)?.to_floats()?,
                scale: 0.1,
            };
            let weights = random_tensor(2, outputs, shape.recovery_rank)?.to_floats()?;
            LowRank::new(
                LoraShape { outputs, inputs },
                &[shrink],
                &[Expansion { shrink: 0, first_output: 0, weights }],
            )
        });
    Ok([first?, second?])
}

/// A source that needs no files, and gives a slice the same weights every time.
pub(crate) struct RandomSource;

impl TensorSource for RandomSource {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        let locate = |&slice: &&'a Slice| Located {
            stored: Box::new(RandomTensor(slice)),
            slices: vec![Slice::whole(&slice.tensor, &[slice.outputs(), slice.inputs()])],
        };
        Ok(slices.iter().map(locate).collect())
    }

    fn refuse_leftovers(&self, _: &ModelSpec) -> Result<()> {
        Ok(())
    }

    fn read_recovery(&self, mlp: &MlpSpec, _: &mut HashingReader) -> Result<LoraUpdate> {
        random_recovery(mlp.shape()).map_err(|cause| Error::tensors(mlp.parts(), cause))
    }
}

/// A tensor that holds exactly one slice, with a row for each output. The slice is its seed.
struct RandomTensor<'a>(&'a Slice);

impl StoredTensor for RandomTensor<'_> {
    fn extents(&self, _: &Range<usize>) -> Vec<Extent<'_>> {
        Vec::new()
    }

    fn decode(&self, rows: Range<usize>, _: &mut ExtentBytes) -> trackyard_kernels::Result<Tensor> {
        let mut seed = DefaultHasher::new();
        self.0.hash(&mut seed);
        match rows.len() {
            // A single row is usually a norm's weights, which are near one.
            1 => uniform(seed.finish(), 1, self.0.inputs(), 1.0, 0.5),
            rows => random_tensor(seed.finish(), rows, self.0.inputs()),
        }
    }
}
