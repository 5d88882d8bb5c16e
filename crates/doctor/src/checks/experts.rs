//! Checks the gate and the experts, on one device and split among expert nodes.

use std::io::Write;

use anyhow::Result;
use trackyard_kernels::WeightFormat::{Astc, Bf16, Mxfp4, Q4, Q8};
use trackyard_kernels::{
    Device, ExpertOps, GateTerms, Gating, MlpShape, Operand, Routes, Scores, Sums, Swiglu,
    WeightFormat,
};
use trackyard_model::random_tensor;

use super::checker::{Checker, compare, unless_exact};
use crate::data::{mlp_tensors, operand, random, routes, rows, tail, with_bias};

const WIDTH: usize = 270;
const EXPERTS: usize = 100;
const TOP_K: usize = 4;
const BATCHES: [usize; 5] = [1, 9, 200, 600, 2048];

/// Returns the gate's logits. A few experts are hot, so that their rows take several tiles.
fn logits(rows: usize) -> Vec<f32> {
    let mut logits = random(1, 2048 * EXPERTS);
    logits.iter_mut().step_by(25).for_each(|logit| *logit += 0.5);
    tail(&logits, rows, EXPERTS).to_vec()
}

fn inputs(rows: usize) -> Vec<f32> {
    tail(&random(2, 2048 * WIDTH), rows, WIDTH).to_vec()
}

pub(super) const FORMATS: [WeightFormat; 5] = [Bf16, Q8, Q4, Mxfp4, Astc];

/// A layer of experts of several sizes, of which the last is absent. A `q4` layer has some `q8`
/// matrices, an ASTC layer has some palettes, and every third expert has biases and a clamped
/// activation.
struct Layer<D: Device> {
    experts: D::Experts,
    shapes: Vec<MlpShape>,
    format: WeightFormat,
}

impl<D: Device> Layer<D> {
    fn load(device: &D, format: WeightFormat) -> Result<Self> {
        let (mut experts, mut shapes) = (device.new_experts(EXPERTS)?, Vec::new());
        for expert in 0..EXPERTS {
            let formats = match format {
                Q4 if expert % 9 == 0 => [Q8, Q4, Q8],
                Astc => [expert % 5, expert % 3, expert % 7]
                    .map(|at| *WeightFormat::PALETTES.get(at).unwrap_or(&Astc)),
                _ => [format; 3],
            };
            let mut tensors = mlp_tensors(expert as u64, WIDTH, [20, 41, 9, 140][expert % 4])?;
            let mut swiglu = Swiglu::default();
            if expert % 3 == 1 {
                let [gate, up, down] = tensors.map(with_bias);
                (tensors, swiglu) = (
                    [gate?, up?, down?],
                    Swiglu { slope: 1.7, cubic: 0.3, limit: 0.8, offset: 1.0 },
                );
            }
            shapes.push(MlpShape::of(&tensors, formats, swiglu)?);
            device.set_expert(
                &mut experts,
                expert,
                Some(device.load_mlp(&tensors, formats, swiglu)?),
            )?;
        }
        device.set_expert(&mut experts, EXPERTS - 1, None)?;
        Ok(Self { experts, shapes, format })
    }

    /// Runs the layer as a track does with copies: two shares, of which one is in reused memory.
    fn run_copies(&self, device: &D, inputs: &[f32]) -> Result<Vec<f32>> {
        let input = operand(device, inputs, WIDTH, self.format.encoding())?;
        let routes = routes(device, &logits(inputs.len() / WIDTH), EXPERTS, TOP_K)?;
        let (mut copier, mut copies) = (device.new_copier()?, Vec::new());
        let mut copy = |expert: usize, spare| {
            let export = |out: &mut dyn Write| device.export_expert(&self.experts, expert, out);
            device.copy_mlp(&mut copier, self.shapes[expert], spare, &export)
        };
        for expert in 0..EXPERTS - 1 {
            let spare = (expert % 2 == 1).then(|| copy(expert - 1, None)).transpose()?;
            copies.push(copy(expert, spare)?);
        }
        let all = device.download_call(&input, &routes)?.1.into_owned();
        let ([mut total, mut part], mut scratch) =
            (<[D::Sums; 2]>::default(), D::Scratch::default());
        for (half, out) in [&mut total, &mut part].into_iter().enumerate() {
            let mut share = all.clone();
            share.pairs.retain(|pair| pair.expert as usize % 2 == half);
            device.run_copies(&Vec::from_iter(&copies), &input, &share, &mut scratch, out)?;
            device.start()?;
        }
        device.add_sums(&mut total, &part)?;
        combined(device, inputs.len(), &total, &routes)
    }

    /// Answers a dispatch, as an expert node does.
    fn answer(&self, device: &D, host_input: Operand, host_routes: Routes) -> Result<Sums> {
        let mut input = D::Operand::default();
        let mut routes = D::Routes::default();
        let mut scratch = D::Scratch::default();
        let mut sums = D::Sums::default();
        device.upload_call(host_input, host_routes, &mut input, &mut routes)?;
        device.run_experts(&self.experts, &[], &input, &routes, &mut scratch, &mut sums)?;
        Ok(device.download_sums(&sums)?.into_owned())
    }

