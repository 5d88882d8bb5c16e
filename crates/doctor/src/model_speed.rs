//! Times a whole model through the same scheduler and forward pass that serve requests.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use trackyard_engine::Solo;
use trackyard_kernels::Device;
use trackyard_model::ModelSpec;

use crate::data::generation;

pub struct Workload {
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub streams: usize,
    pub rounds: usize,
}

/// A model's speed in tokens per second, summed over all streams.
#[derive(Serialize)]
pub struct ModelSpeed {
    pub prefill: f64,
    pub decode: f64,
    /// The rate at which decode reads weights. It is known only for one stream, since with several
    /// it depends on how many experts they share.
    pub decode_bytes_per_second: Option<f64>,
    /// The share of decode's pairs that an expert cache has run, if there is one.
    pub decode_hit_rate: Option<f64>,
    /// A digest of all tokens and logprobs, by which two runs of one binary can be compared.
    pub digest: String,
}

/// Returns the median speeds of prefill and decode. Decode starts from a prompt of one token, and
/// samples at temperature 1.
pub fn time_model<D: Device>(
    solo: &mut Solo<D>,
    spec: &ModelSpec,
    workload: &Workload,
) -> Result<ModelSpeed> {
    let (mut digest, metrics) = (DefaultHasher::new(), solo.metrics().clone());
    let lookups = || [&metrics.expert_cache_hits, &metrics.expert_cache_queries].map(|it| it.get());
    let mut speed = |prompt_tokens: usize, output_tokens: usize| -> Result<f64> {
        let mut seconds = Vec::new();
        // The first round grows buffers and captures CUDA graphs.
        for round in 0..=workload.rounds {
            let seeds =
                (0..workload.streams).map(|stream| (round * workload.streams + stream) as u64);
            let batch: Vec<_> = seeds
                .map(|seed| generation(seed, spec.vocab_size, prompt_tokens, output_tokens))
                .collect();
            let start = Instant::now();
            let answers = solo.generate(&batch)?;
            seconds.extend((round > 0).then(|| start.elapsed().as_secs_f64()));
            answers.iter().flatten().for_each(|it| (it.id, it.logprob.to_bits()).hash(&mut digest));
        }
        seconds.sort_by(f64::total_cmp);
        // The last token is sampled and never run.
        let tokens = workload.streams * (prompt_tokens + output_tokens - 1);
        Ok(tokens as f64 / seconds[seconds.len() / 2])
    };
    let prefill = speed(workload.prompt_tokens, 1)?;
    let before = lookups();
    let decode = speed(1, workload.output_tokens)?;
    let [hits, queries] = [0, 1].map(|at| (lookups()[at] - before[at]) as f64);
    let decode_hit_rate = (queries > 0.0).then(|| hits / queries);
    let decode_bytes_per_second =
        (workload.streams == 1).then(|| decode * spec.bytes_per_token() as f64);
    Ok(ModelSpeed {
        prefill,
        decode,
        decode_bytes_per_second,
        decode_hit_rate,
        digest: format!("{:016x}", digest.finish()),
    })
}
