//! Tests of rounding, of the choice of widths and of calibration excerpts.

use std::num::NonZeroUsize;
use std::process::Command;

use half::{bf16, f16};
use ndarray::Array2;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use trackyard_kernels::WeightFormat::{self, *};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Encoding, LoadWeights, MatrixOps, RowOps, astc};
use trackyard_model::{ModelSpec, Weights};

use crate::calibration::openings;
use crate::linear::Moments;
use crate::rounding::Rounded;
use crate::{Recipe, excerpts, widths};

const WIDTH: usize = 150;

/// Returns nearly normally distributed values with a variance of one.
fn normal(seed: u64, rows: usize, columns: usize) -> Array2<f32> {
    let mut generator = StdRng::seed_from_u64(seed);
    Array2::from_shape_simple_fn((rows, columns), || {
        (0..12).map(|_| generator.random::<f32>() - 0.5).sum()
    })
}

/// Returns rows with a few strong directions, as real activations have.
fn inputs(seed: u64, rows: usize) -> Array2<f32> {
    normal(seed, rows, 12).dot(&normal(0, 12, WIDTH)) + normal(seed + 1, rows, WIDTH)
}

fn factor(rows: &Array2<f32>) -> Option<Array2<f32>> {
    let mut moments = Moments::new(WIDTH);
    moments.add(rows);
    moments.factor()
}

/// Returns the relative squared error of the outputs for `rows`, with the weights as they are read
/// back from a file.
fn error(
    rows: &Array2<f32>,
    format: WeightFormat,
    factor: Option<Array2<f32>>,
    rank: usize,
) -> f32 {
    let exact = normal(1, 70, WIDTH) * 0.02;
    let rounded = Rounded::new(&exact, format, factor.as_ref());
    let matrix = |shape, values| Array2::from_shape_vec(shape, values).unwrap();
    let recovery = rounded.recovery(rank);
    let weights = matrix(exact.dim(), rounded.tensor(0..70).unwrap().to_floats().unwrap())
        + matrix((70, rank), recovery.expand).dot(&matrix((rank, WIDTH), recovery.shrink));
    rows.dot(&(weights - &exact).t()).pow2().sum() / rows.dot(&exact.t()).pow2().sum()
}

#[test]
fn every_format_is_as_exact_as_its_bits_allow() {
    let limits = [
        (Q8, 4e-5),
        (Q4, 0.0068),
        (Astc, 0.041),
        (Palette2, 0.1),
        (Palette3, 0.025),
        (Palette4, 0.0063),
    ];
    for (format, limit) in limits {
        let error = error(&Array2::eye(WIDTH), format, None, 0);
        assert!(error < limit, "{format}: {error}");
    }
}

#[test]
fn feedback_and_recovery_each_help_on_rows_that_they_have_not_seen() {
    let (seen, unseen) = (inputs(2, 3000), inputs(4, 500));
    for format in [Q8, Q4, Astc, Palette3] {
        let [plain, fed, recovered] = [(None, 0), (factor(&seen), 0), (factor(&seen), 8)]
            .map(|(factor, rank)| error(&unseen, format, factor, rank));
        assert!(fed < 0.4 * plain && recovered < 0.8 * fed, "{format}: {plain} {fed} {recovered}");
    }
}

#[test]
fn a_few_rows_do_no_harm_to_other_text() {
    let other = normal(6, 500, WIDTH);
    for rows in [1, 3, 20] {
        let [plain, fed] =
            [None, factor(&inputs(2, rows))].map(|it| error(&other, Palette3, it, 0));
        assert!(fed < 1.1 * plain, "{rows} rows: {plain} {fed}");
    }
    assert!(factor(&Array2::zeros((5, WIDTH))).is_none());
}

#[test]
fn a_rank_beyond_the_matrix_takes_all_error_out() {
    assert!(error(&inputs(2, 50), Palette2, None, 100) < 1e-6);
}

#[test]
fn an_outlier_that_no_sample_meets_is_kept_and_spares_its_row() {
    let mut exact = normal(1, 400, 1024);
    exact[[1, 700]] = -12.0;
    let got = Rounded::new(&exact, Palette3, None).tensor(1..2).unwrap().to_floats().unwrap();
    let others: f32 = (0..512).map(|at| (got[at] - exact[[1, at]]).powi(2)).sum();
    assert!((got[700] + 12.0).abs() < 0.5 && others / 512.0 < 0.035, "{} {others}", got[700]);
}

#[test]
fn openings_keep_a_start_token() {
    let of = |firsts: [u32; 2]| {
        openings(&firsts.map(|first| (0..9).map(|at| first + at).collect())).collect::<Vec<_>>()
    };
    assert_eq!(of([0, 20]), [[1], [21]]);
    assert_eq!(of([5, 5]), [[5, 6], [5, 6]]);
}