    /// Runs the layer, split among `nodes` expert nodes. With none, nothing leaves the device.
    fn run(&self, device: &D, inputs: &[f32], nodes: u32) -> Result<Vec<f32>> {
        let count = inputs.len() / WIDTH;
        let input = operand(device, inputs, WIDTH, self.format.encoding())?;
        let routes = routes(device, &logits(count), EXPERTS, TOP_K)?;
        let mut sums = D::Sums::default();
        if nodes == 0 {
            device.run_experts(
                &self.experts,
                &[],
                &input,
                &routes,
                &mut Default::default(),
                &mut sums,
            )?;
        } else {
            let (input, routes) = device.download_call(&input, &routes)?;
            let mut total = Sums::default();
            total.reset(count, WIDTH);
            for node in 0..nodes {
                let mut share = Routes::clone(&routes);
                share.pairs.retain(|pair| pair.expert % nodes == node);
                for (row, steps) in
                    self.answer(device, Operand::clone(&input), share)?.rows().enumerate()
                {
                    match steps {
                        Some(steps) => {
                            total.row_mut(row).iter_mut().zip(steps).for_each(|(a, b)| *a += b)
                        }
                        None => total.mark_faulty(row),
                    }
                }
            }
            device.upload_sums(&mut total, &mut sums)?;
        }
        combined(device, inputs.len(), &sums, &routes)
    }
}

fn combined<D: Device>(
    device: &D,
    values: usize,
    sums: &D::Sums,
    routes: &D::Routes,
) -> Result<Vec<f32>> {
    let mut residual = rows(device, &vec![0.0; values], WIDTH)?;
    device.combine(&mut residual, sums, routes, 0.5)?;
    Ok(device.download_rows(&residual)?)
}

fn choices<D: Device>(device: &D, gating: Gating, is_given: bool) -> Result<Routes> {
    let mut logits = logits(40);
    // The first row has equal logits, where the lower expert wins, and a residual of zero.
    logits[..EXPERTS].fill(0.0);
    logits[EXPERTS..2 * EXPERTS].iter_mut().for_each(|logit| *logit *= 50.0);
    let logits = rows(device, &logits, EXPERTS)?;
    let no_input = D::Operand::default();
    let mut routes = D::Routes::default();
    let bias = device.load_vector(&random_tensor(3, 1, EXPERTS)?)?;
    let scales = device.load_vector(&random_tensor(4, 1, EXPERTS)?)?;
    let given: Vec<_> = (0..40 * TOP_K).map(|pair| (pair % EXPERTS) as f32).collect();
    let given = rows(device, &given, TOP_K)?;
    let terms = GateTerms {
        choice_bias: Some(&bias),
        weight_scales: Some(&scales),
        chosen: is_given.then_some(&given),
    };
    device.gate(&logits, gating, terms, &logits, 1.0 / 2048.0, &mut routes)?;
    Ok(device.download_call(&no_input, &routes)?.1.into_owned())
}

pub(super) fn check_gate<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    let plain = Gating::new(TOP_K);
    for (name, gating) in [
        ("capped", Gating { logit_cap: Some(30.0), ..plain }),
        ("softplus", Gating { scores: Scores::RootOfSoftplus, ..plain }),
        ("given", Gating { scores: Scores::RootOfSoftplus, ..plain }),
        ("unnormalized", Gating { renormalizes: false, ..plain }),
        (
            "grouped",
            Gating { scores: Scores::Sigmoid, scale: 2.5, groups: 5, kept_groups: 2, ..plain },
        ),
    ] {
        compare!(checker, format!("{name} gate's experts and steps"), 0.0, |d| {
            let Routes { pairs, step_exponents } = choices(d, gating, name == "given")?;
            let pairs = pairs.iter().flat_map(|pair| [pair.row as f32, pair.expert as f32]);
            pairs.chain(step_exponents.into_iter().map(f32::from)).collect()
        });
        compare!(checker, format!("{name} gate's weights"), 1e-5, |d| {
            choices(d, gating, name == "given")?.pairs.iter().map(|pair| pair.weight).collect()
        });
    }
    Ok(())
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>, format: WeightFormat) -> Result<()> {
    let (device, reference) = (checker.device.clone(), checker.reference.clone());
    let (layer, expected) = (Layer::load(&*device, format)?, Layer::load(&*reference, format)?);
    // A row that is not finite and one that overflows must spoil themselves, and no other.
    let mut spoiled = inputs(60);
    spoiled[2 * WIDTH] = f32::NAN;
    spoiled[5 * WIDTH..6 * WIDTH].iter_mut().for_each(|value| *value *= 1e8);
    let name = format!("experts {format}");
    let got = layer.run(&device, &spoiled, 0)?;
    checker.close(
        &name,
        &got,
        &expected.run(&reference, &spoiled, 0)?,
        unless_exact(format, 0.015),
    );
    let counts =
        |count: &dyn Fn(usize) -> u64| (0..EXPERTS).map(|e| count(e) as f32).collect::<Vec<_>>();
    checker.same(
        format!("{name}, token counts"),
        &counts(&|expert| device.expert_tokens(&layer.experts, expert)),
        &counts(&|expert| reference.expert_tokens(&expected.experts, expert)),
    );
    checker.same(format!("{name}, on three nodes"), &layer.run(&device, &spoiled, 3)?, &got);
    checker.same(format!("{name}, as copies"), &layer.run_copies(&device, &spoiled)?, &got);
    checker.in_any_batch(&name, &BATCHES, |device, rows| layer.run(device, &inputs(rows), 0))
}
