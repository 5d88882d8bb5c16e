//! The engine of a track group's follower, which has no scheduler and runs what its lead orders.

use anyhow::Result;
use trackyard_kernels::Device;

use crate::forward::Forward;
use crate::group::{Group, abort};
use crate::step::{Step, Wipe};

/// What a lead has its followers do.
pub enum Order {
    Step(Step),
    Wipe(Wipe),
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
            Order::Step(step) => {
                let _timer = forward.metrics.step_seconds.start_timer();
                forward.metrics.running.set(step.sequences.len() as i64);
                forward.run(&step, &[], group).and_then(|()| forward.finish())
            }
        };
        forward.metrics.running.set(0);
        if let Err(error) = ran {
            forward.rest();
            abort(group, error)?;
        }
        Ok(())
    }

    /// Clears what a group that has ended may have left in private mode.
    pub fn leave_group(&mut self) -> Result<()> {
        self.forward.wipe_all()
    }
}
