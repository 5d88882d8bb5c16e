//! Takes micro-batches through a list of layer parts.

use anyhow::Result;
use trackyard_kernels::Device;

use super::micro_batch::MicroBatch;
use super::part::{Output, Part};
use super::residual::Stream;
use super::workspace::Workspace;
use crate::heartbeat::Heartbeat;

/// Watches each part as the driver runs it on one micro-batch.
pub(crate) trait Observer<D: Device> {
    /// Sees the rows that the part's body is about to get.
    fn before(&mut self, _part: &Part<D>, _input: &D::Rows) -> Result<()> {
        Ok(())
    }

    /// Sees the residual stream after the part, and the gate's choices if it has experts.
    fn after(&mut self, _: &Part<D>, _state: &D::Rows, _routes: Option<&D::Routes>) -> Result<()> {
        Ok(())
    }
}

/// The unit value watches nothing.
impl<D: Device> Observer<D> for () {}

impl<D: Device> Observer<D> for Heartbeat {
    fn before(&mut self, _: &Part<D>, _: &D::Rows) -> Result<()> {
        self.beat();
        Ok(())
    }
}

pub(crate) struct Driver<D: Device> {
    pub work: Workspace<D>,
    /// These two buffers hold a body's input and its update. Between runs they are free for use.
    pub normed: D::Rows,
    pub update: D::Rows,
}

impl<D: Device> Driver<D> {
    pub fn new(work: Workspace<D>) -> Self {
        Self { work, normed: Default::default(), update: Default::default() }
    }

    /// Runs all parts on all micro-batches. Each micro-batch runs until it has called its experts,
    /// and collects their sums in its next turn.
    pub fn run(
        &mut self,
        parts: &[Part<D>],
        batches: &mut [&mut MicroBatch<D>],
        observer: &mut dyn Observer<D>,
    ) -> Result<()> {
        let calls_experts = |part: &Part<D>| part.body.routed_experts().is_some();
        let mut open = None;
        // The last, empty turn collects the last call.
        for turn in parts.split_inclusive(calls_experts).chain([&[][..]]) {
            for (index, batch) in batches.iter_mut().enumerate() {
                batch.context.index = index;
                if let Some(part) = open {
                    self.end_part(part, batch, observer)?;
                }
                for part in turn {
                    self.begin_part(part, batch, observer)?;
                    if !calls_experts(part) {
                        self.end_part(part, batch, observer)?;
                    }
                }
            }
            open = turn.last().filter(|part| calls_experts(part));
        }
        Ok(())
    }

    fn begin_part(
        &mut self,
        part: &Part<D>,
        batch: &mut MicroBatch<D>,
        observer: &mut dyn Observer<D>,
    ) -> Result<()> {
        let Self { work, normed, update } = self;
        let MicroBatch { context, state, kept, .. } = batch;
        work.products.adapters.clone_from(&context.adapters);
        let rows = context.rows();
        let input =
            part.residual.read(work, Stream { rows, state, update, scratch: normed, kept })?;
        observer.before(part, input.rows)?;
        let has_update = part.body.run(work, context, input)? == Output::Update;
        if has_update {
            part.residual
                .write(&work.device, &mut Stream { rows, state, update, scratch: normed, kept })?;
        }
        // A GPU puts work off, and would start on its own experts only once the rows are back.
        if part.body.routed_experts().is_some() && work.executors.leaves_device() {
            work.device.start()?;
        }
        Ok(())
    }

    fn end_part(
        &mut self,
        part: &Part<D>,
        batch: &mut MicroBatch<D>,
        observer: &mut dyn Observer<D>,
    ) -> Result<()> {
        let Self { work: Workspace { device, executors, .. }, normed, update } = self;
        let MicroBatch { context, state, kept, .. } = batch;
        let stream = &mut Stream { rows: context.rows(), state, update, scratch: normed, kept };
        let mut routes = None;
        if part.body.routed_experts().is_some() {
            let experts = executors.collect(device, context.index)?;
            part.residual.write_sums(device, stream, &experts)?;
            routes = Some(experts.routes);
        }
        part.residual.finish(device, stream)?;
        observer.after(part, stream.state, routes)
    }

    pub fn free_buffers(&mut self) {
        (self.normed, self.update) = Default::default();
        self.work.free_buffers();
    }
}
