//! Decides what each step runs and who holds which KV pages. It touches no tensor and no clock.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use trackyard_kernels::PAGE_TOKENS;

/// Always `computed <= tokens.len()`, and a running sequence has pages for all its tokens when a
/// step is planned.
pub(crate) struct Sequence<T> {
    pub tokens: Vec<u32>,
    /// How many of them have their keys and values in the cache.
    pub computed: usize,
    pub pages: Vec<u32>,
    pub request: T,
}

impl<T> Sequence<T> {
    fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len()
    }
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

    /// False, and nothing is given, if too few are free.
    fn fill<T>(&mut self, sequence: &mut Sequence<T>) -> bool {
        let enough = sequence.missing_pages() <= self.free();
        while enough && sequence.missing_pages() > 0 {
            sequence.pages.push(self.returned.pop_first().unwrap_or_else(|| {
                self.ever_used += 1;
                self.ever_used as u32 - 1
            }));
        }
        enough
    }
}

pub(crate) struct Scheduler<T> {
    pages: Pages,
    chunk_tokens: usize,
    max_running: usize,
    /// Both in order of arrival, and all that run came before all that wait.
    pub running: Vec<Sequence<T>>,
    waiting: VecDeque<Sequence<T>>,
}

impl<T> Scheduler<T> {
    pub fn new(pages: usize, chunk_tokens: usize, max_running: usize) -> Self {
        let pages = Pages { total: pages, ..Pages::default() };
        Self { pages, chunk_tokens, max_running, running: Vec::new(), waiting: VecDeque::new() }
    }

    /// The sequence must never outgrow the whole cache.
    pub fn add(&mut self, tokens: Vec<u32>, request: T) {
        self.waiting.push_back(Sequence { tokens, computed: 0, pages: Vec::new(), request });
    }

    /// Removes the sequences that `over` picks, and frees their pages.
    pub fn remove(&mut self, over: impl Fn(&T) -> bool) {
        self.waiting.retain(|sequence| !over(&sequence.request));
        for sequence in self.running.extract_if(.., |sequence| over(&sequence.request)) {
            self.pages.returned.extend(sequence.pages);
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn used_pages(&self) -> usize {
        self.pages.total - self.pages.free()
    }

    /// Every decoding sequence gets its token, and prompts share `chunk_tokens`, oldest first.
    pub fn plan(&mut self) -> Step {
        let mut step = Step { preempted: self.grow(), ..Step::default() };
        let mut budget = self.chunk_tokens;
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
        let (mut index, mut preempted) = (0, 0);
        while index < self.running.len() {
            if self.pages.fill(&mut self.running[index]) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.pages.returned.extend(youngest.pages.drain(..));
                youngest.computed = 0;
                self.waiting.push_front(youngest);
                preempted += 1;
            }
        }
        preempted
    }

    fn admit(&mut self) -> bool {
        let room = self.running.len() < self.max_running;
        let admitted = self.waiting.pop_front_if(|first| room && self.pages.fill(first));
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
        let held: Vec<_> = scheduler.running.iter().flat_map(|s| s.pages.clone()).collect();
        assert_eq!(BTreeSet::from_iter(&held).len(), scheduler.used_pages());
        assert_eq!(held.len(), scheduler.used_pages(), "a page is held twice");
        assert!(held.iter().all(|&page| (page as usize) < scheduler.pages.total));
        for Chunk { sequence, positions } in &step.chunks {
            let sequence = &mut scheduler.running[*sequence];
            assert_eq!(positions.start, sequence.computed);
            assert!(positions.end <= sequence.pages.len() * PAGE_TOKENS);
            sequence.computed = positions.end;
            if sequence.computed == sequence.tokens.len() {
                sequence.tokens.push(0);
                sequence.request.set(sequence.request.get() - 1);
            }
        }
        scheduler.remove(|left| left.get() == 0);
        step
    }

    fn rows(step: &Step) -> Vec<usize> {
        step.chunks.iter().map(|chunk| chunk.positions.len()).collect()
    }

    proptest! {
        #[test]
        fn everything_finishes_and_all_pages_come_back(
            requests in prop::collection::vec((1..60_usize, 1..36_usize), 1..12),
            pages in 6..14_usize, chunk in 1..70_usize, max_running in 1..6_usize,
        ) {
            let mut scheduler = Scheduler::new(pages, chunk, max_running);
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
            prop_assert_eq!((scheduler.running.len(), scheduler.waiting(), scheduler.used_pages()), (0, 0, 0));
        }
    }

    #[test]
    fn a_long_prompt_goes_in_chunks_beside_the_decoding() {
        let mut scheduler = Scheduler::new(100, 32, 8);
        scheduler.add(vec![0; 4], Cell::new(9));
        scheduler.add(vec![0; 70], Cell::new(9));
        let steps = [(); 4].map(|()| rows(&advance(&mut scheduler)));
        assert_eq!(steps, [[4, 28], [1, 32], [1, 10], [1, 1]]);
    }

    #[test]
    fn the_youngest_is_preempted_and_keeps_its_tokens() {
        let mut scheduler = Scheduler::new(2, 32, 8);
        scheduler.add(vec![0; 16], Cell::new(2));
        scheduler.add(vec![0; 10], Cell::new(2));
        assert_eq!(rows(&advance(&mut scheduler)), [16, 10]);
        let crowded = advance(&mut scheduler);
        assert_eq!((rows(&crowded), crowded.preempted), (vec![1], 1));
        assert_eq!(rows(&advance(&mut scheduler)), [11]);
    }
}
