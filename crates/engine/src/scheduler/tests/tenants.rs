//! Tests how tenants share a scheduler, on the clock of its own predictions.

use super::*;

/// Makes a scheduler with 64 places, on a machine that takes so long for a row of a prompt and for
/// a position that a stream reads.
fn bench(row_seconds: f64, read_seconds: f64, pages: usize) -> Bench {
    let mut bench = Bench::new(&[uncached(pages)], demand(&[None], 64), 64, 0);
    bench.scheduler.pace =
        Pace::with_seconds([0.002, 0.0, row_seconds, read_seconds, 0.0], vec![None]);
    bench
}

/// Returns the seconds until a second tenant's prompt has been answered.
fn first_token_seconds(bench: &mut Bench, tokens: usize) -> f64 {
    bench.tenant = 2;
    bench.add(2, vec![0; tokens], 1);
    let start = bench.seconds;
    while bench.scheduler.requests().any(|(scope, _)| *scope == 2) {
        assert!(!bench.advance().is_empty());
    }
    bench.seconds - start
}

#[test]
fn one_tenants_flood_at_most_doubles_anothers_wait_beyond_one_pause() {
    // The flood is of prompts, of streams on a slow machine, of streams that are dear beside a
    // chunk, of streams that fill the cache, and of streams that each fill it.
    for (row, read, pages, prompt) in [
        (0.01, 0.0, 9999, 300),
        (0.01, 0.0, 9999, 1),
        (1e-4, 2e-5, 9999, 100),
        (0.001, 0.0, 200, 30),
        (0.001, 0.0, 130, 1500),
    ] {
        for tokens in [10, 1000] {
            let usual = first_token_seconds(&mut bench(row, read, pages), tokens);
            let mut flooded = bench(row, read, pages);
            (0..64).for_each(|_| flooded.add(0, vec![0; prompt], 2000));
            (0..150).for_each(|_| drop(flooded.advance()));
            let seconds = first_token_seconds(&mut flooded, tokens);
            // Half of the pause limit is for the step that is running when the prompt arrives.
            assert!(seconds <= 2.0 * usual + 0.5, "{row} {prompt} {tokens}: {seconds}, {usual}");
        }
    }
}

#[test]
fn streams_that_sit_steps_out_stay_within_the_pause_limit() {
    let mut bench = bench(1e-4, 2e-5, 9999);
    (0..32).for_each(|_| bench.add(0, vec![0; 100], 2000));
    (0..80).for_each(|_| drop(bench.advance()));
    bench.tenant = 2;
    bench.add(2, vec![0; 9000], 1);
    let (mut last, mut longest, mut sat_out) = (bench.seconds, 0.0_f64, 0);
    for _ in 0..140 {
        match bench.advance().len() {
            1 => sat_out += 1,
            _ => (longest, last) = (longest.max(bench.seconds - last), bench.seconds),
        }
    }
    assert!(sat_out > 70 && sat_out < 140 && longest <= 1.0, "{sat_out} {longest}");
}

#[test]
fn a_full_cache_preempts_the_tenant_that_holds_most() {
    let mut bench = bench(0.001, 0.0, 8);
    (0..3).for_each(|_| bench.add(0, vec![0; 20], 99));
    bench.advance();
    bench.tenant = 2;
    bench.add(2, vec![0; 4], 99);
    (0..20).for_each(|_| drop(bench.advance()));
    assert_eq!(Vec::from_iter(bench.scheduler.running.iter().map(|it| it.tenant)), [0, 0, 2]);
}

#[test]
fn with_many_experts_only_a_lone_prompt_gets_steps_beyond_the_pause_limit() {
    let first_step_seconds = |has_many_experts, prompts| {
        let mut bench = bench(0.0, 0.0, 9999);
        bench.scheduler.pace = Pace::with_seconds([0.0, 0.45, 0.05, 0.0, 0.0], vec![None]);
        bench.scheduler.pace.has_many_experts = has_many_experts;
        (0..prompts).for_each(|_| bench.add(0, vec![0; 1000], 1));
        bench.advance();
        bench.seconds
    };
    assert!(first_step_seconds(false, 1) < 1.0 && first_step_seconds(true, 2) < 1.0);
    assert!((2.0..=2.25).contains(&first_step_seconds(true, 1)));
}
