//! Tests the choice among track groups by size, load, speed and cached prefixes.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

#[derive(Clone, Copy, Debug)]
struct Group {
    context_tokens: usize,
    sequences: usize,
    slowness: f64,
    head_start: f64,
}

const IDLE: Group = Group { context_tokens: 100_000, sequences: 0, slowness: 1.0, head_start: 0.0 };

fn busy(sequences: usize) -> Group {
    Group { sequences, ..IDLE }
}

fn generation(prompt_tokens: usize, max_tokens: u32) -> Generation {
    Generation { prompt: (0..prompt_tokens as u32).collect(), max_tokens, ..Generation::default() }
}

fn choice(generation: &Generation, groups: &[Group]) -> TrackChoice {
    let candidates = groups.iter().enumerate().map(|(index, group)| Candidate {
        index,
        context_tokens: group.context_tokens,
        head_start: group.head_start,
    });
    TrackChoice::new(generation, candidates.collect())
}

fn load(groups: &[Group]) -> impl Fn(usize) -> GroupLoad {
    |index| GroupLoad { sequences: groups[index].sequences, slowness: groups[index].slowness }
}

/// Returns the order in which the groups are tried if all refuse.
fn order(generation: &Generation, groups: &[Group]) -> Vec<usize> {
    let mut choice = choice(generation, groups);
    std::iter::from_fn(|| choice.take_best(load(groups))).collect()
}

fn best(groups: &[Group]) -> usize {
    order(&generation(100, 10), groups)[0]
}

#[test]
fn groups_are_tried_from_the_least_loaded() {
    assert_eq!(order(&generation(100, 10), &[busy(5), busy(0), busy(9), busy(2)]), [1, 3, 0, 2]);
}

#[test]
fn a_second_try_sees_the_loads_of_its_own_time() {
    let mut choice = choice(&generation(100, 10), &[IDLE; 3]);
    assert_eq!(choice.take_best(load(&[busy(0), busy(1), busy(2)])), Some(0));
    assert_eq!(choice.take_best(load(&[busy(0), busy(3), busy(2)])), Some(2));
}

#[test]
fn a_cached_prefix_outweighs_only_so_much_load() {
    let cached = |sequences| Group { head_start: 3.5, ..busy(sequences) };
    assert_eq!([3, 4].map(|sequences| best(&[IDLE, cached(sequences)])), [1, 0]);
}

#[test]
fn a_slow_group_is_used_only_beside_much_busier_ones_whatever_it_has_cached() {
    let slow = Group { slowness: 4.5, head_start: 100.0, ..IDLE };
    assert_eq!([3, 4].map(|sequences| best(&[slow, busy(sequences)])), [1, 0]);
}

#[test]
fn a_group_that_would_be_outgrown_comes_last_and_one_too_small_never() {
    let holding = |context_tokens| Group { context_tokens, ..IDLE };
    let groups = [holding(99), holding(100), busy(50)];
    assert_eq!(order(&generation(100, 10), &groups), [2, 1]);
    let resumed = Generation { generated: vec![7], ..generation(100, 10) };
    assert_eq!(order(&resumed, &groups), [2]);
    let far_from_full = [holding(5000), busy(50)];
    assert_eq!(order(&generation(100, 50_000), &far_from_full), [0, 1]);
}

#[test]
fn a_full_group_is_reported_rather_than_a_lost_one() {
    let reported = |refusals: &[&Failure]| {
        let mut choice = choice(&generation(100, 10), &[]);
        refusals.iter().for_each(|&failure| choice.refused(failure.clone()));
        choice.into_failure()
    };
    let (full, lost) = (Failure::Overloaded("full".into()), Failure::Interrupted("lost".into()));
    let invalid = Failure::Invalid("wrong".into());
    assert_eq!(reported(&[]), Failure::Interrupted("no track group holds 100 tokens".into()));
    assert_eq!(reported(&[&lost]), lost);
    assert_eq!(reported(&[&full, &lost]), full);
    assert_eq!(reported(&[&lost, &full]), full);
    assert_eq!(reported(&[&full, &invalid]), invalid);
}

