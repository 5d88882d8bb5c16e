mod moving;
mod tenants;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use trackyard_generation::PrefixKey;
use trackyard_kernels::{MAX_REPLAYED, PAGE_TOKENS, Sampler};
use trackyard_model::Retention;

use super::*;
use crate::cache::CacheGroup;
use crate::draft::NgramDrafter;
use crate::step::StatePlan;

/// A page has a mark for each position. A state's page has the mark of its last token first.
type Pages = HashMap<u32, [u64; PAGE_TOKENS]>;

impl Drafted for (u8, usize) {
    fn final_length(&self) -> usize {
        self.1
    }

    fn sampler(&self, _: usize, _: &[u32]) -> Sampler {
        Sampler::default()
    }
}

/// Runs the steps on a cache whose slots remember their group, scope and all tokens up to theirs.
struct Bench {
    /// A request is its scope and its final length.
    scheduler: Scheduler<(u8, usize)>,
    /// Each pool's pages on the device, and in host memory.
    pages: Vec<Pages>,
    host: Vec<Pages>,
    rows: usize,
    /// The predicted time of all steps so far.
    seconds: f64,
    /// The tenant of the next arrival.
    tenant: u64,
}

/// Makes groups with these windows, which all draw from the first pool.
fn demand(windows: &[Option<usize>], chunk_tokens: usize) -> Demand {
    let group = |window: &Option<usize>| CacheGroup {
        retention: window.map_or(Retention::All, Retention::Window),
        pool: 0,
    };
    Demand { groups: windows.iter().map(group).collect(), chunk_tokens }
}

fn run_moves<T: Copy>(moves: Vec<Move>, device: &mut HashMap<u32, T>, host: &mut HashMap<u32, T>) {
    for Move { page, slot, to_host } in moves {
        if to_host {
            host.insert(slot, device[&page])
        } else {
            device.insert(page, host[&slot])
        };
    }
}

fn marks(group: usize, scope: u8, tokens: &[u32]) -> Vec<u64> {
    let mix = |mark: &mut u64, token: &u32| {
        *mark = (*mark ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23);
        Some(*mark)
    };
    tokens.iter().scan((group as u64 + 1) << 32 | u64::from(scope) << 48, mix).collect()
}

/// What the model says next: mostly a cycle, so that draft tokens are often right.
fn next_token(tokens: &[u32]) -> u32 {
    (tokens.len() % 4 + usize::from(tokens.len().is_multiple_of(19))) as u32
}

fn uncached(pages: usize) -> Capacity {
    Capacity { pages, ..Capacity::default() }
}

impl Bench {
    fn new(
        capacities: &[Capacity],
        demand: Demand,
        max_running: usize,
        draft_tokens: usize,
    ) -> Self {
        let windows = demand.groups.iter().filter_map(|group| match group.retention {
            Retention::All => Some(None),
            Retention::Window(size) => Some(Some(size)),
            Retention::Snapshot => None,
        });
        let pace = Pace::with_seconds([0.01, 0.0, 1e-4, 0.0, 1e-6], windows.collect());
        let pause_limit = Duration::from_secs(1);
        let options = Options { max_running, draft_tokens, pause_limit, ..Options::small(0) };
        let drafter = Box::new(NgramDrafter::default());
        let mut scheduler = Scheduler::new(demand, pace, options, drafter);
        scheduler.restart(capacities);
        let pages = vec![Pages::new(); capacities.len()];
        Self { scheduler, host: pages.clone(), pages, rows: 0, seconds: 0.0, tenant: 0 }
    }

    /// Adds a group of recurrent layers with a pool of its own.
    fn with_states(mut self, states: Option<Capacity>) -> Self {
        let Some(states) = states else { return self };
        let pools = self.scheduler.pools.iter().map(|pool| pool.capacity);
        let capacities: Vec<_> = pools.chain([states]).collect();
        let group = CacheGroup { retention: Retention::Snapshot, pool: self.pages.len() };
        self.scheduler.demand.groups.push(group);
        self.scheduler.restart(&capacities);
        self.pages.push(Pages::new());
        self.host.push(Pages::new());
        self
    }

    fn plain(capacity: Capacity, chunk_tokens: usize) -> Self {
        Self::new(&[capacity], demand(&[None], chunk_tokens), 8, 0)
    }

    fn kept_states(&self) -> usize {
        self.scheduler.demand.state_pool().map_or(0, |pool| self.scheduler.pools[pool].kept())
    }

    /// Returns the KV pages that sequences hold, and those that hold a prefix for nobody.
    fn kv_pages(&self) -> (usize, usize) {
        let Usage { used, kept, .. } = self.scheduler.usage();
        (used, kept)
    }

