//! `trackyard bench --config`: a model's shape with random weights, on this machine.

use std::io::{Write, stdout};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::json;
use trackyard_doctor::{Workload, time_model};
use trackyard_engine::{ExpertsAt, Options, Solo};
use trackyard_kernels::Device;
use trackyard_model::{Model, ModelSpec};
use trackyard_privacy::Privacy;

use crate::devices::{AnyDevice, on_device};
use crate::flags;

fn measure<D: Device>(
    device: D,
    experts: ExpertsAt,
    memory_bytes: u64,
    spec: ModelSpec,
    flags: &flags::Bench,
) -> Result<()> {
    let workload = Workload {
        prompt_tokens: flags.prompt_tokens as usize,
        output_tokens: flags.output_tokens.get() as usize,
        streams: flags.streams.get().into(),
        rounds: flags.rounds.get().into(),
    };
    let Workload { prompt_tokens, output_tokens, streams, .. } = workload;
    let longest = prompt_tokens.max(output_tokens) + 1;
    let limit = spec.context_tokens;
    ensure!(
        longest <= limit,
        "the run needs a context of {longest} tokens, but the model has {limit}"
    );
    // Random weights say nothing about what draft tokens or a prefix cache would save.
    let options = Options {
        draft_tokens: 0,
        prefix_cache_bytes: 0,
        ..flags.scheduling.engine_options(&flags.compute, memory_bytes, Privacy::Plain)
    };
    let description = experts.identity(&device).0;
    let model = Arc::new(Model::random(spec));
    let mut solo = Solo::load(Arc::new(device), model.clone(), experts, &options)?;
    let speed = time_model(&mut solo, &model.spec, &workload)?;

    let weights = model.spec.weights.name();
    let mut out = stdout();
    if flags.json {
        let report = json!({
            "device": description, "weights": weights, "streams": streams,
            "tokens_per_second": speed,
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    let read = speed
        .decode_bytes_per_second
        .map(|rate| format!(", reading weights at {:.1} GB/s", rate / 1e9));
    writeln!(out, "random {weights} weights on {description}")?;
    writeln!(out, "prefill, {streams} × {prompt_tokens} tokens: {:.1} tokens/s", speed.prefill)?;
    writeln!(
        out,
        "decode, {streams} × {output_tokens} tokens after 1: {:.1} tokens/s{}",
        speed.decode,
        read.unwrap_or_default()
    )?;
    Ok(())
}

pub fn run(config: &Path, flags: &flags::Bench) -> Result<()> {
    let spec = ModelSpec::read(config, flags.weights)?;
    let machine = flags.compute.open_machine(flags.expert_device)?;
    machine.check_weights_fit(&spec)?;
    let experts = machine.experts.map_or(ExpertsAt::Track, AnyDevice::into_experts);
    on_device!(machine.track, |device| measure(device, experts, machine.memory_bytes, spec, flags))
}
