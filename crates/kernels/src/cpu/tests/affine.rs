//! Tests of the affine formats. `trackyard-model` holds their values to the `gguf` package's.

use half::f16;

use super::*;
use crate::cpu::mlp::Scratch;
use crate::{
    Affine, Error, Form, Input, MatrixShape, MlpShape, Pair, Palette, Routes, Sums, SuperBlock,
    WeightFormat,
};

fn stored(
    format: Affine,
    rows: usize,
    columns: usize,
    mut block: impl FnMut(usize) -> SuperBlock,
) -> Tensor {
    let (mut bytes, mut index) = (Vec::new(), 0..);
    for _ in 0..rows {
        format.write_row(columns, 1.0 / 64.0, &mut bytes, &mut |_, parts| {
            *parts = block(index.next().unwrap());
        });
    }
    let form = Form::Coded(WeightFormat::Affine(format), Palette::default());
    Tensor::of_form(form, rows, columns, bytes).unwrap()
}

/// Returns a matrix in which codes and multipliers take all of their values.
fn weights(format: Affine, seed: u64, rows: usize, columns: usize) -> Tensor {
    stored(format, rows, columns, |index| {
        let noise = random(seed << 32 | index as u64, 290);
        let byte = |at: usize| (noise[at] * 128.0).floor() as i8;
        let mut others = (0..290).cycle().map(|at| byte(at).cast_unsigned());
        let others = SuperBlock::from_noise(|| others.next().unwrap());
        if format == Affine::Nvfp4 {
            return others;
        }
        SuperBlock {
            scale: f16::from_f32(noise[288] / 16384.0),
            offset: f16::from_f32(noise[289] / 2048.0),
            scale_multipliers: std::array::from_fn(|span| byte(256 + span)),
            offset_multipliers: std::array::from_fn(|span| byte(272 + span)),
            codes: std::array::from_fn(|column| byte(column).cast_unsigned()),
            ..others
        }
    })
}

/// Returns the values that a product sees of `input`.
fn dequantized(input: &Operand) -> Vec<f32> {
    let blocks = (0..input.rows).flat_map(|row| input.integer_row(row));
    blocks.flat_map(|block| block.values.map(|level| f32::from(level) * block.scale)).collect()
}

fn product(cpu: &Cpu, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    let (input, mut out) =
        (encoded(cpu, input, matrix.shape.columns, Encoding::Int8), Rows::default());
    cpu.product(matrix, &input, &mut out).unwrap();
    values(&out)
}

fn load(cpu: &Cpu, format: Affine, weights: Tensor) -> Matrix {
    cpu.load_matrix(&[weights], WeightFormat::Affine(format)).unwrap()
}

#[test]
fn formats_are_listed_in_the_order_of_their_numbers() {
    assert!(Affine::ALL.into_iter().map(|format| format as usize).eq(0..Affine::ALL.len()));
}

#[test]
fn products_follow_the_formula_in_any_batch() {
    const ROWS: usize = 13;
    for format in Affine::ALL {
        // The width ends in the middle of a chunk, and the outputs in the middle of a panel.
        let (outputs, width) = (37, 512 + format.super_block_columns());
        let (input, bias) = (random(2, ROWS * width), random(3, outputs));
        let stored = || weights(format, 1, outputs, width);
        let floats = stored().to_floats().unwrap();
        let got = on_every_isa(|cpu| {
            let matrix = load(cpu, format, stored().with_bias(&tensor(&bias, 1)).unwrap());
            assert_eq!(unpacked(&matrix), floats);
            let all = product(cpu, &matrix, &input);
            for first in ROWS - 7..ROWS {
                assert_eq!(product(cpu, &matrix, &input[first * width..]), all[first * outputs..]);
            }
            all
        });
        let seen = dequantized(&encoded(&cpu(Isa::SCALAR, 1), &input, width, Encoding::Int8));
        let row = |x| floats.chunks(width).zip(&bias).map(move |(w, &b)| dot(w, x) + f64::from(b));
        let error = relative_error(&got, &seen.chunks(width).flat_map(row).collect::<Vec<_>>());
        assert!(error < 1e-6, "{format:?}: {error}");
    }
}

