//! Tests of weight formats, matrix products, embeddings and the RMS norm.

use super::*;
use crate::cpu::{math::exp, simd::kernel};
use crate::{Form, Input, Norm, Palette, WeightFormat};

fn multiply(
    cpu: &Cpu,
    format: WeightFormat,
    weights: &[f32],
    input: &[f32],
    width: usize,
) -> Vec<f32> {
    let matrix = cpu.load_matrix(&[tensor(weights, width)], format).unwrap();
    let mut out = Rows::default();
    cpu.product(&matrix, &encoded(cpu, input, width, format.encoding()), &mut out).unwrap();
    values(&out)
}

#[test]
fn products_follow_the_formula_at_any_shape() {
    let tolerances =
        [(WeightFormat::Bf16, 0.004), (WeightFormat::Q8, 0.012), (WeightFormat::Q4, 0.1)];
    for (format, tolerance) in tolerances {
        for (outputs, width, count) in [(9, 1, 2), (17, 33, 5), (70, 95, 13), (64, 128, 9)] {
            let (weights, input) = (random(1, outputs * width), random(2, count * width));
            let got = on_every_isa(|cpu| multiply(cpu, format, &weights, &input, width));
            let expected: Vec<_> = input
                .chunks(width)
                .flat_map(|x| weights.chunks(width).map(|w| dot(w, x)))
                .collect();
            let error = relative_error(&got, &expected);
            assert!(error < tolerance, "{format} {outputs}×{width}: {error}");
        }
    }
}

#[test]
fn a_row_does_not_depend_on_its_batch() {
    let (weights, input) = (random(3, 40 * 70), random(4, 13 * 70));
    for format in WeightFormat::ALL {
        on_every_isa(|cpu| {
            let all = multiply(cpu, format, &weights, &input, 70);
            for count in 1..13 {
                let last = multiply(cpu, format, &weights, &input[(13 - count) * 70..], 70);
                assert_eq!(last, all[(13 - count) * 40..]);
            }
            all
        });
    }
}

#[test]
fn the_largest_levels_do_not_saturate() {
    for format in [WeightFormat::Q8, WeightFormat::Q4, WeightFormat::Astc, WeightFormat::Palette4] {
        for (weight, value) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)] {
            // One opposite weight puts all the others on q4's highest level.
            let mut weights = [weight; 32];
            weights[0] = -1.01 * weight;
            let got = on_every_isa(|cpu| multiply(cpu, format, &weights, &[value; 32], 32));
            assert!((got[0] / (weight * value) - 30.0).abs() < 0.5, "{format}: {got:?}");
        }
    }
}

#[test]
fn stored_rows_give_the_products_of_their_weights() {
    for format in WeightFormat::ALL.into_iter().filter(|format| *format != WeightFormat::Bf16) {
        for (outputs, width) in [(9, 1), (17, 33), (40, 290), (33, 650)] {
            let (floats, input) = (random(1, outputs * width), random(2, 7 * width));
            let stored = || tensor(&floats, width).rounded(format).unwrap();
            let weights = stored().to_floats().unwrap();
            let exact: Vec<_> = floats.iter().map(|&weight| f64::from(weight)).collect();
            assert!(
                relative_error(&weights, &exact) < 1.6 / f64::from(1 << format.code_bits()) + 0.05,
                "{format}"
            );
            let got = on_every_isa(|cpu| {
                let matrix = cpu.load_matrix(&[stored()], format).unwrap();
                let mut out = Rows::default();
                assert_eq!(unpacked(&matrix), weights);
                cpu.product(&matrix, &encoded(cpu, &input, width, Encoding::Int8), &mut out)
                    .unwrap();
                assert_eq!(values(&out), multiply(cpu, format, &floats, &input, width));
                values(&out)
            });
            let expected: Vec<_> = input
                .chunks(width)
                .flat_map(|x| weights.chunks(width).map(|w| dot(w, x)))
                .collect();
            assert!(relative_error(&got, &expected) < 0.006, "{format} {outputs}×{width}");
        }
    }
}

