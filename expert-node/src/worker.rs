//! Runs dispatches on a thread of their own, in order of arrival.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{mpsc, oneshot};
use trackyard_cluster::Node;
use trackyard_experts::{AnswerCalls, Error, HostCalls, Shards, is_device_lost};
use trackyard_kernels::Device;
use trackyard_model::ModelSpec;
use trackyard_privacy::Privacy;
use trackyard_wire::dispatch::{Call, PackedRow, Packing, Reply, Spent, time_awake};
use trackyard_wire::{Channel, Endpoint};

use crate::activity::Activity;
use crate::batch::{Batch, may_join};

/// The length of the worker's queue. Each stream has one call at a time, and those past this wait
/// on the network thread.
const QUEUE_CALLS: usize = 64;

struct Job {
    call: Call,
    packing: Packing,
    arrival: Instant,
    reply: oneshot::Sender<Reply>,
}

enum Arrival {
    Job(Job),
    /// A private track ends its streams whenever a sequence ends.
    StreamEnd,
}

/// The network side of the worker's queue.
#[derive(Clone)]
pub(crate) struct CallQueue {
    worker: mpsc::Sender<Arrival>,
    privacy: Privacy,
}

impl CallQueue {
    pub async fn answer(
        self,
        channel: Channel<Reply, Call>,
        packing: Packing,
    ) -> trackyard_wire::Result<()> {
        // The length of a reply in bits would tell the network more about its values.
        let packing = if self.privacy.shows_exact_counts() { packing } else { Packing::Bytes };
        let result = self.answer_each(channel, packing).await;
        if self.privacy.wipes_memory() {
            let _ = self.worker.send(Arrival::StreamEnd).await;
        }
        result
    }

    async fn answer_each(
        &self,
        mut channel: Channel<Reply, Call>,
        packing: Packing,
    ) -> trackyard_wire::Result<()> {
        while let Some(call) = channel.receive().await? {
            let (sender, reply) = oneshot::channel();
            let job = Job { call, packing, arrival: Instant::now(), reply: sender };
            // If the worker is gone, so is `sender`, which shows below.
            let _ = self.worker.send(Arrival::Job(job)).await;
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
    endpoint: Endpoint,
    arrivals: mpsc::Receiver<Arrival>,
    queue: VecDeque<Job>,
    pub activity: Arc<Activity>,
}

impl<D: Device> Worker<D> {
    pub fn new(
        spec: Arc<ModelSpec>,
        shards: Arc<Shards<D>>,
        node: &Node,
    ) -> Result<(CallQueue, Self)> {
        let (sender, arrivals) = mpsc::channel(QUEUE_CALLS);
        let (endpoint, activity) = (node.endpoint.clone(), Activity::new(&node.metrics)?.into());
        let experts = HostCalls::new(shards);
        Ok((
            CallQueue { worker: sender, privacy: node.privacy },
            Self { spec, experts, endpoint, arrivals, queue: VecDeque::new(), activity },
        ))
    }

    pub fn run(mut self) -> Result<()> {
        let mut awake = Duration::ZERO;
        loop {
            if self.queue.is_empty() {
                let Some(arrival) = self.endpoint.block_on(self.arrivals.recv(), awake) else {
                    return Ok(());
                };
                self.take(arrival);
            } else {
                // This sends the last reply.
                self.endpoint.block_on(async {}, awake);
            }
            let jobs = self.next_jobs();
            awake = time_awake(jobs.iter().map(|job| job.call.rows.len()).sum());
            if awake.is_zero() {
                self.endpoint.give_back();
            }
            if !jobs.is_empty() {
                self.answer(jobs)?;
            }
        }
    }

    fn take(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Job(job) => self.queue.push_back(job),
            Arrival::StreamEnd => self.experts.free_buffers(),
        }
    }

    /// Takes the oldest job, with those that may join its batch.
    fn next_jobs(&mut self) -> Vec<Job> {
        while self.queue.len() < QUEUE_CALLS
            && let Ok(arrival) = self.arrivals.try_recv()
        {
            self.take(arrival);
        }
        let mut jobs: Vec<Job> = Vec::new();
        // Where nobody listens, another replica has answered or the track is gone.
        for job in std::mem::take(&mut self.queue).into_iter().filter(|job| !job.reply.is_closed())
        {
            let calls: Vec<_> = jobs.iter().map(|job| &job.call).collect();
            if jobs.is_empty() || may_join(&self.spec, &calls, &job.call) {
                jobs.push(job);
            } else {
                self.queue.push_back(job);
            }
        }
        jobs
    }

    fn answer(&mut self, jobs: Vec<Job>) -> Result<()> {
        let start = Instant::now();
        let mut rows = match self.activity.clone().time(|| self.compute(&jobs)) {
            Ok(rows) => rows.into_iter(),
            Err(error) if is_device_lost(&*error) => return Err(error),
            // One call's fault must not fail the others.
            Err(_) if jobs.len() > 1 => {
                return jobs.into_iter().try_for_each(|job| self.answer(vec![job]));
            }
            Err(error) => {
                let reply = match error.downcast_ref() {
                    Some(Error::NotHeld { .. } | Error::NoPart(_)) => Reply::NotHeld,
                    _ => Reply::Refused(error.to_string()),
                };
                let _ = jobs.into_iter().next().map(|job| job.reply.send(reply));
                return Ok(());
            }
        };
        let row_time = start.elapsed() / rows.len().max(1) as u32;
        for Job { call, arrival, reply, .. } in jobs {
            // The time of the others' rows is a wait like any other.
            let compute = row_time * call.rows.len() as u32;
            let [queue_us, compute_us] = [arrival.elapsed().saturating_sub(compute), compute]
                .map(|time| time.as_micros() as u32);
            let own = rows.by_ref().take(call.rows.len()).collect();
            let _ = reply.send(Reply::Sums(own, Spent { queue_us, compute_us }));
        }
        Ok(())
    }

    fn compute(&mut self, jobs: &[Job]) -> Result<Vec<Option<PackedRow>>> {
        let calls: Vec<_> = jobs.iter().map(|job| &job.call).collect();
        let Batch { layer, adapters, input, routes, work } = Batch::new(&self.spec, &calls)?;
        let pairs = routes.pairs.len();
        let sums = self.experts.answer(layer, &adapters, input, routes)?;
        self.activity.count(calls.len(), pairs, work);
        let packings = jobs.iter().flat_map(|job| job.call.rows.iter().map(|_| job.packing));
        Ok(sums
            .rows()
            .zip(packings)
            .map(|(row, packing)| Some(PackedRow::new(row?, packing)))
            .collect())
    }
}
