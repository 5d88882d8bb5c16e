//! Weights from a seed, for checks and measurements without a checkpoint.

use std::hash::{DefaultHasher, Hash, Hasher};

use trackyard_kernels::{
    Dtype, Expansion, LoraUpdate, LowRank, MlpShape, Shrink, Tensor, mlp_update_shapes,
};

use crate::Slice;

/// Uniform within `spread` of `mean`.
fn uniform(
    seed: u64,
    (rows, columns): (usize, usize),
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

/// A matrix whose outputs are as large as its inputs.
pub fn random_tensor(seed: u64, rows: usize, columns: usize) -> trackyard_kernels::Result<Tensor> {
    uniform(seed, (rows, columns), 0.0, (3.0 / columns as f32).sqrt())
}

pub(crate) fn random_slice(slice: &Slice) -> trackyard_kernels::Result<Tensor> {
    let mut seed = DefaultHasher::new();
    slice.hash(&mut seed);
    match slice.outputs() {
        1 => uniform(seed.finish(), (1, slice.inputs()), 1.0, 0.5),
        outputs => random_tensor(seed.finish(), outputs, slice.inputs()),
    }
}

pub(crate) fn random_recovery(shape: MlpShape) -> trackyard_kernels::Result<LoraUpdate> {
    let [first, second] = mlp_update_shapes(shape.width, shape.inner).map(|(outputs, inputs)| {
        let shrink = Shrink {
            weights: random_tensor(1, shape.recovery_rank, inputs)?.to_floats()?,
            scale: 0.1,
        };
        let weights = random_tensor(2, outputs, shape.recovery_rank)?.to_floats()?;
        LowRank::new(
            (outputs, inputs),
            &[shrink],
            &[Expansion { shrink: 0, first_output: 0, weights }],
        )
    });
    Ok([first?, second?])
}
