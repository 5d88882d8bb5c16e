//! Tests of what needs no file. `tests/test_gguf.py` has those with llama.cpp's own conversions.

use std::collections::BTreeMap;
use std::f32::consts::TAU;

use super::rope::fit;
use super::types::TensorTypes;

#[test]
fn types_are_written_as_runs_of_layers() {
    let tensors = [
        ("output.weight", "F16"),
        ("blk.2.ffn_up.weight", "Q8_0"),
        ("blk.3.ffn_up.weight", "Q8_0"),
        ("blk.4.ffn_up.weight", "F32"),
        ("blk.5.ffn_up.weight", "F16"),
    ];
    let types = TensorTypes::new(tensors.into_iter(), 5).unwrap();
    let runs = types.to_runs();
    assert_eq!(runs["blk.*.ffn_up.weight"], "-*2 Q8_0*2 F32");
    assert_eq!(types.get("blk.3.ffn_up.weight").unwrap().name(), "Q8_0");
    assert_eq!(types.get("blk.1.ffn_up.weight"), None);
    assert_eq!(TensorTypes::from_runs(runs).unwrap(), types);
}

#[test]
fn damaged_runs_are_refused() {
    for runs in ["", "Q9_9", "F32*", "F32*-1", "F32*99999999999", "F32*500 F16*500"] {
        let error = TensorTypes::from_runs(BTreeMap::from([("name".into(), runs.into())]));
        assert!(error.unwrap_err().starts_with("name has"), "{runs}");
    }
}

/// Returns the factors of Llama 3's scaling, in which a wavelength decides each pair's case.
fn llama3_factors(pairs: usize, theta: f32, factor: f32, bounds: [f32; 2]) -> Vec<f32> {
    let of_pair = |pair: usize| match 8192.0 / (TAU * theta.powf(pair as f32 / pairs as f32)) {
        rotations if rotations > bounds[1] => 1.0,
        rotations if rotations < bounds[0] => factor,
        rotations => {
            let smooth = (rotations - bounds[0]) / (bounds[1] - bounds[0]);
            1.0 / ((1.0 - smooth) / factor + smooth)
        }
    };
    (0..pairs).map(of_pair).collect()
}

#[test]
fn published_llama3_scalings_are_recovered_exactly() {
    for (pairs, factor) in [(64, 8.0), (64, 32.0), (32, 32.0)] {
        let found = fit(&llama3_factors(pairs, 5e5, factor, [1.0, 4.0]), 5e5).unwrap();
        let settings = ["factor", "low_freq_factor", "high_freq_factor"].map(|it| &found[it]);
        assert_eq!(settings.map(|it| it.as_f64().unwrap()), [factor.into(), 1.0, 4.0]);
    }
}

#[test]
fn any_llama3_scaling_fits_however_few_pairs_are_blended() {
    for pairs in 2..70 {
        for bounds in [[1.0, 4.0], [1.0, 1.01], [0.37, 91.3], [1e-4, 3.0], [32.0, 480.0]] {
            let factors = llama3_factors(pairs, 1e4, 8.0, bounds);
            assert!(fit(&factors, 1e4).is_some(), "{factors:?}");
        }
    }
}

#[test]
fn other_factors_do_not_fit() {
    for factors in [[8.0, 1.0, 1.0, 1.0, 1.0], [1.0, 2.0, 3.0, 4.0, 5.0], [1.0, 0.0, 2.0, 8.0, 8.0]]
    {
        assert_eq!(fit(&factors, 1e4), None);
    }
}
