//! Runs dispatches on a thread of their own, one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::{mpsc, oneshot};
use trackyard_experts::{AnswerCalls, HostCalls, Shards, is_device_lost};
use trackyard_kernels::{Device, Operand, Pair, Routes};
use trackyard_model::{LayerId, ModelSpec};
use trackyard_placement::READ_COST_TOKENS;
use trackyard_service::Metrics;
use trackyard_wire::Channel;
use trackyard_wire::dispatch::{Call, MAX_ROWS, PackedRow, Reply, Spent};

use crate::activity::Activity;

/// Each stream has one call at a time, and those past this wait on the network thread.
const QUEUE_CALLS: usize = 64;
/// Bridges a track's work between two layers. A core that goes idle there wakes so slowly, in a
/// virtual machine, that decoding loses a fifth of its speed.
const STAY_AWAKE: Duration = Duration::from_millis(3);
/// After a larger call the track takes too long, and a CPU quota is better spent on work.
const STAY_AWAKE_ROWS: usize = 64;

/// With the time of its arrival.
type Job = (Call, Instant, oneshot::Sender<Reply>);

/// The network's way to the worker.
#[derive(Clone)]
pub(crate) struct Calls(mpsc::Sender<Job>);

impl Calls {
    pub async fn answer(&self, mut channel: Channel<Reply, Call>) -> trackyard_wire::Result<()> {
        while let Some(call) = channel.receive().await? {
            let (sender, reply) = oneshot::channel();
            // If the worker is gone, so is `sender`, which shows below.
            let _ = self.0.send((call, Instant::now(), sender)).await;
            let reply = tokio::select! {
                biased;
                reply = reply => reply.ok(),
                () = channel.abandoned() => None,
            };
            let Some(reply) = reply else { break };
            channel.send(&reply).await?;
        }
        Ok(())
    }
}

pub(crate) struct Worker<D: Device> {
    spec: Arc<ModelSpec>,
    experts: HostCalls<D>,
    jobs: mpsc::Receiver<Job>,
    pub activity: Arc<Activity>,
}

impl<D: Device> Worker<D> {
    pub fn new(
        spec: Arc<ModelSpec>,
        shards: Arc<Shards<D>>,
        metrics: &Metrics,
    ) -> Result<(Calls, Self)> {
        let ((sender, jobs), activity) =
            (mpsc::channel(QUEUE_CALLS), Activity::new(metrics)?.into());
        Ok((Calls(sender), Self { spec, experts: HostCalls::new(shards), jobs, activity }))
    }

    pub fn run(mut self) -> Result<()> {
        while let Some((call, arrival, sender)) = self.jobs.blocking_recv() {
            // Another replica has answered, or the track is gone.
            if sender.is_closed() {
                continue;
            }
            let (stays_awake, start) = (call.rows.len() <= STAY_AWAKE_ROWS, Instant::now());
            let reply = match self.activity.clone().time(|| self.answer(call)) {
                Ok(rows) => {
                    let [queue_us, compute_us] =
                        [start - arrival, start.elapsed()].map(|time| time.as_micros() as u32);
                    Reply::Sums(rows, Spent { queue_us, compute_us })
                }
                Err(error) if is_device_lost(&*error) => return Err(error),
                Err(error) => match error.downcast_ref() {
                    Some(trackyard_experts::Error::NotHeld { .. }) => Reply::NotHeld,
                    _ => Reply::Refused(error.to_string()),
                },
            };
            let _ = sender.send(reply);
            let idle_since = Instant::now();
            while stays_awake && self.jobs.is_empty() && idle_since.elapsed() < STAY_AWAKE {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    fn answer(&mut self, call: Call) -> Result<Vec<Option<PackedRow>>> {
        let (layer, rows) =
            (LayerId { track: call.track.into(), layer: call.layer.into() }, call.rows.len());
        let spec = self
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
        let (pairs, mut tokens) = (routes.pairs.len(), vec![0; spec.experts.len()]);
        for pair in &routes.pairs {
            tokens.get_mut(pair.expert as usize).into_iter().for_each(|tokens| *tokens += 1);
        }
        let used = tokens.into_iter().zip(&spec.experts).filter(|&(tokens, _)| tokens > 0);
        let work =
            used.map(|(tokens, mlp)| (READ_COST_TOKENS + tokens) as f64 * mlp.bytes() as f64).sum();
        let input = Operand::from_bytes(spec.encoding, rows, self.spec.width, &call.activations)?;
        let sums = self.experts.answer(layer, input, routes)?;
        self.activity.count(pairs, work);
        Ok(sums.rows().map(|row| row.map(PackedRow::new)).collect())
    }
}
