//! `trackyard bench --config`: a model's shape with random weights, on this machine.

use std::io::{Write, stdout};
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::json;
use trackyard_doctor::{ModelSpeed, Workload, time_model};
use trackyard_engine::{ExpertsAt, Options, Solo};
use trackyard_kernels::Device;
use trackyard_model::{Model, ModelSpec};
use trackyard_privacy::Privacy;

use crate::devices::{AnyDevice, on_device};
use crate::flags::{self, Compute};

fn measure<D: Device>(
    device: D,
    experts: ExpertsAt,
    memory_bytes: u64,
    spec: ModelSpec,
    flags: &flags::Bench,
) -> Result<(String, ModelSpeed)> {
    let workload = Workload {
        prompt_tokens: flags.prompt_tokens as usize,
        output_tokens: flags.output_tokens.get() as usize,
        streams: flags.streams.get().into(),
        rounds: flags.rounds.get().into(),
    };
    let longest = workload.prompt_tokens.max(workload.output_tokens) + 1;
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
    let model = Arc::new(Model::random_with_skew(spec, flags.skew));
    let mut solo = Solo::load(Arc::new(device), model.clone(), experts, &options)?;
    Ok((description, time_model(&mut solo, &model.spec, &workload)?))
}

/// Returns a description of the devices, and their speed.
fn speed(
    spec: &ModelSpec,
    compute: &Compute,
    flags: &flags::Bench,
) -> Result<(String, ModelSpeed)> {
    let mut machine = compute.open_machine(flags.expert_device)?;
    if flags.expert_device.is_none() {
        machine.place_experts(compute, spec, flags.scheduling.kv_cache)?;
    }
    machine.check_weights_fit(spec)?;
    let experts = machine.experts.map_or(ExpertsAt::Track, AnyDevice::into_experts);
    let (memory_bytes, spec) = (machine.memory_bytes, spec.clone());
    on_device!(machine.track, |device| measure(device, experts, memory_bytes, spec, flags))
}

/// Times each power of two below the number of threads, and that number.
fn scaling(spec: &ModelSpec, flags: &flags::Bench) -> Result<()> {
    let most = u16::try_from(flags.compute.threads().get())?;
    let counts = (0..u16::BITS).map(|power| 1 << power).take_while(|&count| count < most);
    let (mut out, mut rows, mut alone) = (stdout(), Vec::new(), None);
    for threads in counts.chain([most]) {
        let compute = Compute { threads: NonZeroU16::new(threads), ..flags.compute.clone() };
        let (_, speed) = speed(spec, &compute, flags)?;
        let ModelSpeed { prefill, decode, .. } = speed;
        let [prefill_alone, decode_alone] = *alone.get_or_insert([prefill, decode]);
        if !flags.json {
            let gains = [prefill / prefill_alone, decode / decode_alone];
            writeln!(
                out,
                "--threads {threads}: prefill {prefill:.1} tokens/s ({:.2}×), decode {decode:.1} tokens/s ({:.2}×){}",
                gains[0],
                gains[1],
                reading(&speed)
            )?;
        }
        rows.push(json!({"threads": threads, "tokens_per_second": speed}));
    }
    if flags.json {
        writeln!(out, "{:#}", json!({"scaling": rows}))?;
    }
    Ok(())
}

fn reading(speed: &ModelSpeed) -> String {
    let rate = speed.decode_bytes_per_second;
    let rate = rate.map(|rate| format!(", reading weights at {:.1} GB/s", rate / 1e9));
    let hits =
        speed.decode_hit_rate.map(|rate| format!(", with {:.0}% of pairs cached", 100.0 * rate));
    rate.into_iter().chain(hits).collect()
}

pub fn run(config: &Path, flags: &flags::Bench) -> Result<()> {
    let spec = ModelSpec::read(config, flags.weights)?;
    if flags.scaling {
        return scaling(&spec, flags);
    }
    let (description, speed) = speed(&spec, &flags.compute, flags)?;
    let flags::Bench { streams, prompt_tokens, output_tokens, .. } = flags;
    let (weights, mut out) = (spec.weights.name(), stdout());
    if flags.json {
        let report = json!({
            "device": description, "weights": weights, "streams": streams,
            "tokens_per_second": speed,
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    let (ModelSpeed { prefill, decode, .. }, read) = (&speed, reading(&speed));
    writeln!(out, "random {weights} weights on {description}")?;
    writeln!(out, "prefill, {streams} × {prompt_tokens} tokens: {prefill:.1} tokens/s")?;
    writeln!(
        out,
        "decode, {streams} × {output_tokens} tokens after 1: {decode:.1} tokens/s{read}"
    )?;
    Ok(())
}
