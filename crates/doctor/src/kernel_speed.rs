//! The bandwidth and the arithmetic that each kernel achieves, at one model's shape.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use trackyard_kernels::{
    AttentionShape, Device, Draw, Encoding, Gating, Norm, PAGE_TOKENS, PageFormat, Pick, Rope,
    Sampler, Segment, WeightFormat,
};
use trackyard_model::{ModelSpec, Weights, random_tensor};

use crate::data::{mlp_tensors, operand, random, routes, rows};

const DECODE_TOKENS: usize = 16;
const DECODE_CONTEXT_TOKENS: usize = 2048;
/// Timings cycle through copies of the weights that fill this much memory, so that no cache helps.
const CYCLED_BYTES: u64 = 1 << 30;
/// The most copies of a layer to cycle through. A toy shape would otherwise need thousands.
const MAX_COPIES: u64 = 256;
const MEASURING_TIME: Duration = Duration::from_millis(200);
/// The most calls between two waits for the device, if the calls are short.
const ROUND_CALLS: usize = 32;

/// The shape of the layer whose kernels are timed.
#[derive(Serialize)]
pub struct Shape {
    width: usize,
    inner: usize,
    experts: usize,
    top_k: usize,
    #[serde(skip)]
    attention: AttentionShape,
    vocabulary: usize,
}

impl Shape {
    pub const QWEN3_30B_A3B: Self = Self {
        width: 2048,
        inner: 768,
        experts: 128,
        top_k: 8,
        attention: AttentionShape::new(32, 4, 128, 0.088),
        vocabulary: 151_936,
    };

    /// Returns the shape of the model's first layer with experts.
    pub fn of(spec: &ModelSpec) -> Result<Self> {
        let (experts, attention) = (spec.experts.values().next(), spec.attentions(0).next());
        let (experts, attention) =
            experts.zip(attention).context("the model has no experts to time")?;
        Ok(Self {
            width: spec.width,
            inner: experts.experts[0].gate.outputs(),
            experts: experts.experts.len(),
            top_k: experts.gating.top_k,
            attention: attention.shape,
            vocabulary: spec.vocab_size,
        })
    }
}

/// The time of one call of a kernel, and the work that the call does.
#[derive(Serialize)]
pub struct KernelSpeed {
    pub name: String,
    pub tokens: usize,
    pub seconds: f64,
    /// The fewest bytes that must be read and written. For products, only the weights count.
    pub bytes: u64,
    pub operations: u64,
}

/// What one call of a kernel does, as [`KernelSpeed`] reports it.
struct Work {
    tokens: usize,
    bytes: usize,
    operations: usize,
}

struct Timer<'a, D> {
    device: &'a D,
    shape: &'a Shape,
    memory_bytes: u64,
    speeds: Vec<KernelSpeed>,
}

