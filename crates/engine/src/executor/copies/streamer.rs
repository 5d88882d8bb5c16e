//! Copies busy experts to the device for one chunk of a prompt, where that is sooner than the host.
//!
//! A thread of its own copies one batch of experts while the device runs the batch before. The
//! engine's thread runs the host's experts meanwhile.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use prometheus::IntCounter;
use trackyard_experts::DeviceCall;
use trackyard_kernels::{Device, Operand, Pair, Routes};
use trackyard_model::LayerId;

use super::catalog::{Catalog, is_plain};
use crate::executor::call::{Call, Executor, LocalShards};
use crate::executor::pair_pace::PairPace;
use crate::metrics::EngineMetrics;
use crate::options::Streaming;

/// One core moves a few GB/s into pinned memory, so a fast bus needs several.
const MOST_COPIERS: usize = 8;
/// How much of the difference one call's copies correct in the measured rate.
const LEARNING_RATE: f64 = 0.25;
const STOPPED: &str = "the thread that streams experts has stopped";

struct Job<D: Device> {
    layer: LayerId,
    input: Operand,
    routes: Routes,
    out: D::Sums,
    reply: mpsc::Sender<Result<Done<D>>>,
}

struct Done<D: Device> {
    sums: D::Sums,
    seconds_per_byte: f64,
}

struct Worker<D: Device> {
    catalog: Arc<Catalog<D>>,
    batch: usize,
    copiers: Vec<D::Copier>,
    /// The copies that have run, whose memory the next ones take.
    spares: Vec<D::Mlp>,
    input: D::Operand,
    routes: D::Routes,
    scratch: D::Scratch,
    part: D::Sums,
}

impl<D: Device> Worker<D> {
    /// Copies some experts, with a thread for each copier.
    fn copy(&mut self, numbers: &[usize]) -> Result<Vec<D::Mlp>> {
        let (catalog, each) = (&*self.catalog, numbers.len().div_ceil(self.copiers.len()));
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (numbers, copier) in numbers.chunks(each).zip(&mut self.copiers) {
                let mut spares =
                    self.spares.split_off(self.spares.len().saturating_sub(numbers.len()));
                let copy = move || {
                    let copies = numbers.iter().map(|&it| catalog.copy(copier, it, spares.pop()));
                    copies.collect::<Result<Vec<_>, _>>()
                };
                threads.push(thread::Builder::new().spawn_scoped(scope, copy)?);
            }
            let mut all = Vec::new();
            for thread in threads {
                all.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?);
            }
            Ok(all)
        })
    }

    fn seconds_per_byte(&self, numbers: &[usize], start: Instant) -> f64 {
        let bytes: usize = numbers.iter().map(|&it| self.catalog.entries[it].shape.bytes()).sum();
        start.elapsed().as_secs_f64() / bytes as f64
    }

    /// Gets the kernels of every format and the memory of both batches before any request needs
    /// them, and times a batch.
    fn warm_up(&mut self) -> Result<f64> {
        let (catalog, mut seen) = (self.catalog.clone(), Vec::new());
        for (number, entry) in catalog.entries.iter().enumerate() {
            if !seen.contains(&entry.shape.formats) {
                seen.push(entry.shape.formats);
                self.spares = self.copy(&[number])?;
            }
        }
        let numbers = Vec::from_iter(0..self.batch.min(catalog.entries.len()));
        let other = self.copy(&numbers)?;
        self.spares = self.copy(&numbers)?;
        let start = Instant::now();
        self.spares = self.copy(&numbers)?;
        self.spares.extend(other);
        Ok(self.seconds_per_byte(&numbers, start))
    }

    fn run(
        &mut self,
        layer: LayerId,
        input: Operand,
        routes: Routes,
        mut sums: D::Sums,
    ) -> Result<Done<D>> {
        let (Routes { step_exponents, mut pairs }, start) = (routes, Instant::now());
        let (device, numbers) =
            (self.catalog.device.clone(), self.catalog.renumber(layer, &mut pairs));
        let mut routes = Routes { step_exponents, pairs: Vec::new() };
        device.upload_call(input, routes.clone(), &mut self.input, &mut self.routes)?;
        let (mut running, batch) = (Vec::new(), self.batch as u32);
        let batches = pairs.chunk_by(|a, b| a.expert / batch == b.expert / batch);
        for (index, (numbers, pairs)) in numbers.chunks(self.batch).zip(batches).enumerate() {
            let copies = self.copy(numbers)?;
            device.finish()?;
            self.spares.extend(std::mem::replace(&mut running, copies));
            routes.pairs =
                pairs.iter().map(|it| Pair { expert: it.expert % batch, ..*it }).collect();
            let out = if index == 0 { &mut sums } else { &mut self.part };
            device.run_copies(
                &Vec::from_iter(&running),
                &self.input,
                &routes,
                &mut self.scratch,
                out,
            )?;
            if index > 0 {
                device.add_sums(&mut sums, &self.part)?;
            }
            device.start()?;
        }
        device.finish()?;
        self.spares.extend(running);
        Ok(Done { sums, seconds_per_byte: self.seconds_per_byte(&numbers, start) })
    }
}

