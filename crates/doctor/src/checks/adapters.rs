//! Checks LoRA weights on heads, dense blocks and experts.

use anyhow::Result;
use trackyard_kernels::{
    Device, Expansion, LoraShape, LoraUpdate, LowRank, Shrink, Swiglu, WeightFormat,
};

use super::checker::{Checker, compare};
use crate::data::{mlp_tensors, operand, random, routes, rows, tail};

const WIDTH: usize = 70;
const INNERS: [usize; 3] = [20, 41, 9];
const ROWS: usize = 150;
const FORMAT: WeightFormat = WeightFormat::Q8;

/// Returns LoRA weights for two projections of unequal rank. The outputs between them have none.
fn low_rank(seed: u64, outputs: usize, inputs: usize) -> Result<LowRank> {
    let (ranks, third) = ([3, 18], outputs / 3);
    let shrinks = ranks.map(|rank| Shrink { weights: random(seed, rank * inputs), scale: 0.05 });
    let expansions = [0, 1].map(|shrink| Expansion {
        shrink,
        first_output: shrink * (third + 2),
        weights: random(seed + 1, ranks[shrink] * (1 + shrink) * (third - 1)),
    });
    Ok(LowRank::new(LoraShape { outputs, inputs }, &shrinks, &expansions)?)
}

/// Loads LoRA weights, and passes each entry through an export and back.
fn load<D: Device>(device: &D, all: Vec<LoraUpdate>) -> Result<D::LoraWeights> {
    let mut lora = device.new_lora(all.len())?;
    for (index, update) in all.into_iter().enumerate() {
        device.set_lora(&mut lora, index, update)?;
        let exported = device.export_lora(&lora, index)?;
        device.set_lora(&mut lora, index, exported)?;
    }
    Ok(lora)
}

fn expert_lora<D: Device>(device: &D, seed: u64) -> Result<D::LoraWeights> {
    let update = |&inner: &usize| {
        let [gate_up, down] = LoraShape::of_mlp(WIDTH, inner)
            .map(|LoraShape { outputs, inputs }| low_rank(seed, outputs, inputs));
        Ok([gate_up?, if inner == INNERS[2] { LowRank::default() } else { down? }])
    };
    load(device, INNERS.iter().map(update).collect::<Result<_>>()?)
}

/// Gives the rows no adapter, the first and the second in rotation. The count starts at the last
/// row, which has none.
fn adapters_by_row<T>(adapters: &[T; 2], rows: usize) -> Vec<Option<&T>> {
    let all = (0..rows).rev().map(|row| adapters.get((row + 2) % 3));
    all.filter(|_| rows > 1).collect()
}

fn inputs(count: usize, width: usize) -> Vec<f32> {
    tail(&random(5, ROWS * width), count, width).to_vec()
}

fn by_head<D: Device>(device: &D, count: usize) -> Result<Vec<f32>> {
    let heads = |seed: u64| {
        let head = |head| Ok([low_rank(seed + head, 41, WIDTH)?, LowRank::default()]);
        load(device, (0..2).map(head).collect::<Result<_>>()?)
    };
    let input = operand(device, &inputs(count, 2 * WIDTH), WIDTH, FORMAT.encoding())?;
    let adapters = [heads(1)?, heads(4)?];
    let mut out = rows(device, &inputs(count, 82), 82)?;
    device.adapt(&adapters_by_row(&adapters, count), &input, &mut Default::default(), &mut out)?;
    Ok(device.download_rows(&out)?)
}

/// Runs the first expert as a dense block, and adds the routed output of all experts. The first two
/// experts have a recovery.
fn dense_and_experts<D: Device>(device: &D, count: usize) -> Result<Vec<f32>> {
    let mlp = |at: usize| {
        let tensors = mlp_tensors(7, WIDTH, INNERS[at])?;
        let mut mlp = device.load_mlp(&tensors, [FORMAT; 3], Swiglu::default())?;
        if at < 2 {
            let [first, second] = LoraShape::of_mlp(WIDTH, INNERS[at])
                .map(|LoraShape { outputs, inputs }| low_rank(9, outputs, inputs));
            device.set_recovery(&mut mlp, &[first?, second?])?;
        }
        anyhow::Ok(mlp)
    };
    let mut experts = device.new_experts(INNERS.len())?;
    for expert in 0..INNERS.len() {
        device.set_expert(&mut experts, expert, Some(mlp(expert)?))?;
    }
    let adapters = [expert_lora(device, 1)?, expert_lora(device, 4)?];
    let input = operand(device, &inputs(count, WIDTH), WIDTH, FORMAT.encoding())?;
    let routes = routes(device, &inputs(count, INNERS.len()), INNERS.len(), 2)?;
    let lora = adapters_by_row(&adapters, count);
    let mut scratch = D::Scratch::default();
    let mut sums = D::Sums::default();
    let mut out = D::Rows::default();
    device.mlp(&mlp(0)?, &lora, &input, &mut scratch, &mut out)?;
    device.run_experts(&experts, &lora, &input, &routes, &mut scratch, &mut sums)?;
    device.combine(&mut out, &sums, &routes, 1.0)?;
    Ok(device.download_rows(&out)?)
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    compare!(checker, "adapted heads", 0.0, |d| by_head(d, 20)?);
    compare!(checker, "adapted experts", 0.0, |d| dense_and_experts(d, 20)?);
    checker.in_any_batch("adapted heads", &[1, 5, ROWS], by_head)?;
    checker.in_any_batch("adapted experts", &[1, 5, ROWS], dense_and_experts)
}
