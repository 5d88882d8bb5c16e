//! Holds the types to the `gguf` package, through `tests/fixtures/make_ggml_types.py`.

use std::num::NonZeroUsize;

use sha2::{Digest, Sha256};
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Input, LoadWeights, RowOps};

use super::*;

const BLOCKS: usize = 384;
const ROWS: usize = 32;

/// Returns the first random blocks whose values are finite and not all nearly zero.
fn random_blocks(kind: GgmlType) -> Vec<u8> {
    let block = |seed: usize| {
        let noise = (0..).flat_map(|part: usize| Sha256::digest(format!("{seed} {part}")));
        let bytes: Vec<u8> = noise.take(kind.block_bytes).collect();
        let values = kind.decode(1, kind.block_weights, bytes.clone()).unwrap().to_floats().ok()?;
        values.iter().any(|value| value.abs() > 1e-35).then_some(bytes)
    };
    (0..2 * BLOCKS).filter_map(block).take(BLOCKS).flatten().collect()
}

fn decoded(kind: GgmlType) -> Tensor {
    kind.decode(ROWS, BLOCKS / ROWS * kind.block_weights, random_blocks(kind)).unwrap()
}

#[test]
fn every_type_has_the_values_of_the_gguf_package_or_is_refused_by_name() {
    let expected: Vec<(u32, String, Option<String>)> =
        serde_json::from_str(include_str!("expected.json")).unwrap();
    assert_eq!(expected.iter().filter(|it| it.2.is_some()).count(), TYPES.len());
    for (id, name, digest) in expected {
        let Some(digest) = digest else {
            let found = if name == "I32" { Ok(GgmlType::WHOLE_NUMBERS) } else { Err(name) };
            assert_eq!(GgmlType::from_id(id), found);
            continue;
        };
        let kind = GgmlType::from_id(id).unwrap();
        assert_eq!(GgmlType::from_name(&name), Some(kind));
        let values = decoded(kind).to_floats().unwrap();
        let bytes: Vec<u8> = values.iter().flat_map(|value| (value + 0.0).to_le_bytes()).collect();
        assert_eq!(hex::encode(Sha256::digest(bytes))[..16], digest, "{name}");
    }
    assert_eq!(GgmlType::from_id(999), Err("type 999".into()));
}

#[test]
fn exact_formats_hold_the_same_values_in_at_most_5_percent_more_memory() {
    let cpu = Cpu::new(Isa::fastest(), NonZeroUsize::MIN).unwrap();
    for kind in TYPES {
        assert_eq!(kind.exact_format().is_some(), kind.is_quantized());
        let Some(format) = kind.exact_format() else { continue };
        let in_file = ROWS * kind.row_bytes(256).unwrap();
        assert!(100 * format.matrix_bytes(ROWS, 256) <= 105 * in_file, "{format}");
        let mut bytes = random_blocks(kind);
        if format == WeightFormat::Mxfp4 {
            // The kernels refuse the few largest exponents.
            bytes.iter_mut().step_by(kind.block_bytes).for_each(|it| *it = (*it).min(250));
        }
        let tensor = kind.decode(ROWS, BLOCKS / ROWS * kind.block_weights, bytes).unwrap();
        assert!(matches!(tensor.form(), Form::Coded(own, _) if own == format));
        let (values, mut out) = (tensor.to_floats().unwrap(), Default::default());
        let tokens: Vec<_> = (0..ROWS as u32).map(Input::Token).collect();
        cpu.embed(&cpu.load_matrix(&[tensor], format).unwrap(), &tokens, 1.0, &mut out).unwrap();
        assert!(cpu.download_rows(&out).unwrap() == values, "{format}");
    }
}

#[test]
fn bytes_that_are_not_whole_rows_are_refused() {
    for kind in TYPES {
        let (columns, bytes) = (kind.block_weights, kind.block_bytes);
        for (rows, columns, bytes) in [
            (1, columns, bytes - 1),
            (1, columns + 1, bytes),
            (0, columns, 0),
            (1, 0, 0),
            (usize::MAX, columns, bytes),
        ] {
            assert!(kind.decode(rows, columns, vec![0; bytes]).is_err(), "{}", kind.name);
        }
    }
}
