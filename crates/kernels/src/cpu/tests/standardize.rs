//! Tests of GELU and the layer norm.

use super::*;

const WIDTH: usize = 53;

fn input() -> Vec<f32> {
    random(1, 3 * WIDTH).iter().map(|value| 6.0 * value).collect()
}

pub(super) fn outputs(cpu: &Cpu) -> Vec<f32> {
    let (mut input, mut out) = (rows(&input(), WIDTH), Rows::default());
    cpu.squash(&mut input, 1.0, crate::Squash::Gelu, 1.0).unwrap();
    cpu.layer_norm(&input, &[random(2, WIDTH), random(3, WIDTH)], 0.1, &mut out).unwrap();
    values(&out)
}

#[test]
fn gelu_and_layer_norm_follow_their_formulas() {
    let slope = (2.0 / std::f64::consts::PI).sqrt();
    let gelu = |x: f64| 0.5 * x * (1.0 + (slope * (x + 0.044715 * x.powi(3))).tanh());
    let (weights, biases) = (random(2, WIDTH), random(3, WIDTH));
    for (input, found) in input().chunks(WIDTH).zip(on_every_isa(outputs).chunks(WIDTH)) {
        let row: Vec<_> = input.iter().map(|&x| gelu(x.into())).collect();
        let mean = row.iter().sum::<f64>() / WIDTH as f64;
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / WIDTH as f64;
        for (((x, found), weight), bias) in row.iter().zip(found).zip(&weights).zip(&biases) {
            let expected = ((x - mean) / (variance + 0.1).sqrt()) as f32 * weight + bias;
            assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
        }
    }
}