#[test]
fn the_largest_levels_do_not_saturate() {
    for format in Affine::ALL {
        let width = format.super_block_columns();
        // The rows have every code of four bits, the extremes of eight, and every entry of a grid.
        let block = |row: usize| SuperBlock {
            scale: f16::ONE,
            group_scale: 1.0,
            codes: [[row as u8 % 16, 0x7f, 0x80, 0xff][row / 16 % 4]; 256],
            indices: [row as u16; 64],
            ..Default::default()
        };
        let stored = || stored(format, 2048, width, block);
        let input = [vec![127.0; width], vec![-127.0; width]].concat();
        let floats = stored().to_floats().unwrap();
        let row = |x| floats.chunks(width).map(move |w| dot(w, x) as f32);
        let expected: Vec<_> = input.chunks(width).flat_map(row).collect();
        on_every_isa(|cpu| {
            let matrix = load(cpu, format, stored());
            assert_eq!(product(cpu, &matrix, &input), expected, "{format:?}");
            assert_eq!(product(cpu, &matrix, &input[..width]), expected[..2048], "{format:?}");
        });
    }
}

#[test]
fn heads_and_embeddings_read_the_same_weights() {
    let (cpu, format, input) = (cpu(Isa::fastest(), 2), Affine::Q6K, random(1, 2 * 256));
    let own = WeightFormat::Affine(format);
    let shape = MatrixShape { rows: 64, columns: 256, format: own, has_bias: false };
    let (mut matrix, mut out, mut expected) =
        (cpu.new_matrix(shape).unwrap(), Rows::default(), Vec::new());
    for (head, input) in input.chunks(256).enumerate() {
        let stored = || weights(format, head as u64, 20, 256);
        cpu.write_rows(&mut matrix, 32 * head, &[stored()]).unwrap();
        expected.extend(product(&cpu, &load(&cpu, format, stored()), input));
    }
    let mut operand = Operand::default();
    cpu.product_by_head(&matrix, 20, &rows(&input, 512), &mut operand, &mut out).unwrap();
    assert_eq!(values(&out), expected);
    cpu.embed(&matrix, &[Input::Token(32 + 19)], 1.0, &mut out).unwrap();
    assert_eq!(values(&out), weights(format, 1, 20, 256).to_floats().unwrap()[19 * 256..]);
}

#[test]
fn an_expert_follows_the_formula_and_survives_its_export() {
    let (cpu, input) = (cpu(Isa::fastest(), 2), random(1, 3 * 256));
    let [first, second, third] = [Affine::Q4K, Affine::Q3K, Affine::Q5_0];
    let parts =
        [weights(first, 1, 96, 256), weights(second, 2, 96, 256), weights(third, 3, 256, 96)];
    let (formats, swiglu) = ([first, second, third].map(WeightFormat::Affine), Default::default());
    let mut experts = cpu.new_experts(2).unwrap();
    cpu.set_expert(&mut experts, 0, Some(cpu.load_mlp(&parts, formats, swiglu).unwrap())).unwrap();
    let mut packed = Vec::new();
    cpu.export_expert(&experts, 0, &mut packed).unwrap();
    let shape =
        MlpShape { width: 256, inner: 96, formats, has_bias: false, swiglu, recovery_rank: 0 };
    assert_eq!(packed.len(), shape.bytes());
    let imported = cpu.import_mlp(shape, &packed).unwrap();

    let (operand, mut out) = (encoded(&cpu, &input, 256, Encoding::Int8), Rows::default());
    cpu.mlp(&imported, &[], &operand, &mut Scratch::default(), &mut out).unwrap();
    let [gate, up, down] = parts.map(|part| part.to_floats().unwrap());
    let row = |x| {
        let silu = |gate: f64| gate / (1.0 + (-gate).exp());
        let both = gate.chunks(256).zip(up.chunks(256));
        let inner: Vec<_> = both.map(|(g, u)| (silu(dot(g, x)) * dot(u, x)) as f32).collect();
        down.chunks(96).map(move |w| dot(w, &inner))
    };
    let expected: Vec<_> = input.chunks(256).flat_map(row).collect();
    assert!(relative_error(&values(&out), &expected) < 0.02);

    cpu.set_expert(&mut experts, 1, Some(imported)).unwrap();
    let [original, copy] = [0, 1].map(|expert| {
        let pairs = (0..3).map(|row| Pair { row, expert, weight: 1.0 }).collect();
        let (routes, mut sums) = (Routes { pairs, step_exponents: vec![-24; 3] }, Sums::default());
        cpu.run_experts(&experts, &[], &operand, &routes, &mut Scratch::default(), &mut sums)
            .unwrap();
        sums.values.iter().map(|&steps| steps as f32 / (1 << 24) as f32).collect::<Vec<_>>()
    });
    assert_eq!(original, copy);
    assert!(relative_error(&copy, &expected) < 0.02);
}