/// A call under way, and whether it copies enough to tell the rate.
struct Open<D: Device> {
    reply: mpsc::Receiver<Result<Done<D>>>,
    is_telling: bool,
}

pub(super) struct Streamer<D: Device> {
    catalog: Arc<Catalog<D>>,
    batch: usize,
    mode: Streaming,
    host_pace: PairPace,
    seconds_per_byte: f64,
    /// The number of experts in the pairs that were taken last.
    taken_experts: usize,
    jobs: mpsc::Sender<Job<D>>,
    open: BTreeMap<usize, Open<D>>,
    streamed_pairs: IntCounter,
}

impl<D: Device> Streamer<D> {
    pub fn start(
        catalog: Arc<Catalog<D>>,
        batch: usize,
        mode: Streaming,
        host_pace: PairPace,
        metrics: &EngineMetrics,
    ) -> Result<Self> {
        let threads =
            (thread::available_parallelism()?.get() / 2).clamp(1, MOST_COPIERS.min(batch));
        let mut worker = Worker {
            copiers: (0..threads).map(|_| catalog.device.new_copier()).collect::<Result<_, _>>()?,
            catalog: catalog.clone(),
            batch,
            spares: Vec::new(),
            input: Default::default(),
            routes: Default::default(),
            scratch: Default::default(),
            part: Default::default(),
        };
        let seconds_per_byte = worker.warm_up()?;
        tracing::info!("experts can be streamed at {:.1} GB/s", 1e-9 / seconds_per_byte);
        let (jobs, queue) = mpsc::channel();
        thread::Builder::new().name("expert-streamer".into()).spawn(move || {
            for Job { layer, input, routes, out, reply } in queue {
                // A step that has failed no longer waits for its sums.
                let _ = reply.send(worker.run(layer, input, routes, out));
            }
        })?;
        let (open, streamed_pairs) = (BTreeMap::new(), metrics.streamed_pairs.clone());
        Ok(Self {
            catalog,
            batch,
            mode,
            host_pace,
            seconds_per_byte,
            taken_experts: 0,
            jobs,
            open,
            streamed_pairs,
        })
    }
}

impl<D: Device> Executor<D> for Streamer<D> {
    fn take_pairs(&mut self, call: &DeviceCall<D>, pairs: &mut Vec<Pair>) -> Vec<Pair> {
        let pair_seconds = match self.mode {
            Streaming::Always => f64::MAX,
            _ => self.host_pace.seconds().unwrap_or(0.0),
        };
        let bytes = &self.catalog.sizes[self.catalog.places[&call.layer].index].bytes;
        let mut rows = vec![0; bytes.len()];
        pairs.iter().filter(|it| is_plain(call, it)).for_each(|it| rows[it.expert as usize] += 1);
        // One row reads an expert once, which no copy can beat, whatever the measured rates say.
        let least_rows = if self.mode == Streaming::Always { 1 } else { 2 };
        let pays = |expert: usize| {
            rows[expert] >= least_rows
                && rows[expert] as f64 * pair_seconds > bytes[expert] as f64 * self.seconds_per_byte
        };
        self.taken_experts = (0..bytes.len()).filter(|&expert| pays(expert)).count();
        pairs.extract_if(.., |pair| is_plain(call, pair) && pays(pair.expert as usize)).collect()
    }

    fn submit(
        &mut self,
        device: &D,
        call: Call<D>,
        _: &mut D::Scratch,
        out: &mut D::Sums,
    ) -> Result<()> {
        let (micro_batch, layer) = (call.micro_batch, call.rows.layer);
        let ((input, routes), (reply, replies)) = (call.download(device)?, mpsc::channel());
        self.streamed_pairs.inc_by(routes.pairs.len() as u64);
        self.open.insert(
            micro_batch,
            Open { reply: replies, is_telling: self.taken_experts >= self.batch },
        );
        let job = Job { layer, input: input.into_owned(), routes, out: std::mem::take(out), reply };
        self.jobs.send(job).ok().context(STOPPED)
    }

    fn collect(&mut self, _: &D, micro_batch: usize, out: &mut D::Sums) -> Result<()> {
        let open = self.open.remove(&micro_batch).context("no call was submitted")?;
        let Done { sums, seconds_per_byte } = open.reply.recv().context(STOPPED)??;
        if open.is_telling {
            // One stall must not end all streaming, since only streaming measures the rate.
            let measured = seconds_per_byte.min(2.0 * self.seconds_per_byte);
            self.seconds_per_byte += LEARNING_RATE * (measured - self.seconds_per_byte);
        }
        *out = sums;
        Ok(())
    }

    fn works_unattended(&self) -> bool {
        true
    }

    fn rest(&mut self) {
        self.open.clear();
    }

    /// Private mode, which alone frees buffers, makes no copies.
    fn free_buffers(&mut self) {}

    fn local_shards(&self) -> Option<LocalShards> {
        Some(self.catalog.local_shards())
    }
}
