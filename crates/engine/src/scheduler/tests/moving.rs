//! Simulates two tracks that copy long contexts to each other, and are killed and drained.

use trackyard_generation::PageName;

use super::*;
use crate::cache::Entry;

const LONGEST: usize = 640;

#[derive(Clone, Debug)]
enum Event {
    Arrive {
        scope: u8,
        length: u32,
        fork: u32,
        generated: usize,
    },
    Run(usize),
    /// Copies the running sequences, apart from every so many pages.
    Copy(usize),
    Kill,
    Drain,
}

fn event() -> impl Strategy<Value = Event> {
    let arrive =
        |(scope, length, fork, generated)| Event::Arrive { scope, length, fork, generated };
    prop_oneof![
        3 => (0..2_u8, 1..500_u32, 0..600_u32, 1..140_usize).prop_map(arrive),
        5 => (1..30_usize).prop_map(Event::Run),
        2 => (2..80_usize).prop_map(Event::Copy),
        1 => Just(Event::Kill),
        1 => Just(Event::Drain),
    ]
}

impl Bench {
    fn settle_moves(&mut self) {
        for (index, moves) in self.scheduler.take_moves().into_iter().enumerate() {
            run_moves(moves, &mut self.pages[index], &mut self.host[index]);
        }
    }

    fn export(&mut self, name: PageName) -> Option<[u64; PAGE_TOKENS]> {
        let (pool, page) = self.scheduler.pin_page(name)?;
        self.settle_moves();
        self.scheduler.unpin_page(pool, page, None);
        Some(self.pages[pool][&page])
    }

    fn import(&mut self, name: PageName, marks: [u64; PAGE_TOKENS]) {
        if let Some((pool, page)) = self.scheduler.pin_new_page(name) {
            self.settle_moves();
            self.pages[pool].insert(page, marks);
            self.scheduler.unpin_page(pool, page, Some(name));
        }
    }

    fn copy_to(&mut self, other: &mut Self, lost_stride: usize) {
        let Scheduler { running, demand, index, .. } = &self.scheduler;
        let mut names = Vec::new();
        for sequence in running {
            let scope = PrefixKey::scope(&[&[sequence.request.0]]);
            let keys: Vec<_> = scope.chain(&sequence.tokens, 0, &[]).collect();
            let name = |Entry { group, page }| (group, keys[page]);
            let hit = demand.find_prefix(0, keys.len(), |entry| index.has(name(entry)));
            names.extend(demand.entries(hit).into_iter().map(name));
        }
        for (_, name) in (1..).zip(names).filter(|(at, _)| at % lost_stride != 0) {
            self.export(name).into_iter().for_each(|marks| other.import(name, marks));
        }
    }

    fn resume_on(self, other: &mut Self) {
        for sequence in self.scheduler.running.into_iter().chain(self.scheduler.waiting) {
            let (scope, length) = sequence.request;
            let rest = length - sequence.tokens.len();
            other.arrive(scope, sequence.tokens, rest, true);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn sequences_outlive_their_tracks_on_their_own_keys_and_values(
        events in prop::collection::vec((0..2_usize, event()), 1..30),
        windows in prop::collection::vec(prop::option::of(1..90_usize), 1..3),
        spare in 0..150_usize, idle_pages in 0..150_usize, host_pages in 0..40_usize,
        states in prop::option::of((1..7_usize, 0..5_usize, 0..3_usize)),
    ) {
        let demand = demand(&windows, 128);
        let capacity = Capacity { pages: demand.pages(0, LONGEST) + spare, idle_pages, host_pages };
        let states = states.map(|(pages, idle_pages, host_pages)| Capacity { pages, idle_pages, host_pages });
        let start = || Bench::new(&[capacity], demand.clone(), 4, 4).with_states(states);
        let mut tracks = [start(), start()];
        for (own, event) in events {
            let [track, other] = tracks.get_disjoint_mut([own, 1 - own]).unwrap();
            match event {
                Event::Arrive { scope, length, fork, generated } => {
                    let tokens = (0..length).map(|at| at % 4 + u32::from(at == fork));
                    track.add(scope, tokens.collect(), generated);
                }
                Event::Run(steps) => (0..steps).for_each(|_| drop(track.advance())),
                Event::Copy(lost_stride) => track.copy_to(other, lost_stride),
                Event::Kill => std::mem::replace(track, start()).resume_on(other),
                Event::Drain => {
                    track.copy_to(other, usize::MAX);
                    std::mem::replace(track, start()).resume_on(other);
                }
            }
        }
        for mut track in tracks {
            prop_assert!((0..20_000).any(|_| track.advance().is_empty()));
            let Scheduler { running, waiting, pools, .. } = &track.scheduler;
            prop_assert_eq!((running.len(), waiting.len(), pools.iter().map(Pool::used).sum()), (0, 0, 0_usize));
        }
    }
}

#[test]
fn a_drained_sequence_runs_only_what_follows_its_last_page_or_snapshot() {
    let roomy = Capacity { pages: 200, idle_pages: 200, host_pages: 0 };
    for (states, rows) in [(None, 600 % PAGE_TOKENS), (Some(roomy), 600 % 64)] {
        let start =
            || Bench::new(&[roomy], demand(&[None, Some(40)], 512), 4, 0).with_states(states);
        let (mut track, mut other) = (start(), start());
        track.add(0, (0..500).collect(), 140);
        while track.scheduler.running.first().is_none_or(|it| it.tokens.len() < 600) {
            track.advance();
        }
        track.copy_to(&mut other, usize::MAX);
        track.resume_on(&mut other);
        assert_eq!(other.advance(), [rows]);
    }
}

#[test]
fn one_snapshot_follows_a_long_prompt() {
    let roomy = Capacity { pages: 300, idle_pages: 300, host_pages: 0 };
    let start = || Bench::plain(roomy, 512).with_states(Some(roomy));
    let (mut track, mut other) = (start(), start());
    track.add(0, (0..2800).collect(), 1);
    while track.scheduler.running.first().is_none_or(|it| it.computed < 2500) {
        track.advance();
    }
    assert_eq!(track.kept_states(), 1);
    track.copy_to(&mut other, usize::MAX);
    track.resume_on(&mut other);
    while !other.advance().is_empty() {}
    assert_eq!(other.rows, 2800 - 2048);
}
