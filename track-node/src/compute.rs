//! The loops of a track node's compute thread, which drive the engine.

use anyhow::Result;
use tokio::sync::mpsc;
use trackyard_engine::{Alone, Arrival, Engine, Follower};
use trackyard_kernels::Device;

use crate::group::{CurrentSession, Session, Syncer};

/// Schedules and runs requests until the intake is gone, or a device is lost. A track that is
/// alone has no `session`.
pub(crate) fn lead<D: Device>(
    mut engine: Engine<D>,
    mut arrivals: mpsc::UnboundedReceiver<Arrival>,
    session: Option<&CurrentSession>,
    mut syncer: Syncer<D>,
) -> Result<()> {
    let mut has_work = false;
    loop {
        if !has_work {
            let Some(arrival) = arrivals.blocking_recv() else { return Ok(()) };
            engine.add(arrival);
        }
        while let Ok(arrival) = arrivals.try_recv() {
            engine.add(arrival);
        }
        // The session is held for the step only, so that a broken group can be replaced.
        has_work = match session.map(CurrentSession::lock) {
            None => engine.step(Ok(&mut Alone)),
            Some(Ok(mut session)) => engine.step(Ok(&mut syncer.with(&mut session))),
            Some(Err(failure)) => engine.step(Err(failure)),
        }?;
        engine.encode_images()?;
    }
}

/// Runs the orders of one lead after the other, until the node stops or a device is lost.
pub(crate) fn follow<D: Device>(
    mut follower: Follower<D>,
    mut sessions: mpsc::Receiver<Session>,
    mut syncer: Syncer<D>,
) -> Result<()> {
    while let Some(mut session) = sessions.blocking_recv() {
        while let Ok(order) = session.next_order() {
            follower.obey(order, &mut syncer.with(&mut session))?;
        }
        follower.leave_group()?;
    }
    Ok(())
}