    fn add(&mut self, scope: u8, tokens: Vec<u32>, generated: usize) {
        self.arrive(scope, tokens, generated, false);
    }

    fn arrive(&mut self, scope: u8, tokens: Vec<u32>, generated: usize, is_started: bool) {
        let (request, cache_scope) =
            ((scope, tokens.len() + generated), PrefixKey::scope(&[&[scope]]));
        let (tiles, tenant) = (Default::default(), self.tenant);
        self.scheduler.add(
            Prompt { tokens, tiles, tenant, cache_scope, is_scored: false, is_started },
            request,
        );
    }

    /// Returns each chunk's rows.
    fn advance(&mut self) -> Vec<usize> {
        let Self { scheduler, pages, host, .. } = self;
        let step = scheduler.plan(|_| true);
        for (index, moves) in scheduler.take_moves().into_iter().enumerate() {
            let pool = &scheduler.pools[index];
            assert!(moves.iter().all(|each| (each.slot as usize) < pool.capacity.host_pages));
            assert!(pool.kept() <= pool.capacity.idle_pages + pool.capacity.host_pages);
            run_moves(moves, &mut pages[index], &mut host[index]);
        }
        let held = scheduler.running.iter().flat_map(|it| it.table_pages(&scheduler.demand));
        let held: BTreeSet<_> = held.collect();
        assert_eq!(held.len(), scheduler.usage().used);
        assert!(
            held.iter().all(|&(pool, it)| (it as usize) < scheduler.pools[pool].capacity.pages)
        );
        for Chunk { sequence, positions, draft, caches } in &step.chunks {
            let sequence = &mut scheduler.running[*sequence];
            let tokens = [&sequence.tokens[..], draft].concat();
            assert!(positions.start == sequence.computed && !positions.is_empty());
            assert_eq!(caches.len(), scheduler.demand.groups.len());
            for (index, (cache, group)) in caches.iter().zip(&scheduler.demand.groups).enumerate() {
                let marks = marks(index, sequence.request.0, &tokens);
                let pages = &mut pages[group.pool];
                match cache {
                    SequenceCache::Table(table) => {
                        let first = match group.retention {
                            Retention::Window(size) => (positions.start + 1).saturating_sub(size),
                            _ => 0,
                        };
                        for (at, &mark) in marks[..positions.end].iter().enumerate().skip(first) {
                            let page = table.pages[at / PAGE_TOKENS - table.released as usize];
                            let slot = &mut pages.entry(page).or_default()[at % PAGE_TOKENS];
                            *slot = if positions.contains(&at) { mark } else { *slot };
                            assert_eq!(*slot, mark, "position {at} holds something else");
                        }
                    }
                    SequenceCache::State(StatePlan { start, snapshots, end }) => {
                        assert!(positions.start - start.position as usize <= MAX_REPLAYED);
                        let mark = |position: u32| marks[position as usize - 1];
                        assert!(
                            start.position == 0 || pages[&start.page][0] == mark(start.position)
                        );
                        for at in snapshots.iter().chain([end]) {
                            pages.entry(at.page).or_default()[0] = mark(at.position);
                        }
                    }
                }
            }
            sequence.computed = positions.end - draft.len();
            while sequence.computed == sequence.tokens.len() {
                sequence.tokens.push(next_token(&sequence.tokens));
                let was_drafted = tokens.get(sequence.computed) == sequence.tokens.last();
                sequence.computed += usize::from(was_drafted);
            }
            assert!(sequence.tokens.len() <= sequence.request.1);
            if sequence.tokens.len() == sequence.request.1 {
                sequence.request.1 = 0;
            }
        }
        scheduler.remove(|&(_, length)| length == 0);
        self.rows += step.work.rows;
        self.seconds += self.scheduler.pace.predict(step.work);
        step.chunks.iter().map(|chunk| chunk.positions.len()).collect()
    }

