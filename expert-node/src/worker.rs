//! Runs dispatches on a thread of their own, one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use prometheus::{Counter, IntCounter};
use tokio::sync::{mpsc, oneshot};
use trackyard_experts::{AnswerCalls, HostCalls, Shards, is_device_lost};
use trackyard_kernels::{Device, Operand, Pair, Routes};
use trackyard_model::{LayerId, Model};
use trackyard_service::Metrics;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::{Call, MAX_ROWS, PackedRow, Reply};

/// Each stream has one call at a time, and those past this wait on the network thread.
const QUEUE_CALLS: usize = 64;
/// Bridges a track's work between two layers. A core that goes idle there wakes so slowly, in a
/// virtual machine, that decoding loses a fifth of its speed.
const STAY_AWAKE: Duration = Duration::from_millis(3);

type Job = (Call, oneshot::Sender<Reply>);

/// The network's way to the worker.
#[derive(Clone)]
pub(crate) struct Calls(mpsc::Sender<Job>);

impl Calls {
    pub async fn answer(&self, mut channel: Channel<Reply, Call>) -> trackyard_wire::Result<()> {
        while let Some(call) = channel.receive().await? {
            let (sender, reply) = oneshot::channel();
            // If the worker is gone, so is `sender`, which shows below.
            let _ = self.0.send((call, sender)).await;
            let Ok(reply) = reply.await else { break };
            channel.send(&reply).await?;
        }
        Ok(())
    }
}

pub(crate) struct Worker<D: Device> {
    model: Arc<Model>,
    experts: HostCalls<D>,
    jobs: mpsc::Receiver<Job>,
    pub pairs: IntCounter,
    calls: IntCounter,
    busy: Counter,
}

impl<D: Device> Worker<D> {
    pub fn new(
        model: Arc<Model>,
        shards: Arc<Shards<D>>,
        metrics: &Metrics,
    ) -> Result<(Calls, Self)> {
        let (sender, jobs) = mpsc::channel(QUEUE_CALLS);
        let pairs = metrics.counter("expert_pairs_total", "Pairs of token and expert run")?;
        let calls = metrics.counter("expert_calls_total", "Dispatches answered")?;
        let busy = metrics.seconds("expert_busy_seconds_total", "Time spent on dispatches")?;
        let worker = Self { model, experts: HostCalls::new(shards), jobs, pairs, calls, busy };
        Ok((Calls(sender), worker))
    }

    fn next_job(&mut self) -> Option<Job> {
        let idle_since = Instant::now();
        while self.jobs.is_empty() && idle_since.elapsed() < STAY_AWAKE {
            std::thread::yield_now();
        }
        self.jobs.blocking_recv()
    }

    pub fn run(mut self) -> Result<()> {
        while let Some((call, sender)) = self.next_job() {
            let start = Instant::now();
            let reply = match self.answer(call) {
                Ok(reply) => reply,
                Err(error) if is_device_lost(&*error) => return Err(error),
                Err(error) => match error.downcast_ref() {
                    Some(trackyard_experts::Error::NotHeld { .. }) => Reply::NotHeld,
                    _ => Reply::Refused(error.to_string()),
                },
            };
            self.calls.inc();
            self.busy.inc_by(start.elapsed().as_secs_f64());
            // A track that has left needs no reply.
            let _ = sender.send(reply);
        }
        Ok(())
    }

    fn answer(&mut self, call: Call) -> Result<Reply> {
        let (layer, rows) =
            (LayerId { track: call.track.into(), layer: call.layer.into() }, call.rows.len());
        let spec = self
            .model
            .spec
            .experts
            .get(&layer)
            .with_context(|| format!("there are no experts in {layer}"))?;
        ensure!(rows <= MAX_ROWS, "{rows} rows are over the limit of {MAX_ROWS}");
        let mut routes = Routes::default();
        for (row, sent) in (0..).zip(&call.rows) {
            ensure!(sent.adapter.is_none(), "this node holds no adapters");
            ensure!(sent.experts.len() <= spec.top_k, "a row has over {} experts", spec.top_k);
            routes.step_exponents.push(sent.step_exponent);
            let pair = |&(expert, weight): &(u16, f32)| Pair { row, expert: expert.into(), weight };
            routes.pairs.extend(sent.experts.iter().map(pair));
        }
        let pairs = routes.pairs.len() as u64;
        let input =
            Operand::from_bytes(spec.encoding, rows, self.model.spec.width, &call.activations)?;
        let sums = self.experts.answer(layer, input, routes)?;
        self.pairs.inc_by(pairs);
        Ok(Reply::Sums(sums.rows().map(|row| row.map(PackedRow::new)).collect()))
    }
}
