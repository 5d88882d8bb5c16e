//! Checks sampling under each setting.

use anyhow::Result;
use trackyard_kernels::{Adjustment, Device, Draw, Pick, Sampler, Scored};

use super::checker::Checker;
use crate::data::{random, rows};

const SETTINGS: [fn(&mut Sampler); 10] = [
    |_| {},
    |s| s.temperature = 0.0,
    |s| s.temperature = f32::MIN_POSITIVE,
    |s| s.top_k = 7,
    |s| s.top_p = 0.8,
    |s| s.top_p = 0.0,
    |s| s.min_p = 0.3,
    |s| (s.temperature, s.top_k, s.top_p, s.min_p) = (0.6, 50, 0.9, 0.2),
    |s| {
        s.adjustments = (0..60).map(|token| Adjustment { token, penalty: 1.5, bias: 3.0 }).collect()
    },
    |s| s.adjustments = vec![Adjustment { token: 3, penalty: 1e-38, bias: 100.0 }],
];

fn draw<D: Device>(device: &D, vocabulary: usize) -> Result<Vec<Option<Scored>>> {
    let uniforms = random(1, 3 * SETTINGS.len()).into_iter().map(|value| f64::from(value.abs()));
    let settings = uniforms.zip(SETTINGS.iter().cycle()).enumerate();
    let sampled = settings.map(|(index, (uniform, configure))| {
        let mut sampler = Sampler { uniform, ..Sampler::default() };
        configure(&mut sampler);
        if index % 3 == 1 {
            sampler.allowed = vec![0x0120_0410; vocabulary.div_ceil(32)];
        }
        Pick::Sampled(sampler)
    });
    let picks = [0, 0, 60].map(Pick::Given).into_iter().chain(sampled);
    let draws: Vec<_> =
        (0..).zip(picks).map(|(row, pick)| Draw { pick, alternatives: row % 4 }).collect();
    // The logits are coarse, so that many are equal.
    let mut logits: Vec<_> =
        random(2, draws.len() * vocabulary).iter().map(|v| (v * 200.0).round()).collect();
    (logits[5], logits[vocabulary + 9]) = (f32::NAN, f32::INFINITY);
    Ok(device.sample(&rows(device, &logits, vocabulary)?, 0.03, &draws, &mut Default::default())?)
}

/// Returns the sampled tokens and their log-probabilities.
fn results<D: Device>(device: &D) -> Result<(Vec<f32>, Vec<f32>)> {
    let scored = [draw(device, 61)?, draw(device, 2500)?].concat().into_iter();
    let all = scored.flat_map(|scored| match scored {
        Some(scored) => [vec![(scored.token, scored.logprob)], scored.alternatives].concat(),
        None => vec![(0, f32::NAN)],
    });
    Ok(all.map(|(token, logprob)| (token as f32, logprob)).unzip())
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    let (got, expected) = (results(&*checker.device)?, results(&*checker.reference)?);
    checker.same("sampled tokens", &got.0, &expected.0);
    checker.close("logprobs", &got.1, &expected.1, 1e-5);
    Ok(())
}
