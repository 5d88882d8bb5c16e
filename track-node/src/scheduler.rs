//! Decides what each step runs and who holds which KV pages. It touches no tensor and no clock.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use trackyard_kernels::PAGE_TOKENS;
use trackyard_wire::group::PageTable;

use crate::paging::Demand;

/// Always `computed <= tokens.len()`. When a step is planned, a running sequence has pages for all
/// its tokens; or in a table with a window, for those that its next chunk can see.
pub(crate) struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// How many of them have their keys and values in the cache.
    pub computed: usize,
    pub tables: Vec<PageTable>,
    pub request: T,
}

/// Positions to run of the sequence at this index of [`Scheduler::running`].
pub(crate) struct Chunk {
    pub sequence: usize,
    pub positions: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Step {
    pub chunks: Vec<Chunk>,
    pub preempted: usize,
}

/// Hands out the lowest pages first, so that the rest of the cache is never touched.
#[derive(Default)]
struct Pages {
    total: usize,
    ever_used: usize,
    returned: BTreeSet<u32>,
}

impl Pages {
    fn free(&self) -> usize {
        self.total - self.ever_used + self.returned.len()
    }

    fn take(&mut self) -> u32 {
        self.returned.pop_first().unwrap_or_else(|| {
            self.ever_used += 1;
            self.ever_used as u32 - 1
        })
    }

    /// Takes back what the sequence's windows have left behind.
    fn trim<T>(&mut self, sequence: &mut Sequence<T>, demand: &Demand) {
        for (table, window) in sequence.tables.iter_mut().zip(&demand.windows) {
            let unseen = window.map_or(0, |window| (sequence.computed + 1).saturating_sub(window))
                / PAGE_TOKENS;
            self.returned.extend(table.pages.drain(..unseen - table.released as usize));
            table.released = unseen as u32;
        }
    }

    /// False, and nothing is given, if too few are free.
    fn fill<T>(&mut self, sequence: &mut Sequence<T>, demand: &Demand) -> bool {
        let (all, next) = (sequence.tokens.len(), sequence.computed + demand.chunk_tokens);
        let missing = |table: &PageTable, window: &Option<usize>| {
            let end = window.map_or(all, |_| all.min(next));
            end.div_ceil(PAGE_TOKENS) - table.released as usize - table.pages.len()
        };
        let needed: usize =
            sequence.tables.iter().zip(&demand.windows).map(|(t, w)| missing(t, w)).sum();
        let enough = needed <= self.free();
        for (table, window) in sequence.tables.iter_mut().zip(&demand.windows).filter(|_| enough) {
            table.pages.extend((0..missing(table, window)).map(|_| self.take()));
        }
        enough
    }

    fn take_back<T>(&mut self, sequence: &mut Sequence<T>) {
        self.returned
            .extend(sequence.tables.iter_mut().flat_map(|table| std::mem::take(table).pages));
        sequence.computed = 0;
    }
}

pub(crate) struct Scheduler<T> {
    pages: Pages,
    demand: Demand,
    max_running: usize,
    /// Both in order of arrival, and all that run came before all that wait.
    pub running: Vec<Sequence<T>>,
    pub waiting: VecDeque<Sequence<T>>,
}

impl<T> Scheduler<T> {
    pub fn new(pages: usize, demand: Demand, max_running: usize) -> Self {
        let pages = Pages { total: pages, ..Pages::default() };
        Self { pages, demand, max_running, running: Vec::new(), waiting: VecDeque::new() }
    }

    /// One that would outgrow the whole cache must be removed before the next plan.
    pub fn add(&mut self, tokens: Vec<u32>, request: T) {
        let tables = vec![PageTable::default(); self.demand.windows.len()];
        self.waiting.push_back(Sequence { tokens, computed: 0, tables, request });
    }

    /// The waiting requests that would outgrow the whole cache.
    pub fn too_long(&mut self, final_length: fn(&T) -> usize) -> impl Iterator<Item = &mut T> {
        let (demand, total) = (&self.demand, self.pages.total);
        let requests = self.waiting.iter_mut().map(|sequence| &mut sequence.request);
        requests.filter(move |request| demand.pages(final_length(request)) > total)
    }

    pub fn requests(&mut self) -> impl Iterator<Item = &mut T> {
        self.running.iter_mut().chain(&mut self.waiting).map(|sequence| &mut sequence.request)
    }

    /// Removes the sequences that `over` picks, and frees their pages.
    pub fn remove(&mut self, over: impl Fn(&T) -> bool) {
        self.waiting.retain(|sequence| !over(&sequence.request));
        for mut sequence in self.running.extract_if(.., |sequence| over(&sequence.request)) {
            self.pages.take_back(&mut sequence);
        }
    }

    /// Starts over with an empty cache of this size. Returns how many sequences were running.
    pub fn restart(&mut self, pages: usize) -> usize {
        let running = self.running.len();
        (0..running).for_each(|_| self.preempt_youngest());
        self.pages = Pages { total: pages, ..Pages::default() };
        running
    }

    pub fn used_pages(&self) -> usize {
        self.pages.total - self.pages.free()
    }

