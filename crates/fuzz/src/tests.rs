//! Runs each target on seeded edits of its own seeds.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const NUMBERS: [&str; 8] =
    ["0", "1", "33", "-1", "1e30", "65536", "4294967296", "18446744073709551615"];

#[derive(Clone, Debug)]
enum Edit {
    Set(u8),
    Insert(u8),
    Remove(usize),
    /// Replaces the next number in a text.
    Number(&'static str),
}

fn apply(input: &mut Vec<u8>, at: Index, edit: Edit) {
    // The first byte says what the rest is.
    let at = 1 + at.index(input.len());
    let span = |from: usize, is_in: fn(&u8) -> bool| {
        from + input[from..].iter().take_while(|it| is_in(it)).count()
    };
    let (range, bytes) = match edit {
        Edit::Set(byte) => (at..input.len().min(at + 1), vec![byte]),
        Edit::Insert(byte) => (at..at, vec![byte]),
        Edit::Remove(count) => (at..input.len().min(at + count), Vec::new()),
        Edit::Number(number) => {
            let start = span(at, |it| !it.is_ascii_digit());
            (start..span(start, u8::is_ascii_digit), number.into())
        }
    };
    input.splice(range, bytes);
}

fn check(name: &str, cases: u32) {
    let target = crate::target(name).unwrap();
    let (seeds, accepted) = (target.seeds().unwrap(), Cell::new(0));
    seeds.iter().for_each(|seed| target.feed(seed).unwrap());
    let edit = prop_oneof![
        any::<u8>().prop_map(Edit::Set),
        any::<u8>().prop_map(Edit::Insert),
        select(&[1, 4, 1 << 20]).prop_map(Edit::Remove),
        select(&NUMBERS).prop_map(Edit::Number),
    ];
    // Half of the edits are early, since a config is the short start of its input.
    let inputs =
        (0..seeds.len(), any::<bool>(), prop::collection::vec((any::<Index>(), edit), 1..3));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&inputs, |(seed, is_early, edits)| {
        let mut input = seeds[seed].clone();
        let rest = input.split_off(if is_early { input.len().min(1000) } else { input.len() });
        edits.into_iter().for_each(|(at, edit)| apply(&mut input, at, edit));
        accepted.update(|count| count + u32::from(target.feed(&[input, rest].concat()).is_ok()));
        Ok(())
    });
    outcome.unwrap();
    assert!((cases / 100..cases).contains(&accepted.get()), "{accepted:?} were accepted");
}

#[test]
fn frames() {
    check("frames", 20_000);
}

#[test]
fn envelopes_policies_and_evidence() {
    check("envelope", 3000);
}

#[test]
fn checkpoints() {
    check("checkpoint", 1500);
}

#[test]
fn gguf_files() {
    check("gguf", 1500);
}

#[test]
fn coded_weights() {
    check("weights", 5000);
}