#[test]
fn stored_rows_that_kernels_cannot_take_are_refused() {
    let refusal = |form: Form| {
        Tensor::of_form(form, 1, 32, vec![0; form.row_bytes(32)]).err().unwrap().to_string()
    };
    assert!(refusal(Form::Coded(WeightFormat::Astc, Palette::default())).contains("another mode"));
    let wide = Palette { levels: [32; 16], ..Palette::default() };
    assert!(refusal(Form::Coded(WeightFormat::Palette2, wide)).contains("too large"));
    let stored = tensor(&random(1, 32), 32).rounded(WeightFormat::Palette2).unwrap();
    let parts = [stored, tensor(&random(2, 32), 32)];
    let loaded = cpu(Isa::fastest(), 1).load_matrix(&parts, WeightFormat::Palette2);
    assert_eq!(loaded.err().unwrap().to_string(), "its parts are stored unlike");
}

#[test]
fn stored_rows_of_another_format_are_rounded_as_their_values_are() {
    let cpu = cpu(Isa::fastest(), 1);
    let stored = || tensor(&random(1, 3 * 70), 70).rounded(WeightFormat::Q4).unwrap();
    for format in [WeightFormat::Bf16, WeightFormat::Q8, WeightFormat::Palette3] {
        let parts = [stored(), tensor(&stored().to_floats().unwrap(), 70)];
        let weights = unpacked(&cpu.load_matrix(&parts, format).unwrap());
        assert_eq!(weights[..3 * 70], weights[3 * 70..], "{format}");
    }
}

#[test]
fn mxfp4_keeps_whatever_it_can_hold() {
    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    // Each row has another largest code, and another scale.
    let weight = |index: usize| {
        let (row, sign) = (index / 32, if index.is_multiple_of(3) { -1.0 } else { 1.0 });
        sign * magnitudes[index % (row % 8 + 1)] * 2_f32.powi(row as i32 - 20)
    };
    let weights: Vec<f32> = (0..24 * 32).map(weight).collect();
    let load = |cpu: &Cpu| cpu.load_matrix(&[tensor(&weights, 32)], WeightFormat::Mxfp4).unwrap();
    assert_eq!(on_every_isa(|cpu| unpacked(&load(cpu))), weights);
    let full =
        on_every_isa(|cpu| multiply(cpu, WeightFormat::Mxfp4, &[6.0; 32], &[-127.0; 32], 32));
    assert_eq!(full, [-6.0 * 127.0 * 32.0]);
}

#[test]
fn every_source_type_packs_to_the_same_weights() {
    let exact: Vec<f32> = (-35..35).map(|step| step as f32 / 8.0).collect();
    let halves = |convert: fn(f32) -> [u8; 2]| exact.iter().flat_map(|&v| convert(v)).collect();
    let parts = [
        tensor(&exact, 35),
        Tensor::new(Dtype::Bf16, 2, 35, halves(|v| half::bf16::from_f32(v).to_le_bytes())).unwrap(),
        Tensor::new(Dtype::F16, 2, 35, halves(|v| half::f16::from_f32(v).to_le_bytes())).unwrap(),
    ];
    let got = on_every_isa(|cpu| unpacked(&cpu.load_matrix(&parts, WeightFormat::Bf16).unwrap()));
    assert_eq!(got, exact.repeat(3));
}

#[test]
fn weights_that_are_not_finite_are_refused() {
    for format in WeightFormat::ALL {
        for bad in [f32::NAN, f32::INFINITY, -f32::MAX] {
            let mut weights = random(5, 80);
            weights[77] = bad;
            let packed = cpu(Isa::fastest(), 1).load_matrix(&[tensor(&weights, 40)], format);
            assert!(matches!(packed, Err(crate::Error::NonFinite(_))), "{format} took {bad}");
        }
    }
}