#[test]
fn nothing_is_looked_up_where_the_answer_cannot_matter() {
    let long = generation(LEAST_TOKENS, 1);
    assert!(PrefixLookup::new(&long, 2).is_some());
    assert!(PrefixLookup::new(&long, 1).is_none());
    assert!(PrefixLookup::new(&generation(LEAST_TOKENS - 1, 1), 2).is_none());
    assert!(PrefixLookup::new(&Generation { score_prompt: true, ..long }, 2).is_none());
}

#[test]
fn a_lookup_spans_any_prompt_with_a_bounded_number_of_keys() {
    for tokens in [64, 79, 512, 513, 528, 1000, 20_001] {
        let prompt = generation(tokens, 1);
        let PrefixLookup { keys, stride_tokens } = PrefixLookup::new(&prompt, 2).unwrap();
        assert!(keys.len() <= MAX_ASKED_KEYS && keys.len() == tokens / stride_tokens, "{tokens}");
        let covered = &prompt.prompt[..keys.len() * stride_tokens];
        assert!(keys.last().copied() == prompt.cache_scope.chain(covered, 0, &[]).last());
    }
}

#[test]
fn a_head_start_is_the_square_root_of_the_longest_cached_prefix() {
    let lookup = PrefixLookup::new(&generation(MAX_ASKED_KEYS * LEAST_TOKENS, 1), 2).unwrap();
    let holding =
        |keys: usize| lookup.head_start(&Vec::from_iter((0..MAX_ASKED_KEYS).map(|it| it < keys)));
    assert_eq!([0, 1, 4, 16].map(holding), [0.0, 1.0, 2.0, 4.0]);
    assert_eq!(lookup.head_start(&[false, false, false, true, false]), 2.0);
    assert_eq!(lookup.head_start(&[]), 0.0);
}

#[test]
fn every_group_that_fits_is_tried_once_and_never_after_a_worse_one() {
    let (mut random, generation) = (StdRng::seed_from_u64(1), generation(100, 50));
    for _ in 0..2000 {
        let groups = Vec::from_iter((0..random.random_range(0..7)).map(|_| Group {
            context_tokens: random.random_range(80..200),
            sequences: random.random_range(0..6),
            slowness: [1.0, 1.0, 4.0, 9.0][random.random_range(0..4)],
            head_start: random.random_range(0..4).into(),
        }));
        let mut tried = order(&generation, &groups);
        let is_roomy = |group: &Group| group.context_tokens >= 150;
        for pair in tried.windows(2) {
            let (first, later) = (&groups[pair[0]], &groups[pair[1]]);
            assert!(is_roomy(first) || !is_roomy(later), "{groups:?}");
            let later_is_better = later.sequences < first.sequences
                && later.slowness <= first.slowness
                && later.head_start >= first.head_start;
            assert!(is_roomy(first) != is_roomy(later) || !later_is_better, "{groups:?}");
        }
        tried.sort_unstable();
        let fitting = (0..groups.len()).filter(|&index| groups[index].context_tokens >= 100);
        assert_eq!(tried, Vec::from_iter(fitting), "{groups:?}");
    }
}

#[test]
fn a_shared_prompt_fills_groups_evenly_but_for_the_head_start() {
    let mut random = StdRng::seed_from_u64(2);
    for _ in 0..50 {
        let mut groups = vec![IDLE; random.random_range(2..6)];
        groups[0].head_start = random.random_range(0.0..8.0);
        for _ in 0..100 {
            let index = best(&groups);
            groups[index].sequences += 1;
            let beyond = groups.iter().map(|group| group.sequences as f64 - group.head_start);
            let least = beyond.clone().fold(f64::MAX, f64::min);
            let mut used = beyond.zip(&groups).filter(|(_, group)| group.sequences > 0);
            assert!(used.all(|(load, _)| load <= least + 1.0 + 1e-9), "{groups:?}");
        }
    }
}
