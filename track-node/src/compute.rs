//! The loops of a track node's compute thread, which drive the engine.

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use trackyard_engine::{Alone, Arrival, Engine, Follower, Group};
use trackyard_generation::{Failure, PageName};
use trackyard_kernels::Device;

use crate::group::{CurrentSession, Session, Syncer};

/// What the network asks of a lead's engine, which does it between two steps.
pub(crate) enum Work {
    Run(Box<Arrival>),
    Export(PageName, oneshot::Sender<Option<Bytes>>),
    Import(PageName, Bytes, oneshot::Sender<()>),
    /// This is answered once the pages of the sequences that have ended are in the prefix cache.
    Settle(oneshot::Sender<()>),
    Keep {
        names: Vec<PageName>,
        outdated: Vec<PageName>,
    },
}

/// A lead's way to its group. A track that is alone has no `session`.
struct Membership<'a, D: Device> {
    session: Option<&'a CurrentSession>,
    syncer: Syncer<D>,
}

impl<D: Device> Membership<'_, D> {
    /// The session is held for one call only, so that a broken group can be replaced.
    fn with<T>(&mut self, call: impl FnOnce(Result<&mut dyn Group<D>, Failure>) -> T) -> T {
        match self.session.map(CurrentSession::lock) {
            None => call(Ok(&mut Alone)),
            Some(Ok(mut session)) => call(Ok(&mut self.syncer.with(&mut session))),
            Some(Err(failure)) => call(Err(failure)),
        }
    }

    /// Returns the default if the group is incomplete, or has a member that cannot copy pages.
    fn copying<T: Default>(
        &mut self,
        copy: impl FnOnce(&mut dyn Group<D>) -> Result<T>,
    ) -> Result<T> {
        self.with(|group| group.ok().filter(|it| it.copies_pages()).map_or(Ok(T::default()), copy))
    }
}

/// Does one piece of work, and returns whether it was a request. An answer that nobody waits for
/// any more is dropped.
fn take<D: Device>(engine: &mut Engine<D>, group: &mut Membership<D>, work: Work) -> Result<bool> {
    match work {
        Work::Run(arrival) => {
            engine.add(*arrival);
            return Ok(true);
        }
        Work::Export(name, answer) => {
            drop(answer.send(group.copying(|it| engine.export_page(name, it))?))
        }
        Work::Import(name, bytes, answer) => {
            let _ = answer.send(group.copying(|it| engine.import_page(name, bytes, it))?);
        }
        Work::Settle(answer) => {
            engine.remove_ended();
            let _ = answer.send(());
        }
        Work::Keep { names, outdated } => engine.keep_pages(&names, &outdated),
    }
    Ok(false)
}

/// Schedules and runs requests until the intake is gone, or a device is lost.
pub(crate) fn lead<D: Device>(
    mut engine: Engine<D>,
    mut queue: mpsc::UnboundedReceiver<Work>,
    session: Option<&CurrentSession>,
    syncer: Syncer<D>,
) -> Result<()> {
    let (mut group, mut has_requests) = (Membership { session, syncer }, false);
    loop {
        while !has_requests {
            let Some(work) = queue.blocking_recv() else { return Ok(()) };
            has_requests = take(&mut engine, &mut group, work)?;
        }
        // What arrives meanwhile waits for the next step, so that copies cannot hold up all steps.
        for _ in 0..queue.len() {
            let Ok(work) = queue.try_recv() else { break };
            take(&mut engine, &mut group, work)?;
        }
        has_requests = group.with(|group| engine.step(group))?;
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