#[test]
fn zeros_and_outliers_survive() {
    let mut exact = normal(1, 3, WIDTH);
    exact.row_mut(0).fill(0.0);
    exact[[1, 7]] = 300.0;
    for format in [Q4, Astc, Palette2, Palette4] {
        let got = Rounded::new(&exact, format, None).tensor(0..3).unwrap().to_floats().unwrap();
        assert!(got[..WIDTH].iter().all(|&weight| weight == 0.0), "{format}");
        assert!((got[WIDTH + 7] - 300.0).abs() < 30.0, "{format}: {}", got[WIDTH + 7]);
    }
}

/// Decodes an image that has `rows` as its rows of blocks. Returns the top eight bits of each
/// texel.
fn decode_with_astcenc(rows: &[&[u8]]) -> Vec<Vec<i32>> {
    let blocks = rows[0].len() / astc::BYTES;
    let folder = tempfile::tempdir().unwrap();
    let mut file = vec![0x13, 0xab, 0xa1, 0x5c, 6, 6, 1];
    file.extend(
        [6 * blocks, 6 * rows.len(), 1].iter().flat_map(|side| side.to_le_bytes()[..3].to_vec()),
    );
    std::fs::write(folder.path().join("in.astc"), [file, rows.concat()].concat()).unwrap();
    // The output is f16, since versions of astcenc differ in how they round to bytes.
    let run =
        Command::new("astcenc").args(["-dh", "in.astc", "out.ktx"]).current_dir(&folder).output();
    assert!(run.as_ref().expect("astcenc is installed").status.success(), "{run:?}");
    let image = std::fs::read(folder.path().join("out.ktx")).unwrap();
    let (header, texels) = (68, rows.len() * blocks * astc::TEXELS);
    let pixels: Vec<_> = image[header..].chunks((image.len() - header) / texels).collect();
    let texel = |row: usize, column: usize| {
        let pixel = pixels[(6 * row + column % 36 / 6) * 6 * blocks + column / 36 * 6 + column % 6];
        ((f16::from_le_bytes([pixel[0], pixel[1]]).to_f32() * 256.0) as i32).min(255)
    };
    (0..rows.len()).map(|row| (0..blocks * 36).map(|column| texel(row, column)).collect()).collect()
}

#[test]
fn astcenc_decodes_the_weights_that_the_kernels_multiply_by() {
    let (rows, width) = (200, 700);
    let rounded = Rounded::new(&normal(1, rows, width).powi(3), Astc, None);
    let stored = rounded.tensor(0..rows).unwrap().into_bytes();
    let (blocks, scales): (Vec<&[u8]>, Vec<&[u8; 2]>) =
        stored.chunks(stored.len() / rows).map(|row| row.split_last_chunk().unwrap()).unzip();
    let expected = decode_with_astcenc(&blocks);
    let identity = Array2::eye(width).into_raw_vec_and_offset().0;
    for isa in Isa::available() {
        let cpu = Cpu::new(isa, NonZeroUsize::MIN).unwrap();
        let mut input = Default::default();
        let mut operand = Default::default();
        let mut out = Default::default();
        let matrix = cpu.load_matrix(&[rounded.tensor(0..rows).unwrap()], Astc).unwrap();
        cpu.upload_rows(&identity, width, &mut input).unwrap();
        cpu.encode(&input, Encoding::Int8, &mut operand).unwrap();
        cpu.product(&matrix, &operand, &mut out).unwrap();
        for (at, weight) in cpu.download_rows(&out).unwrap().into_iter().enumerate() {
            let level = weight / bf16::from_le_bytes(*scales[at % rows]).to_f32();
            assert!(
                (level - (expected[at % rows][at / rows] - 64) as f32).abs() < 1e-3,
                "{isa}, {at}"
            );
        }
    }
}

#[test]
fn bits_go_where_they_matter() {
    let config = json!({
        "model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 1024,
        "num_hidden_layers": 1, "num_local_experts": 3,
    });
    let spec = ModelSpec::from_config(config, None).unwrap();
    let choose = |bits| {
        let recipe = Recipe { format: Weights::Palette, bits, recovery_rank: 0 };
        widths::choose(&spec, recipe, vec![vec![[2.0, 1.0], [200.0, 100.0], [20.0, 10.0]]])
    };
    assert_eq!([2.15, 3.15, 9.0].map(choose), [["222222"], ["224433"], ["444444"]]);
}

#[test]
fn excerpts_come_from_all_over_a_text() {
    let text = ["é".repeat(49_001), "z".repeat(100_000)].concat();
    let chars = |text: &str| Ok(text.chars().map(u32::from).collect());
    let all = excerpts(&text, 1000, 300, chars).unwrap();
    let kinds: Vec<_> = all.iter().map(|it| (it.len(), char::from_u32(it[0]).unwrap())).collect();
    assert_eq!(kinds, [(300, 'é'), (300, 'é'), (300, 'z'), (100, 'z')]);
    assert!(excerpts(" \n", 1000, 300, chars).is_err());
}