impl<D: Device> Timer<'_, D> {
    /// Times `call`, which takes the index of one of `copies`. The median round counts, which
    /// leaves out the first rounds, where buffers grow and graphs are made.
    fn time(
        &mut self,
        name: &str,
        work: Work,
        copies: usize,
        mut call: impl FnMut(usize) -> trackyard_kernels::Result<()>,
    ) -> Result<()> {
        let mut round = |calls: usize| -> Result<Duration> {
            let start = Instant::now();
            (0..calls).try_for_each(|index| call(index % copies))?;
            self.device.finish()?;
            Ok(start.elapsed() / calls as u32)
        };
        let fitting = MEASURING_TIME.div_duration_f64(8 * round(1)?.min(round(1)?)) as usize;
        let calls = fitting.clamp(1, ROUND_CALLS).next_multiple_of(copies);
        let (start, mut rounds) = (Instant::now(), Vec::new());
        while start.elapsed() < MEASURING_TIME {
            rounds.push(round(calls)?);
        }
        rounds.sort();

        self.speeds.push(KernelSpeed {
            name: name.into(),
            tokens: work.tokens,
            seconds: rounds[rounds.len() / 2].as_secs_f64(),
            bytes: work.bytes as u64,
            operations: work.operations as u64,
        });
        Ok(())
    }

    /// Returns how many copies of `bytes` to cycle through.
    fn copies(&self, bytes: usize) -> Result<usize> {
        let (bytes, memory) = (bytes as u64, ByteSize(self.memory_bytes));
        ensure!(
            bytes <= memory.0,
            "too little memory: a layer to time takes {}, of {memory}",
            ByteSize(bytes)
        );
        Ok(CYCLED_BYTES.div_ceil(bytes).min(memory.0 / bytes).min(MAX_COPIES) as usize)
    }

    fn experts(&mut self, format: WeightFormat, batches: &[usize]) -> Result<()> {
        let (device, &Shape { width, inner, experts, top_k, .. }) = (self.device, self.shape);
        let expert_bytes =
            2 * format.matrix_bytes(inner, width) + format.matrix_bytes(width, inner);
        let copies = self.copies(experts * expert_bytes)?;
        let mut tensors = mlp_tensors(1, width, inner)?;
        // These formats are slow to quantize, so that is done once instead of for every copy.
        for tensor in tensors.iter_mut().filter(|_| format.has_row_scales()) {
            *tensor = tensor.rounded(format)?;
        }
        let mut layers = Vec::new();
        for _ in 0..copies {
            let mut layer = device.new_experts(experts)?;
            for expert in 0..experts {
                device.set_expert(
                    &mut layer,
                    expert,
                    Some(device.load_mlp(&tensors, [format; 3], Default::default())?),
                )?;
            }
            layers.push(layer);
        }
        for tokens in BTreeSet::from_iter(batches.iter().copied()) {
            let input = operand(device, &random(2, tokens * width), width, format.encoding())?;
            // Each call reads only some of a layer, so each layer takes several routes.
            let route_sets =
                if tokens > DECODE_TOKENS { copies } else { 4 * DECODE_TOKENS / tokens * copies };
            let route = |set| routes(device, &random(set as u64, tokens * experts), experts, top_k);
            let routes = (0..route_sets).map(route).collect::<Result<Vec<_>>>()?;
            let mut read = 0;
            for routes in &routes {
                let (_, routes) = device.download_call(&input, routes)?;
                read += (0..experts as u32)
                    .filter(|&e| routes.pairs.iter().any(|p| p.expert == e))
                    .count();
            }
            let work = Work {
                tokens,
                bytes: read * expert_bytes / route_sets,
                operations: 6 * tokens * top_k * width * inner,
            };
            let mut scratch = D::Scratch::default();
            let mut sums = D::Sums::default();
            self.time(&format!("experts {format}"), work, route_sets, |set| {
                device.run_experts(
                    &layers[set % copies],
                    &[],
                    &input,
                    &routes[set],
                    &mut scratch,
                    &mut sums,
                )
            })?;
        }
        Ok(())
    }

    fn products(&mut self, format: WeightFormat, batches: &[usize]) -> Result<()> {
        let (device, width, outputs) =
            (self.device, self.shape.width, self.shape.attention.qkv_width());
        let bytes = format.matrix_bytes(outputs, width);
        let tensor = [random_tensor(3, outputs, width)?];
        let matrices = (0..self.copies(bytes)?).map(|_| device.load_matrix(&tensor, format));
        let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
        let mut out = D::Rows::default();
        for tokens in BTreeSet::from_iter(batches.iter().copied()) {
            let input = operand(device, &random(4, tokens * width), width, format.encoding())?;
            // A prompt uses each weight so often that caches make no difference.
            let copies = if tokens > DECODE_TOKENS { 1 } else { matrices.len() };
            let work = Work { tokens, bytes, operations: 2 * tokens * outputs * width };
            self.time(&format!("product {format}"), work, copies, |copy| {
                device.product(&matrices[copy], &input, &mut out)
            })?;
        }
        Ok(())
    }

    /// Times attention in which each sequence runs the last `count` positions of its `context`.
    fn attention(
        &mut self,
        name: &str,
        sequences: usize,
        context: usize,
        count: usize,
    ) -> Result<()> {
        let (device, shape) = (self.device, &self.shape.attention);
        let (width, pages) = (shape.qkv_width(), context.div_ceil(PAGE_TOKENS));
        let bytes = sequences * pages * device.cache_page_bytes(PageFormat::attention(*shape));
        let copies = if count > 1 { 1 } else { self.copies(bytes)?.min(8) };
        let segment = |index: usize, rows| {
            let pages = (index * pages..(index + 1) * pages).map(|page| page as u32);
            Segment::new(context - rows, rows, pages.collect())
        };
        let mut batch = D::Batch::default();
        let mut out = D::Rows::default();
        let history = rows(device, &random(5, context * width), width)?;
        let mut cache =
            device.new_cache(PageFormat::attention(*shape), copies * sequences * pages)?;
        for index in 0..copies * sequences {
            device.set_batch(&[segment(index, context)], &mut batch)?;
            device.append(&mut cache, &history, &batch)?;
        }
        let mut batches: Vec<D::Batch> = (0..copies).map(|_| Default::default()).collect();
        for (copy, batch) in batches.iter_mut().enumerate() {
            let segments: Vec<_> =
                (0..sequences).map(|s| segment(copy * sequences + s, count)).collect();
            device.set_batch(&segments, batch)?;
        }
        let tokens = sequences * count;
        let mut qkv = rows(device, &random(6, tokens * width), width)?;
        let work = Work {
            tokens,
            bytes,
            operations: 4 * tokens * (context - count / 2) * shape.query_width(),
        };
        self.time(name, work, copies, |copy| {
            device.attend(&cache, &qkv, None, None, &mut batches[copy], &mut out)
        })?;
        if count > 1 {
            let batch = &mut batches[0];
            let rotated = tokens * (width - shape.kv_width());
            let work = Work { tokens, bytes: 8 * rotated, operations: 3 * rotated };
            self.time("rope", work, 1, |_| {
                device.rotate(&mut qkv, shape, Rope::new(1e6, shape.head_width), batch)
            })?;
            let work = Work { tokens, bytes: 12 * tokens * shape.kv_width(), operations: 0 };
            self.time("append", work, 1, |_| device.append(&mut cache, &qkv, batch))?;
        }
        Ok(())
    }

    fn row_operations(&mut self, tokens: usize) -> Result<()> {
        let (device, &Shape { width, experts, top_k, .. }) = (self.device, self.shape);
        let (values, all) = (tokens * width, (0..tokens).collect::<Vec<_>>());
        let input = rows(device, &random(7, values), width)?;
        let weight = device.load_vector(&random_tensor(8, 1, width)?)?;
        let logits = rows(device, &random(9, tokens * experts), experts)?;
        let mut out = D::Rows::default();
        let mut operand = D::Operand::default();
        let mut routes = D::Routes::default();
        let mut sums = D::Sums::default();
        let work = Work { tokens, bytes: 8 * values, operations: 0 };
        self.time("select", work, 1, |_| device.select(&input, &all, &mut out))?;
        let work = Work { tokens, bytes: 8 * values, operations: 4 * values };
        self.time("norm", work, 1, |_| {
            device.rms_norm(&input, &weight, Norm::new(1e-6), &mut out)
        })?;
        let work = Work { tokens, bytes: 12 * values, operations: 2 * values };
        self.time("add", work, 1, |_| device.add(&mut out, &input, 0.5))?;
        let work = Work { tokens, bytes: 5 * values, operations: 2 * values };
        self.time("encode int8", work, 1, |_| device.encode(&input, Encoding::Int8, &mut operand))?;
        let work = Work { tokens, bytes: 4 * (values + tokens * experts), operations: 2 * values };
        self.time("gate", work, 1, |_| {
            device.gate(&logits, Gating::new(top_k), Default::default(), &input, 1e-3, &mut routes)
        })?;
        let mut zeros = trackyard_kernels::Sums::default();
        zeros.reset(tokens, width);
        device.upload_sums(&mut zeros, &mut sums)?;
        let work = Work { tokens, bytes: 16 * values, operations: 2 * values };
        self.time("combine", work, 1, |_| device.combine(&mut out, &sums, &routes, 1.0))
    }

    fn sampling(&mut self) -> Result<()> {
        let (device, values) = (self.device, DECODE_TOKENS * self.shape.vocabulary);
        let logits = rows(device, &random(10, values), self.shape.vocabulary)?;
        let mut scratch = D::Scratch::default();
        let sampler = || Sampler { uniform: 0.5, ..Sampler::default() };
        let draws =
            [(); DECODE_TOKENS].map(|()| Draw { pick: Pick::Sampled(sampler()), alternatives: 0 });
        let work = Work { tokens: DECODE_TOKENS, bytes: 4 * values, operations: 0 };
        self.time("sample", work, 1, |_| {
            device.sample(&logits, 8.0, &draws, &mut scratch).map(drop)
        })
    }
}

