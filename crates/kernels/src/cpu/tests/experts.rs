//! Tests of the gate, the experts and the dense SwiGLU block.

use super::*;
use crate::cpu::mlp::{Mlp, Scratch};
use crate::{Gating, Pair, Routes, Sums, WeightFormat};

const WIDTH: usize = 45;
const EXPERTS: usize = 5;
const ROWS: usize = 11;

/// Returns an expert's gate, up and down projections. Experts differ in size.
fn weights(expert: usize) -> [Vec<f32>; 3] {
    [0, 1, 2].map(|part| random((3 * expert + part) as u64, (20 + 9 * expert) * WIDTH))
}

fn load(cpu: &Cpu, expert: usize, format: WeightFormat) -> Mlp {
    let [gate, up, down] = weights(expert);
    let parts = [tensor(&gate, WIDTH), tensor(&up, WIDTH), tensor(&down, down.len() / WIDTH)];
    cpu.load_mlp(&parts, [format; 3], Default::default()).unwrap()
}

fn by_the_formula(expert: usize, input: &[f32]) -> Vec<f64> {
    let [gate, up, down] = weights(expert);
    let swiglu = |(gate, up)| {
        let gate = dot(gate, input);
        (gate / (1.0 + (-gate).exp()) * dot(up, input)) as f32
    };
    let inner: Vec<f32> = gate.chunks(WIDTH).zip(up.chunks(WIDTH)).map(swiglu).collect();
    down.chunks(inner.len()).map(|row| dot(row, &inner)).collect()
}

fn routes(cpu: &Cpu) -> Routes {
    let (logits, residual) = (random(50, ROWS * EXPERTS), random(51, ROWS * WIDTH));
    let (residual, mut routes) = (rows(&residual, WIDTH), Routes::default());
    cpu.gate(
        &rows(&logits, EXPERTS),
        Gating::new(3),
        Default::default(),
        &residual,
        1.0 / 2048.0,
        &mut routes,
    )
    .unwrap();
    routes
}

fn run(cpu: &Cpu, format: WeightFormat, input: &[f32], routes: &Routes) -> Sums {
    let mut experts = cpu.new_experts(EXPERTS).unwrap();
    for expert in 0..EXPERTS {
        cpu.set_expert(&mut experts, expert, Some(load(cpu, expert, format))).unwrap();
    }
    let (input, mut sums) = (encoded(cpu, input, WIDTH, format.encoding()), Sums::default());
    cpu.run_experts(&experts, &[], &input, routes, &mut Scratch::default(), &mut sums).unwrap();
    sums
}

pub(super) fn layer(cpu: &Cpu, format: WeightFormat, input: &[f32]) -> Vec<f32> {
    let (routes, mut residual) = (routes(cpu), rows(&[0.0; ROWS * WIDTH], WIDTH));
    cpu.combine(&mut residual, &run(cpu, format, input, &routes), &routes, 0.5).unwrap();
    values(&residual)
}

pub(super) fn input() -> Vec<f32> {
    random(52, ROWS * WIDTH)
}

#[test]
fn the_gate_takes_the_top_k_and_names_a_step() {
    let routes = on_every_isa(|cpu| {
        let (logits, residual) = (rows(&[1.0, 3.0, 1.0, -2.0], 4), rows(&[3.0; 7], 7));
        let mut routes = Routes::default();
        cpu.gate(&logits, Gating::new(2), Default::default(), &residual, 0.25, &mut routes)
            .unwrap();
        routes
    });
    assert_eq!(routes.step_exponents, [-1]);
    assert_eq!(routes.pairs.iter().map(|pair| pair.expert).collect::<Vec<_>>(), [1, 0]);
    assert!((routes.pairs[1].weight - 1.0 / (1.0 + 2_f32.exp())).abs() < 1e-6);
}

