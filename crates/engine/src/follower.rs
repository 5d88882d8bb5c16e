//! The engine of a track group's follower, which has no scheduler and runs what its lead orders.

use anyhow::Result;
use bytes::Bytes;
use trackyard_kernels::Device;

use crate::forward::Forward;
use crate::group::{Group, abort};
use crate::step::{PageCopy, Step, Wipe};

/// What a lead has its followers do.
pub enum Order {
    Step(Step),
    Wipe(Wipe),
    Export(PageCopy),
    Import(PageCopy, Bytes),
}

pub struct Follower<D: Device> {
    forward: Forward<D>,
}

impl<D: Device> Follower<D> {
    pub fn new(forward: Forward<D>) -> Self {
        Self { forward }
    }

    /// Carries out an order, and ends the group if that fails. Only a lost device is an error.
    pub fn obey(&mut self, order: Order, group: &mut dyn Group<D>) -> Result<()> {
        let forward = &mut self.forward;
        let ran = match order {
            Order::Wipe(wipe) => forward.wipe(&wipe),
            Order::Export(copy) => {
                forward.export_page(&copy).and_then(|it| group.hand_in(it.into()))
            }
            Order::Import(copy, part) => forward.import_page(&copy, &part),
            Order::Step(step) => {
                let _timer = forward.metrics.step_seconds.start_timer();
                forward.metrics.running.set(step.sequences.len() as i64);
                forward.run(&step, Default::default(), group).and_then(|()| forward.finish())
            }
        };
        forward.metrics.running.set(0);
        if let Err(error) = ran {
            forward.rest();
            abort(group, error)?;
        }
        Ok(())
    }

    /// Gives up the pages of a group that has ended, and clears them in private mode.
    pub fn leave_group(&mut self) -> Result<()> {
        self.forward.trim_caches(Vec::new);
        self.forward.wipe_all()
    }
}
