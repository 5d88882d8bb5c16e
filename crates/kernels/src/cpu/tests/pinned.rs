//! Pins the results' bits, on every architecture and in every release of one arithmetic version.

use sha2::{Digest, Sha256};

use super::*;
use crate::cpu::device::ARITHMETIC_VERSION;
use crate::{Affine, AttentionShape, Draw, KvFormat, Norm, Pick, Sampler, WeightFormat};

fn results(cpu: &Cpu) -> Vec<f32> {
    let shape = AttentionShape::new(2, 1, 20, 0.7);
    let mut results = attention::attend(cpu, &shape, KvFormat::F16, None, &random(1, 90 * 80), 90);
    for format in [WeightFormat::Bf16, WeightFormat::Q8, WeightFormat::Q4] {
        results.extend(experts::layer(cpu, format, &experts::input()));
    }
    let mut normed = Rows::default();
    cpu.rms_norm(&rows(&random(2, 3000), 1000), &random(3, 1000), Norm::new(1e-5), &mut normed)
        .unwrap();
    cpu.add(&mut normed, &rows(&random(4, 3000), 1000), 0.22).unwrap();
    let draws = [0.2, 0.5, 0.8].map(|uniform| {
        let sampler = Sampler { temperature: 0.8, top_p: 0.9, uniform, ..Sampler::default() };
        Draw { pick: Pick::Sampled(sampler), alternatives: 0 }
    });
    for scored in
        cpu.sample(&normed, 3.0, &draws, &mut Default::default()).unwrap().into_iter().flatten()
    {
        results.extend([scored.token as f32, scored.logprob]);
    }
    results.extend(values(&normed));
    let latent = AttentionShape { latent_width: Some(12), ..shape };
    results.extend(attention::attend(cpu, &latent, KvFormat::F16, None, &random(1, 90 * 60), 90));
    results.extend(recurrence::outputs(cpu, recurrence::TOKENS, 0));
    results.extend(experts::layer(cpu, WeightFormat::Mxfp4, &experts::input()));
    results
}

fn digest(results: impl Fn(&Cpu) -> Vec<f32>) -> u64 {
    on_every_isa(results).iter().fold(0, |digest, value| {
        (digest ^ u64::from(value.to_bits())).wrapping_mul(0x0100_0000_01b3)
    })
}

#[test]
fn the_arithmetic_is_that_of_its_version() {
    let with_row_scales = |cpu: &Cpu| {
        let formats = WeightFormat::ALL.into_iter().filter(|format| format.has_row_scales());
        formats.flat_map(|format| experts::layer(cpu, format, &experts::input())).collect()
    };
    assert_eq!(
        (
            ARITHMETIC_VERSION,
            digest(results),
            digest(with_row_scales),
            digest(standardize::outputs)
        ),
        (1, 11592736753948008204, 13836499419699266688, 4248909643654397382),
        "new bits need a new version"
    );
}

#[test]
fn the_affine_arithmetic_is_that_of_its_version() {
    let (first, rest) = Affine::ALL.split_at(10);
    let digests = [first, rest].map(|formats| digest(|cpu| affine::outputs(cpu, formats)));
    let pinned = (1, [7017501270438574084, 1016384125628220849]);
    assert_eq!((ARITHMETIC_VERSION, digests), pinned, "new bits need a new version");
}

#[test]
fn attention_over_8_bit_codes_is_that_of_its_version() {
    let (shape, qkv) = (AttentionShape::new(3, 1, 40, 0.7), random(1, 150 * 200));
    let found = digest(|cpu| attention::attend(cpu, &shape, KvFormat::Q8, Some(100), &qkv, 90));
    let pinned = ("+kv-q8-v1", 6933637088839904519);
    assert_eq!((KvFormat::Q8.numerics_suffix(), found), pinned, "new bits need a new version");
}

/// Nodes keep these bytes on disk, and clusters have recorded their checksums.
#[test]
fn an_exported_expert_has_the_bytes_of_the_first_version() {
    let (cpu, mut bytes) = (cpu(Isa::fastest(), 1), Vec::new());
    for format in WeightFormat::ALL {
        let parts = [(1, 41, 70), (2, 41, 70), (3, 70, 41)].map(|(seed, rows, columns)| {
            let weights = tensor(&random(seed, rows * columns), columns);
            weights.with_bias(&tensor(&random(seed + 3, rows), 1)).unwrap()
        });
        let mlp = cpu.load_mlp(&parts, [format; 3], Default::default()).unwrap();
        mlp.export(&mut bytes).unwrap();
    }
    assert_eq!(format!("{:x}", Sha256::digest(bytes))[..16], *"3b49bbbb309bd115");
}
