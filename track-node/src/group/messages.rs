//! Converts between the engine's steps and the wire protocol.
//!
//! The engine has a list of cache pools. The protocol has one pool of KV pages and one of recurrent
//! states, which are the first and the second in that list.

use anyhow::{Result, ensure};
use trackyard_engine::{
    Capacity, MAX_STEP_ROWS, Move, PageCopy, PageTable, SequenceCache, StateAt, StatePlan, Step,
    StepSequence, Wipe,
};
use trackyard_placement::MAX_MICRO_BATCHES;
use trackyard_wire::group as wire;

const _: () = assert!(MAX_STEP_ROWS <= trackyard_wire::dispatch::MAX_ROWS);

pub(super) const KV_POOL: usize = 0;
const STATE_POOL: usize = 1;

pub(super) fn encode_capacity(capacity: Capacity) -> wire::Capacity {
    let Capacity { pages, idle_pages, host_pages } = capacity;
    wire::Capacity { pages, idle_pages, host_pages }
}

pub(super) fn decode_capacity(capacity: wire::Capacity) -> Capacity {
    let wire::Capacity { pages, idle_pages, host_pages } = capacity;
    Capacity { pages, idle_pages, host_pages }
}

fn encode_sequence(sequence: &StepSequence) -> wire::StepSequence {
    let &StepSequence { first_position, rows, scored, adapter, ref caches } = sequence;
    let at = |&StateAt { page, position }: &StateAt| wire::StateAt { page, position };
    let (mut tables, mut state) = (Vec::new(), None);
    for cache in caches {
        match cache {
            SequenceCache::Table(PageTable { released, pages }) => {
                tables.push(wire::PageTable { released: *released, pages: pages.clone() });
            }
            SequenceCache::State(StatePlan { start, snapshots, end }) => {
                let snapshots = snapshots.iter().map(at).collect();
                state = Some(wire::StatePlan { start: at(start), snapshots, end: at(end) });
            }
        }
    }
    wire::StepSequence { first_position, rows, scored, adapter, tables, state }
}

fn decode_sequence(sequence: wire::StepSequence) -> StepSequence {
    let wire::StepSequence { first_position, rows, scored, adapter, tables, state } = sequence;
    let at = |wire::StateAt { page, position }| StateAt { page, position };
    let table = |wire::PageTable { released, pages }| PageTable { released, pages };
    let plan = |wire::StatePlan { start, snapshots, end }| StatePlan {
        start: at(start),
        snapshots: snapshots.into_iter().map(at).collect(),
        end: at(end),
    };
    let tables = tables.into_iter().map(table).map(SequenceCache::Table);
    let caches = tables.chain(state.map(plan).map(SequenceCache::State)).collect();
    StepSequence { first_position, rows, scored, adapter, caches }
}

fn encode_moves(moves: &[Vec<Move>], pool: usize) -> Vec<wire::Move> {
    let encode = |&Move { page, slot, to_host }: &Move| wire::Move { page, slot, to_host };
    moves.get(pool).into_iter().flatten().map(encode).collect()
}

fn decode_moves(moves: Vec<wire::Move>) -> Vec<Move> {
    moves
        .into_iter()
        .map(|wire::Move { page, slot, to_host }| Move { page, slot, to_host })
        .collect()
}

pub(super) fn encode_copy(copy: &PageCopy) -> wire::PageCopy {
    let page = (copy.pool == KV_POOL).then_some(copy.page);
    wire::PageCopy { moves: encode_moves(&copy.moves, KV_POOL), page }
}

pub(super) fn decode_copy(copy: wire::PageCopy) -> PageCopy {
    let (pool, page) = copy.page.map_or((STATE_POOL, 0), |page| (KV_POOL, page));
    PageCopy { moves: vec![decode_moves(copy.moves)], pool, page }
}

pub(super) fn encode_step(step: &Step) -> wire::Step {
    wire::Step {
        moves: encode_moves(&step.moves, KV_POOL),
        state_moves: encode_moves(&step.moves, STATE_POOL),
        sequences: step.sequences.iter().map(encode_sequence).collect(),
        micro_batches: step.micro_batches,
    }
}

/// The engine validates all but the number of micro-batches, for which it has no limit.
pub(super) fn decode_step(step: wire::Step) -> Result<Step> {
    let count = step.micro_batches;
    ensure!(usize::from(count) <= MAX_MICRO_BATCHES, "the lead sent {count} micro-batches");
    let moves = [step.moves, step.state_moves].map(decode_moves);
    Ok(Step {
        moves: moves.into(),
        sequences: step.sequences.into_iter().map(decode_sequence).collect(),
        micro_batches: count,
    })
}

pub(super) fn encode_wipe(wipe: &Wipe) -> wire::Wipe {
    let pages = |pool: usize| wipe.pages.get(pool).cloned().unwrap_or_default();
    wire::Wipe { pages: pages(KV_POOL), states: pages(STATE_POOL), buffers: wipe.buffers }
}

pub(super) fn decode_wipe(wipe: wire::Wipe) -> Wipe {
    Wipe { pages: vec![wipe.pages, wipe.states], buffers: wipe.buffers }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_and_wipes_come_back_from_the_wire_unchanged() {
        let table = |released| SequenceCache::Table(PageTable { released, pages: vec![7, 8] });
        let [start, middle, end] = [1, 2, 3].map(|page| StateAt { page, position: 16 * page });
        let state = SequenceCache::State(StatePlan { start, snapshots: vec![middle], end });
        let caches = vec![table(0), table(1), state];
        let sequence =
            StepSequence { first_position: 16, rows: 32, scored: 2, adapter: Some(5), caches };
        let moves = [1, 2].map(|page| vec![Move { page, slot: 9, to_host: page == 1 }]).into();
        let step = Step { moves, sequences: vec![sequence], micro_batches: 2 };
        let sent = encode_step(&step);
        assert_eq!((sent.state_moves[0].page, sent.sequences[0].tables.len()), (2, 2));
        assert_eq!(decode_step(sent.clone()).unwrap(), step);
        assert!(decode_step(wire::Step { micro_batches: 200, ..sent }).is_err());
        let wipe = Wipe { pages: vec![vec![4, 5], vec![6]], buffers: true };
        assert_eq!(decode_wipe(encode_wipe(&wipe)), wipe);
    }
}