    /// Every decoding sequence gets its token, and prompts share `chunk_tokens`, oldest first.
    pub fn plan(&mut self) -> Step {
        let mut step = Step { preempted: self.grow(), ..Step::default() };
        let mut budget = self.demand.chunk_tokens;
        for index in 0.. {
            if index == self.running.len() && !(budget > 0 && self.admit()) {
                break;
            }
            let Sequence { tokens, computed, .. } = &self.running[index];
            let rows = match tokens.len() - computed {
                1 if *computed > 0 => 1,
                pending => {
                    let rows = pending.min(budget);
                    budget -= rows;
                    rows
                }
            };
            if rows > 0 {
                step.chunks.push(Chunk { sequence: index, positions: *computed..computed + rows });
            }
        }
        step
    }

    /// Gives running sequences room for their new tokens. Where there is none, the youngest start
    /// over later, so that the oldest always finishes.
    fn grow(&mut self) -> usize {
        self.running.iter_mut().for_each(|sequence| self.pages.trim(sequence, &self.demand));
        let (mut index, mut preempted) = (0, 0);
        while index < self.running.len() {
            if self.pages.fill(&mut self.running[index], &self.demand) {
                index += 1;
            } else {
                self.preempt_youngest();
                preempted += 1;
            }
        }
        preempted
    }

    fn preempt_youngest(&mut self) {
        if let Some(mut youngest) = self.running.pop() {
            self.pages.take_back(&mut youngest);
            self.waiting.push_front(youngest);
        }
    }

    /// Only where the whole prompt fits, though windows take their pages chunk by chunk.
    fn admit(&mut self) -> bool {
        let room = self.running.len() < self.max_running;
        let admitted = self.waiting.pop_front_if(|first| {
            room && self.demand.pages(first.tokens.len()) <= self.pages.free()
                && self.pages.fill(first, &self.demand)
        });
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    /// Runs a step. A request is the number of tokens still to generate.
    fn advance(scheduler: &mut Scheduler<Cell<usize>>) -> Step {
        let step = scheduler.plan();
        let held: Vec<_> = scheduler
            .running
            .iter()
            .flat_map(|s| &s.tables)
            .flat_map(|t| t.pages.clone())
            .collect();
        assert_eq!(BTreeSet::from_iter(&held).len(), scheduler.used_pages());
        assert_eq!(held.len(), scheduler.used_pages(), "a page is held twice");
        assert!(held.iter().all(|&page| (page as usize) < scheduler.pages.total));
        for Chunk { sequence, positions } in &step.chunks {
            let sequence = &mut scheduler.running[*sequence];
            assert_eq!(positions.start, sequence.computed);
            for (table, window) in sequence.tables.iter().zip(&scheduler.demand.windows) {
                let first_seen = (positions.start + 1).saturating_sub(window.unwrap_or(usize::MAX));
                assert_eq!(table.released as usize, first_seen / PAGE_TOKENS);
                assert!(
                    positions.end <= (table.released as usize + table.pages.len()) * PAGE_TOKENS
                );
            }
            sequence.computed = positions.end;
            if sequence.computed == sequence.tokens.len() {
                sequence.tokens.push(0);
                sequence.request.set(sequence.request.get() - 1);
            }
        }
        scheduler.remove(|left| left.get() == 0);
        step
    }

    fn without_windows(chunk_tokens: usize) -> Demand {
        Demand { windows: vec![None], chunk_tokens }
    }

    fn rows(step: &Step) -> Vec<usize> {
        step.chunks.iter().map(|chunk| chunk.positions.len()).collect()
    }

    proptest! {
        #[test]
        fn everything_finishes_and_all_pages_come_back(
            requests in prop::collection::vec((1..60_usize, 1..36_usize), 1..12),
            spare in 0..8_usize, chunk in 1..70_usize, max_running in 1..6_usize,
            windows in prop::collection::vec(prop::option::of(1..40_usize), 1..4),
        ) {
            let demand = Demand { windows, chunk_tokens: chunk };
            let mut scheduler = Scheduler::new(demand.pages(96) + spare, demand, max_running);
            for (prompt, generated) in requests {
                scheduler.add(vec![0; prompt], Cell::new(generated));
            }
            for _ in 0..20_000 {
                let rows = rows(&advance(&mut scheduler));
                prop_assert!(rows.len() <= max_running);
                prop_assert!(rows.iter().sum::<usize>() <= chunk + max_running);
                if rows.is_empty() {
                    break;
                }
            }
            prop_assert_eq!((scheduler.running.len(), scheduler.waiting.len(), scheduler.used_pages()), (0, 0, 0));
        }
    }

    #[test]
    fn a_long_prompt_goes_in_chunks_beside_the_decoding() {
        let mut scheduler = Scheduler::new(100, without_windows(32), 8);
        scheduler.add(vec![0; 4], Cell::new(9));
        scheduler.add(vec![0; 70], Cell::new(9));
        let steps = [(); 4].map(|()| rows(&advance(&mut scheduler)));
        assert_eq!(steps, [[4, 28], [1, 32], [1, 10], [1, 1]]);
    }

    #[test]
    fn the_youngest_is_preempted_and_keeps_its_tokens() {
        let mut scheduler = Scheduler::new(2, without_windows(32), 8);
        scheduler.add(vec![0; 16], Cell::new(2));
        scheduler.add(vec![0; 10], Cell::new(2));
        assert_eq!(rows(&advance(&mut scheduler)), [16, 10]);
        let crowded = advance(&mut scheduler);
        assert_eq!((rows(&crowded), crowded.preempted), (vec![1], 1));
        assert_eq!(rows(&advance(&mut scheduler)), [11]);
    }
}