    /// Returns the rows that it took.
    fn run(&mut self, scope: u8, tokens: impl IntoIterator<Item = u32>, generated: usize) -> usize {
        self.add(scope, tokens.into_iter().collect(), generated);
        self.rows = 0;
        while !self.advance().is_empty() {}
        self.rows
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn everything_finishes_on_its_own_keys_and_values_and_all_pages_come_back(
        requests in prop::collection::vec((0..2_u8, 1..70_u32, 0..70_u32, 1..26_usize, 0..9, 0..8), 1..16),
        spare in 0..12_usize, chunk in 1..70_usize, max_running in 1..6_usize, drafts in 0..12_usize,
        tenants in 1..4_u64,
        windows in prop::collection::vec(prop::option::of(1..40_usize), 1..4),
        idle_pages in 0..30_usize, host_pages in 0..20_usize, pools in 1..3_usize,
        states in prop::option::of((1..7_usize, 0..5_usize, 0..3_usize)),
    ) {
        let (mut demand, pools) = (demand(&windows, chunk), pools.min(windows.len()));
        demand.groups.iter_mut().enumerate().for_each(|(index, group)| group.pool = index % pools);
        let capacity = |pool| Capacity { pages: demand.pages(pool, 96) + spare, idle_pages, host_pages };
        let capacities: Vec<_> = (0..pools).map(capacity).collect();
        let states = states.map(|(pages, idle_pages, host_pages)| Capacity { pages, idle_pages, host_pages });
        let mut bench = Bench::new(&capacities, demand, max_running, drafts).with_states(states);
        for (scope, length, fork, generated, steps, fate) in requests {
            let tokens = (0..length).map(|at| at % 4 + u32::from(at == fork)).collect();
            bench.tenant = u64::from(fork) % tenants;
            bench.arrive(scope, tokens, generated, fate < 2);
            (0..steps).for_each(|_| drop(bench.advance()));
            if fate == 2 && !bench.scheduler.running.is_empty() {
                bench.scheduler.discard(0);
            }
        }
        for _ in 0..20_000 {
            let rows = bench.advance();
            prop_assert!(rows.len() <= max_running);
            prop_assert!(rows.iter().sum::<usize>() <= chunk + max_running);
            if rows.is_empty() {
                break;
            }
        }
        let Scheduler { running, waiting, pools, .. } = &bench.scheduler;
        prop_assert_eq!((running.len(), waiting.len(), pools.iter().map(Pool::used).sum()), (0, 0, 0_usize));
    }
}

#[test]
fn a_long_prompt_goes_in_chunks_beside_the_decoding() {
    let mut bench = Bench::plain(uncached(100), 32);
    bench.add(0, vec![0; 4], 9);
    bench.add(0, vec![0; 70], 9);
    assert_eq!([(); 4].map(|()| bench.advance()), [[4, 28], [1, 32], [1, 10], [1, 1]]);
}

#[test]
fn chunks_shrink_with_depth_and_a_short_prompt_overtakes() {
    let mut bench = Bench::plain(uncached(1000), 512);
    bench.add(0, vec![0; 9000], 1);
    let alone: Vec<_> = (0..25).map(|_| bench.advance()[0]).collect();
    assert!(alone[0] == 512 && alone[24] < 150, "{alone:?}");
    bench.add(0, vec![0; 20], 9);
    assert_eq!(bench.advance(), [20]);
    bench.add(0, vec![0; 30], 9);
    let rows = bench.advance();
    let share = rows[0] as f64 / alone[24] as f64;
    assert!(share < SHARED_STEP / LONE_STEP && rows[1..] == [1, 30], "{rows:?}");
}

#[test]
fn a_second_long_prompt_does_not_bar_short_ones() {
    let mut bench = Bench::plain(uncached(2000), 64);
    bench.add(0, vec![0; 9000], 1);
    bench.add(0, vec![0; 9000], 1);
    for _ in 0..2 * MOST_OVERTAKEN {
        bench.add(0, vec![0; 5], 1);
        assert_eq!(bench.advance().last(), Some(&5));
    }
}

#[test]
fn short_prompts_cannot_keep_a_long_one_from_its_pages() {
    let mut bench = Bench::plain(uncached(8), 512);
    bench.add(0, vec![0; 4], 9);
    bench.add(0, vec![0; 120], 1);
    let starts = (0..200).position(|_| {
        bench.add(0, vec![0; 4], 3);
        bench.advance().contains(&120)
    });
    assert!(starts.is_some_and(|step| step <= MOST_OVERTAKEN + 4), "{starts:?}");
}

#[test]
fn the_youngest_is_preempted_and_keeps_its_tokens() {
    let mut bench = Bench::plain(uncached(2), 32);
    bench.add(0, vec![0; 16], 2);
    bench.add(0, vec![0; 10], 2);
    assert_eq!([(); 3].map(|()| bench.advance()), [&[16, 10][..], &[1], &[11]]);
}

#[test]
fn a_prefix_is_found_within_its_scope_and_loses_its_end_first() {
    let mut bench = Bench::plain(Capacity { pages: 100, idle_pages: 8, host_pages: 0 }, 512);
    assert_eq!([bench.run(0, 0..100, 1), bench.run(0, 0..96, 1)], [100, 16]);
    assert_eq!([bench.run(1, 0..50, 1), bench.run(0, 0..100, 1)], [50, 20]);
}

#[test]
fn evicted_pages_come_back_from_the_host() {
    for (host_pages, rows) in [(0, 84), (12, 4)] {
        let mut bench = Bench::plain(Capacity { pages: 8, idle_pages: 8, host_pages }, 512);
        assert_eq!([0, 1, 0, 1].map(|scope| bench.run(scope, 0..100, 1)), [100, 100, rows, rows]);
    }
}

#[test]
fn a_hit_goes_back_to_where_the_windows_have_their_pages() {
    let demand = demand(&[None, Some(20)], 16);
    let mut bench =
        Bench::new(&[Capacity { pages: 99, idle_pages: 14, host_pages: 0 }], demand, 8, 0);
    bench.run(0, 0..161, 1);
    // The last four of the window's ten pages are kept.
    let cached = |tokens: u32| {
        bench.add(0, (0..tokens).collect(), 1);
        bench.scheduler.waiting.pop().unwrap().likely_cached
    };
    assert_eq!([161, 130, 120].map(cached), [160, 128, 0]);
}

#[test]
fn a_state_is_kept_near_the_end_of_a_prompt_and_an_answer_and_where_prompts_have_branched() {
    let roomy = Capacity { pages: 200, idle_pages: 200, host_pages: 0 };
    let mut bench = Bench::plain(roomy, 512).with_states(Some(roomy));
    assert_eq!([bench.run(0, 0..100, 1), bench.run(0, 0..120, 1)], [100, 40]);
    let branches = [7, 8].map(|next| bench.run(0, (0..50).chain([next; 30]), 1));
    assert_eq!(branches, [80, 32]);

    let mut conversation = vec![9];
    (0..299).for_each(|_| conversation.push(next_token(&conversation)));
    let before = bench.kept_states();
    bench.run(1, [9], 299);
    assert_eq!((bench.kept_states() - before, bench.run(1, conversation, 1)), (1, 300 - 256));
}

#[test]
fn drafts_save_steps_where_rows_are_cheap_and_are_left_out_where_they_are_not() {
    for (row_seconds, saves) in [(1e-4, true), (1.0, false)] {
        let mut bench = Bench::new(&[uncached(99)], demand(&[None], 64), 8, 8);
        bench.scheduler.pace = Pace::with_seconds([0.01, 0.0, row_seconds, 0.0, 0.0], vec![None]);
        bench.add(0, vec![0], 200);
        let steps = (0..).take_while(|_| !bench.advance().is_empty()).count();
        assert!(if saves { steps < 120 } else { (steps, bench.rows) == (200, 200) }, "{steps}");
    }
}

#[test]
fn a_started_stream_gets_the_next_pages_before_older_and_shorter_requests() {
    let mut bench = Bench::plain(uncached(4), 512);
    bench.add(0, vec![0; 50], 3);
    assert_eq!(bench.advance(), [50]);
    (0..3).for_each(|_| bench.add(0, vec![0; 5], 1));
    bench.arrive(0, vec![0; 60], 1, true);
    assert_eq!([(); 4].map(|()| bench.advance()), [&[1][..], &[1], &[60], &[5, 5, 5]]);
}

#[test]
fn a_sequence_runs_until_it_has_outgrown_the_cache() {
    let mut bench = Bench::plain(uncached(2), 512);
    bench.add(0, vec![0; 30], 1000);
    let outgrown = [(); 3].map(|()| (bench.advance(), bench.scheduler.outgrown().count()).1);
    assert_eq!(outgrown, [0, 0, 1]);
}

#[test]
fn a_step_without_numbers_leaves_nothing_cached_and_a_sharer_is_computed_again() {
    let roomy = Capacity { pages: 100, idle_pages: 100, host_pages: 0 };
    for states in [None, Some(roomy)] {
        let mut bench = Bench::plain(roomy, 512).with_states(states);
        bench.run(0, 0..100, 1);
        bench.add(0, (0..120).collect(), 5);
        assert!(bench.advance()[0] <= 40);
        assert!(bench.scheduler.discard(0).is_none());
        assert_eq!(bench.kv_pages(), (0, 0));
        assert_eq!(bench.advance(), [121]);
        assert!(bench.scheduler.discard(0).is_some());
        assert_eq!((bench.kv_pages(), bench.kept_states()), ((0, 0), 0));
    }
}

#[test]
fn a_sequence_that_is_not_ready_sits_the_step_out() {
    let mut bench = Bench::plain(uncached(100), 32);
    bench.add(0, vec![0; 4], 9);
    bench.add(1, vec![0; 4], 9);
    assert_eq!(bench.advance(), [4, 4]);
    let step = bench.scheduler.plan(|&(scope, _)| scope == 1);
    assert_eq!(step.chunks.iter().map(|chunk| chunk.sequence).collect::<Vec<_>>(), [1]);
    assert_eq!(bench.advance(), [1, 1]);
}