#[test]
fn most_affine_formats_take_only_their_own_blocks_and_bad_ones_are_refused() {
    let (cpu, format) = (cpu(Isa::fastest(), 1), WeightFormat::Affine(Affine::Q3K));
    for other in [tensor(&random(1, 256), 256), weights(Affine::Q5K, 1, 1, 256)] {
        assert!(other.rounded(format).is_err());
        assert!(cpu.load_matrix(&[other], format).err().unwrap().to_string().contains("--weights"));
    }
    let format = WeightFormat::Affine(Affine::Q4K);
    let refusal = |part| cpu.load_matrix(&[part], format).err().unwrap();
    for (scale, offset) in [(f16::NAN, f16::ONE), (f16::ONE, f16::INFINITY)] {
        let bad =
            stored(Affine::Q4K, 1, 256, |_| SuperBlock { scale, offset, ..Default::default() });
        assert!(matches!(refusal(bad), Error::NonFinite("q4_k")));
    }
    let block = |_| SuperBlock {
        group_scale: f32::NAN,
        scale_multipliers: [0x7f; 16],
        ..Default::default()
    };
    for own in [Affine::Int4Bf16, Affine::Int8G64, Affine::Nvfp4] {
        let loaded = cpu.load_matrix(&[stored(own, 1, 64, block)], WeightFormat::Affine(own));
        assert!(matches!(loaded, Err(Error::NonFinite(_))));
    }
    let form = Form::Coded(format, Palette::default());
    assert!(Tensor::of_form(form, 1, 224, vec![0; form.row_bytes(224)]).is_err());
}

#[test]
fn columns_keep_their_codes_only_between_whole_blocks() {
    let plain = [WeightFormat::Q8, WeightFormat::Q4, WeightFormat::Mxfp4];
    let plain = plain.map(|format| (tensor(&random(1, 3 * 768), 768).rounded(format).unwrap(), 32));
    let affine = Affine::ALL.map(|it| (weights(it, 1, 3, 768), it.super_block_columns()));
    for (whole, unit) in plain.into_iter().chain(affine) {
        let (cut, floats) = (whole.with_columns(unit..3 * unit).unwrap(), whole.to_floats());
        let rows = floats.as_ref().unwrap().chunks(768);
        let expected: Vec<_> = rows.flat_map(|row| row[unit..3 * unit].to_vec()).collect();
        assert!(cut.form() == whole.form() && cut.to_floats().unwrap() == expected);
        for columns in [unit / 2..2 * unit, 0..unit + unit / 2, 0..768 + unit, unit..unit] {
            assert!(whole.with_columns(columns).is_none());
        }
    }
}

/// Returns results of these formats, for `pinned.rs`.
pub(super) fn outputs(cpu: &Cpu, formats: &[Affine]) -> Vec<f32> {
    let matrix = |format| load(cpu, format, weights(format, 1, 20, 256));
    formats.iter().flat_map(|&it| product(cpu, &matrix(it), &random(2, 3 * 256))).collect()
}

#[test]
fn floats_round_closely_and_alike_on_every_cpu() {
    // Three uniform values add up to a bell, as weights do.
    let bell = |scale: f32| {
        random(1, 3 * 20 * 512)
            .chunks(3)
            .map(|it| scale * it.iter().sum::<f32>())
            .collect::<Vec<_>>()
    };
    // Rounding each span between its extremes would leave errors of 0.075, 0.036 and 0.018.
    for (format, bound) in [(Affine::Q4K, 0.07), (Affine::Q5K, 0.035), (Affine::Q6K, 0.017)] {
        let load = |cpu: &Cpu, values: &[f32]| {
            cpu.load_matrix(&[tensor(values, 512)], WeightFormat::Affine(format))
        };
        for scale in [0.005, 30.0] {
            let mut values = bell(scale);
            values[..300].fill(0.0);
            values[512..768].fill(scale);
            let got = on_every_isa(|cpu| unpacked(&load(cpu, &values).unwrap()));
            let error =
                relative_error(&got, &Vec::from_iter(values.iter().map(|&it| f64::from(it))));
            assert!(error < bound && got[..256] == [0.0; 256], "{format:?} at {scale}: {error}");
        }
        for bad in [f32::NAN, f32::INFINITY, 1e30] {
            let mut values = bell(1.0);
            values[700] = bad;
            assert!(
                matches!(load(&cpu(Isa::fastest(), 1), &values), Err(Error::NonFinite(_))),
                "{bad}"
            );
        }
    }
}