#[test]
fn an_expert_layer_follows_the_formula() {
    let mut expected = vec![0.0; ROWS * WIDTH];
    for Pair { row, expert, weight } in routes(&cpu(Isa::SCALAR, 1)).pairs {
        let columns = row as usize * WIDTH..(row as usize + 1) * WIDTH;
        let output = by_the_formula(expert as usize, &input()[columns.clone()]);
        for (sum, value) in expected[columns].iter_mut().zip(output) {
            *sum += 0.5 * f64::from(weight) * value;
        }
    }
    let tolerances =
        [(WeightFormat::Bf16, 0.005), (WeightFormat::Q8, 0.02), (WeightFormat::Q4, 0.15)];
    for (format, tolerance) in tolerances {
        let error = relative_error(&on_every_isa(|cpu| layer(cpu, format, &input())), &expected);
        assert!(error < tolerance, "{format}: {error}");
    }
}

#[test]
fn a_dense_block_follows_the_formula() {
    let got = on_every_isa(|cpu| {
        let (mlp, mut out) = (load(cpu, 3, WeightFormat::Bf16), Rows::default());
        let input = encoded(cpu, &input(), WIDTH, Encoding::F32);
        cpu.mlp(&mlp, &[], &input, &mut Scratch::default(), &mut out).unwrap();
        values(&out)
    });
    let expected: Vec<_> = input().chunks(WIDTH).flat_map(|row| by_the_formula(3, row)).collect();
    assert!(relative_error(&got, &expected) < 0.005);
}

#[test]
fn sums_are_the_same_however_the_experts_are_split() {
    let cpu = cpu(Isa::fastest(), 2);
    let whole = run(&cpu, WeightFormat::Q8, &input(), &routes(&cpu));
    for nodes in [2, 3] {
        let mut total = vec![0; ROWS * WIDTH];
        for node in 0..nodes {
            let mut share = routes(&cpu);
            share.pairs.retain(|pair| pair.expert % nodes == node);
            let sums = run(&cpu, WeightFormat::Q8, &input(), &share);
            total.iter_mut().zip(sums.values).for_each(|(total, value)| *total += value);
        }
        assert_eq!(total, whole.values);
    }
}

#[test]
fn so_many_rows_that_strips_are_summed_in_turn_get_the_sums_of_few() {
    const COPIES: u32 = 100;
    let (cpu, format) = (cpu(Isa::fastest(), 1), WeightFormat::Q8);
    let few = routes(&cpu);
    let copy =
        |copy| few.pairs.iter().map(move |it| Pair { row: it.row + copy * ROWS as u32, ..*it });
    let pairs = (0..COPIES).flat_map(copy).collect();
    let many = Routes { pairs, step_exponents: few.step_exponents.repeat(COPIES as usize) };
    let expected = run(&cpu, format, &input(), &few).values.repeat(COPIES as usize);
    assert!(run(&cpu, format, &input().repeat(COPIES as usize), &many).values == expected);
}

#[test]
fn sums_keep_nothing_of_their_last_use() {
    let cpu = cpu(Isa::fastest(), 2);
    let mut sums = run(&cpu, WeightFormat::Q8, &input(), &routes(&cpu));
    sums.mark_faulty(3);
    let (experts, none) =
        (cpu.new_experts(0).unwrap(), Routes { pairs: Vec::new(), ..routes(&cpu) });
    let input = encoded(&cpu, &input(), WIDTH, Encoding::Int8);
    cpu.run_experts(&experts, &[], &input, &none, &mut Scratch::default(), &mut sums).unwrap();
    assert_eq!(sums.rows().collect::<Vec<_>>(), [Some(&[0; WIDTH][..]); ROWS]);
}

#[test]
fn overflow_and_nan_spoil_their_own_rows_only() {
    for format in WeightFormat::ALL {
        let mut spoiled = input();
        spoiled[2 * WIDTH] = f32::NAN;
        spoiled[5 * WIDTH..6 * WIDTH].iter_mut().for_each(|value| *value *= 1e7);
        for isa in Isa::available() {
            let cpu = cpu(isa, 2);
            let (clean, got) = (layer(&cpu, format, &input()), layer(&cpu, format, &spoiled));
            for (row, (clean, got)) in clean.chunks(WIDTH).zip(got.chunks(WIDTH)).enumerate() {
                match row {
                    2 | 5 => assert!(got.iter().all(|value| value.is_nan()), "{format} {isa}"),
                    _ => assert_eq!(clean, got),
                }
            }
        }
    }
}
