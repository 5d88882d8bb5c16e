//! `trackyard bench --url`: what a server's clients see at some concurrency.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use rand::seq::IndexedRandom;
use serde::Serialize;
use serde_json::{Value, json};

use crate::client::Client;
use crate::flags::Bench;
use crate::table::table;

/// Prompts consist of these words in random order, so that no two share a prefix.
const WORDS: &str = "the a of and to in that it was for on are with as they be at one have this \
    from by but what some we can out other were all there when up use how said each she which do \
    their time if will way about many then them write would like so these her long make thing see \
    him two has look more day could go come did number sound no most people my over know water \
    than call first who may down side been now find train river signal winter market engine letter \
    garden bridge evening";

struct Timing {
    /// The seconds from the request to each chunk that brought text or the end.
    arrivals: Vec<f64>,
    prompt_tokens: u64,
    output_tokens: u64,
}

/// The percentiles of a latency, in milliseconds.
#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl Percentiles {
    fn of(seconds: impl Iterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = seconds.map(|seconds| seconds * 1e3).collect();
        sorted.sort_by(f64::total_cmp);
        let max = *sorted.last()?;
        let at = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
        Some(Self { p50: at(50), p90: at(90), p99: at(99), max })
    }
}

#[derive(Serialize)]
struct Report {
    model: Value,
    streams: usize,
    requests: usize,
    seconds: f64,
    prompt_tokens_per_second: f64,
    output_tokens_per_second: f64,
    first_token_ms: Option<Percentiles>,
    /// The percentiles of each request's mean time per token, after its first token.
    per_token_ms: Option<Percentiles>,
    between_chunks_ms: Option<Percentiles>,
}

async fn random_prompt(client: &Client, model: &Value, tokens: usize) -> Result<Vec<Value>> {
    let words: Vec<_> = WORDS.split_whitespace().collect();
    let text: Vec<_> = (0..tokens).flat_map(|_| words.choose(&mut rand::rng())).copied().collect();
    let body = json!({"model": model, "prompt": text.join(" ")});
    let reply: Value = client.post("/tokenize", &body).await?.json().await?;
    let ids = reply["tokens"].as_array().context("/tokenize gave no tokens")?;
    Ok(ids.iter().take(tokens).cloned().collect())
}

async fn time(client: &Client, request: Value) -> Result<Timing> {
    let start = Instant::now();
    let mut arrivals = Vec::new();
    let mut usage = Value::Null;
    let note = |mut chunk: Value| {
        arrivals.extend(chunk["choices"].get(0).map(|_| start.elapsed().as_secs_f64()));
        usage = chunk.get_mut("usage").map_or(Value::Null, Value::take);
        Ok(())
    };
    client.stream("/v1/completions", &request, note).await?;
    let count = |name: &str| usage[name].as_u64().context("the server reported no usage");
    Ok(Timing {
        arrivals,
        prompt_tokens: count("prompt_tokens")?,
        output_tokens: count("completion_tokens")?,
    })
}

impl Report {
    fn new(model: Value, streams: usize, timings: &[Timing], seconds: f64) -> Self {
        let rate =
            |count: fn(&Timing) -> u64| timings.iter().map(count).sum::<u64>() as f64 / seconds;
        let per_token = |timing: &Timing| {
            let later = timing.output_tokens.checked_sub(1).filter(|&later| later > 0)?;
            Some((timing.arrivals.last()? - timing.arrivals.first()?) / later as f64)
        };
        let gaps =
            timings.iter().flat_map(|timing| timing.arrivals.array_windows().map(|[a, b]| b - a));
        Self {
            model,
            streams,
            requests: timings.len(),
            seconds,
            prompt_tokens_per_second: rate(|timing| timing.prompt_tokens),
            output_tokens_per_second: rate(|timing| timing.output_tokens),
            first_token_ms: Percentiles::of(
                timings.iter().filter_map(|t| t.arrivals.first().copied()),
            ),
            per_token_ms: Percentiles::of(timings.iter().filter_map(per_token)),
            between_chunks_ms: Percentiles::of(gaps),
        }
    }

    fn show(&self) -> Result<()> {
        let Self { model, streams, requests, seconds, .. } = self;
        let latencies = [
            ("first token", &self.first_token_ms),
            ("per token", &self.per_token_ms),
            ("between chunks", &self.between_chunks_ms),
        ];
        let rows = latencies.into_iter().filter_map(|(name, percentiles)| {
            let Percentiles { p50, p90, p99, max } = percentiles.as_ref()?;
            let [p50, p90, p99, max] = [p50, p90, p99, max].map(|ms| format!("{ms:.1}"));
            Some([name.into(), p50, p90, p99, max])
        });
        let rows = table(["ms", "p50", "p90", "p99", "max"], rows);
        let (prompt, output) = (self.prompt_tokens_per_second, self.output_tokens_per_second);
        writeln!(stdout(), "{model}: {requests} requests, {streams} at a time, in {seconds:.1} s")?;
        writeln!(stdout(), "{prompt:.1} prompt tokens/s, {output:.1} output tokens/s\n\n{rows}")?;
        Ok(())
    }
}

/// Each stream sends its next request as soon as it has its answer.
pub async fn run(flags: &Bench) -> Result<()> {
    let client = Client::new(flags.server.clone())?;
    let streams = flags.streams.get().into();
    let model = client.model().await?;
    let mut requests = Vec::new();
    for _ in 0..streams * usize::from(flags.rounds.get()) {
        requests.push(json!({
            "model": model, "max_tokens": flags.output_tokens, "ignore_eos": true,
            "prompt": random_prompt(&client, &model, flags.prompt_tokens as usize).await?,
            "stream": true, "stream_options": {"include_usage": true},
        }));
    }
    let start = Instant::now();
    let timings = stream::iter(requests).map(|request| time(&client, request));
    let timings: Vec<_> = timings.buffer_unordered(streams).try_collect().await?;
    let report = Report::new(model, streams, &timings, start.elapsed().as_secs_f64());
    match flags.json {
        true => Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(&report)?)?),
        false => report.show(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_least_value_that_so_many_reach() {
        let percentiles = Percentiles::of((1..=200).rev().map(f64::from)).unwrap();
        assert_eq!(
            [percentiles.p50, percentiles.p90, percentiles.p99, percentiles.max],
            [100e3, 180e3, 198e3, 200e3]
        );
        assert!(Percentiles::of(std::iter::empty()).is_none());
    }
}