/// Times each kernel at `shape`, with at most `memory_bytes` of weights or KV cache at a time.
pub fn time_kernels<D: Device>(
    device: &D,
    shape: &Shape,
    prompt_tokens: usize,
    memory_bytes: u64,
) -> Result<Vec<KernelSpeed>> {
    let mut timer = Timer { device, shape, memory_bytes, speeds: Vec::new() };
    for format in Weights::PLAIN.map(Weights::feed_forward) {
        timer.experts(format, &[DECODE_TOKENS, prompt_tokens])?;
        timer.products(format, &[1, prompt_tokens])?;
    }
    for format in [WeightFormat::Astc, WeightFormat::Palette3] {
        timer.experts(format, &[DECODE_TOKENS, prompt_tokens])?;
    }
    let context = DECODE_CONTEXT_TOKENS.min(4 * prompt_tokens);
    timer.attention(&format!("attention after {context}"), DECODE_TOKENS, context, 1)?;
    timer.attention("attention of a prompt", 1, prompt_tokens, prompt_tokens)?;
    timer.row_operations(prompt_tokens)?;
    timer.sampling()?;
    Ok(timer.speeds)
}

/// Times the `q4` experts of one token, which is the host's half of a GPU track's decode.
pub fn time_decode_experts<D: Device>(
    device: &D,
    shape: &Shape,
    memory_bytes: u64,
) -> Result<Vec<KernelSpeed>> {
    let mut timer = Timer { device, shape, memory_bytes, speeds: Vec::new() };
    timer.experts(WeightFormat::Q4, &[1]).map(|()| timer.speeds)
}