#[test]
fn a_wrong_shape_is_an_error_with_both_sizes() {
    let cpu = cpu(Isa::fastest(), 1);
    let matrix = cpu.load_matrix(&[tensor(&random(1, 80), 40)], WeightFormat::Q8).unwrap();
    let input = encoded(&cpu, &random(2, 41), 41, Encoding::Int8);
    let error = cpu.product(&matrix, &input, &mut Rows::default()).unwrap_err();
    assert_eq!(error.to_string(), "product: expected width 40, got 41");
}

#[test]
fn operands_survive_the_wire() {
    let cpu = cpu(Isa::fastest(), 1);
    for format in [WeightFormat::Bf16, WeightFormat::Q4] {
        let (weights, input, encoding) = (random(1, 5 * 45), random(2, 3 * 45), format.encoding());
        let bytes = encoded(&cpu, &input, 45, encoding).to_bytes();
        let received = Operand::from_bytes(encoding, 3, 45, &bytes).unwrap();
        let (matrix, mut out) = (cpu.load_matrix(&[tensor(&weights, 45)], format), Rows::default());
        cpu.product(&matrix.unwrap(), &received, &mut out).unwrap();
        assert_eq!(values(&out), multiply(&cpu, format, &weights, &input, 45));
        assert!(Operand::from_bytes(encoding, 3, 45, &bytes[1..]).is_err());
    }
    assert!(Operand::from_bytes(Encoding::Int8, 1, 32, &[0x80; 36]).is_err());
}

#[test]
fn an_embedding_stands_in_for_a_token() {
    let cpu = cpu(Isa::fastest(), 1);
    let table = cpu.load_matrix(&[tensor(&random(1, 20 * 37), 37)], WeightFormat::Q8).unwrap();
    let (row, mut out) = (&unpacked(&table)[18 * 37..][..37], Rows::default());
    cpu.embed(&table, &[Input::Token(18), Input::Embedding(row)], 2.0, &mut out).unwrap();
    assert_eq!(out.row(0), out.row(1));
    assert_eq!(out.row(0)[5], 2.0 * row[5]);
    assert!(cpu.embed(&table, &[Input::Token(20)], 1.0, &mut out).is_err());
}

#[test]
fn rms_norm_follows_the_formula() {
    let (input, weight) = (random(1, 3 * 45), random(2, 45));
    let got = on_every_isa(|cpu| {
        let mut out = Rows::default();
        cpu.rms_norm(&rows(&input, 45), &weight, Norm::new(0.1), &mut out).unwrap();
        values(&out)
    });
    let normed = input.chunks(45).flat_map(|row| {
        let rms = (dot(row, row) / 45.0 + 0.1).sqrt();
        row.iter().zip(&weight).map(move |(&x, &w)| f64::from(x * w) / rms)
    });
    assert!(relative_error(&got, &normed.collect::<Vec<_>>()) < 1e-6);
}

#[test]
fn exp_is_accurate_and_exact_at_its_ends() {
    kernel! {
        fn exp_of(simd, x: f32) -> f32 {
            simd.store(exp(simd, simd.splat(x)))[0]
        }
    }
    let inputs: Vec<f32> = random(1, 2000).iter().map(|x| x * 87.0).collect();
    let got = on_every_isa(|cpu| {
        assert_eq!([0.0, -88.0, f32::NEG_INFINITY].map(|x| exp_of(cpu.isa, x)), [1.0, 0.0, 0.0]);
        assert!(exp_of(cpu.isa, f32::NAN).is_nan());
        inputs.iter().map(|&x| exp_of(cpu.isa, x)).collect::<Vec<_>>()
    });
    for (x, got) in inputs.iter().zip(got) {
        assert!(got.to_bits().abs_diff((f64::from(*x).exp() as f32).to_bits()) <= 2, "exp({x})");
    }
}
