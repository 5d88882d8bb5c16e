//! Weights from a seed, for checks and measurements without a checkpoint.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use trackyard_kernels::{
    Affine, Dtype, Expansion, Form, LoraShape, LoraUpdate, LowRank, MlpShape, Palette, Shrink,
    SuperBlock, Tensor, WeightFormat,
};

use super::located::Located;
use super::tensor_source::TensorSource;
use crate::digest::{ExtentBytes, HashingReader};
use crate::files::Extent;
use crate::stored::StoredTensor;
use crate::stored::whole_numbers::{DIGITS, to_digits};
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

/// Returns random weights in an affine format, without rounding any.
pub fn random_affine(
    format: Affine,
    seed: u64,
    rows: usize,
    columns: usize,
) -> trackyard_kernels::Result<Tensor> {
    // Super-blocks and rows repeat after these primes, since noise is slow to make.
    const SUPER_BLOCKS: usize = 61;
    const ROWS: usize = 37;
    let mut noise = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    let super_block = |_| {
        let mut bytes = [0; size_of::<SuperBlock>()];
        noise.fill(&mut bytes);
        let mut bytes = bytes.into_iter();
        SuperBlock::from_noise(|| bytes.next().unwrap_or_default())
    };
    let super_blocks: [_; SUPER_BLOCKS] = std::array::from_fn(super_block);
    let (mut next, mut bytes) = (super_blocks.iter().cycle(), Vec::new());
    for row in 0..ROWS {
        format.write_row(columns, (ROWS + row) as f32 * 1e-6, &mut bytes, &mut |_, parts| {
            *parts = next.next().cloned().unwrap_or_default();
        });
    }
    let form = Form::Coded(WeightFormat::Affine(format), Palette::default());
    let mut bytes = bytes.repeat(rows.div_ceil(ROWS));
    bytes.truncate(rows * form.row_bytes(columns));
    Tensor::of_form(form, rows, columns, bytes)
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

/// With biases within this much of zero, and logits of unit size, a gate that chooses 8 of 128
/// experts gives a cache about Granite's hit rates.
const GRANITE_SKEW: f32 = 0.75;
const SKEW_SUFFIX: &str = ".skew";

/// Returns a gate with the bias that [`RandomSource::skew`] scales.
pub(crate) fn with_skew_bias(gate: &Slice) -> Slice {
    gate.clone().with_bias(Slice::whole(format!("{}{SKEW_SUFFIX}", gate.tensor), &[gate.outputs()]))
}

/// A source that needs no files, and gives a slice the same weights every time.
pub(crate) struct RandomSource {
    pub skew: f32,
}

impl TensorSource for RandomSource {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        let locate = |&slice: &&'a Slice| Located {
            stored: Box::new(RandomTensor(slice, self.skew)),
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

/// A tensor that holds exactly one slice, with a row for each output. The slice is its seed,
/// and the number is the source's skew.
struct RandomTensor<'a>(&'a Slice, f32);

impl StoredTensor for RandomTensor<'_> {
    fn extents(&self, _: &Range<usize>) -> Vec<Extent<'_>> {
        Vec::new()
    }

    fn decode(&self, rows: Range<usize>, _: &mut ExtentBytes) -> trackyard_kernels::Result<Tensor> {
        let mut seed = DefaultHasher::new();
        self.0.hash(&mut seed);
        if let Some(limit) = self.0.number_limit {
            // A row's numbers follow each other, so that its experts differ.
            let start =
                |row: usize| (seed.finish() ^ row as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 8;
            let count = (self.0.inputs() / DIGITS) as u64;
            let numbers = rows.map(start).flat_map(|start| start..start + count);
            let digits: Vec<_> = numbers.flat_map(|number| to_digits(number % limit)).collect();
            return Tensor::from_floats(&digits, self.0.inputs());
        }
        match (rows.len(), self.0.kept_format) {
            (rows, Some(WeightFormat::Affine(format))) => {
                random_affine(format, seed.finish(), rows, self.0.inputs())
            }
            (1, _) if self.0.tensor.ends_with(SKEW_SUFFIX) => {
                uniform(seed.finish(), 1, self.0.inputs(), 0.0, GRANITE_SKEW * self.1)
            }
            // A single row is usually a norm's weights, which are near one.
            (1, _) => uniform(seed.finish(), 1, self.0.inputs(), 1.0, 0.5),
            (rows, _) => random_tensor(seed.finish(), rows, self.0.inputs()),
        }
    }
}
