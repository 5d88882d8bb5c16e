//! Tests of sampling.

use super::*;
use crate::{Adjustment, Draw, Pick, Sampler, Scored};

/// Returns the logits of the probabilities 0.1, 0.4, 0.2 and 0.3.
fn logits() -> Vec<f32> {
    [1_f32, 4.0, 2.0, 3.0].map(f32::ln).to_vec()
}

fn draw(cpu: &Cpu, logits: &[f32], pick: Pick) -> Option<Scored> {
    let draws = [Draw { pick, alternatives: 2 }];
    cpu.sample(&rows(logits, logits.len()), 1.0, &draws, &mut Default::default()).unwrap().remove(0)
}

/// Counts how often each token comes up over 100 evenly spread draws.
fn shares(configure: impl Fn(&mut Sampler)) -> [u32; 4] {
    on_every_isa(|cpu| {
        let mut counts = [0; 4];
        for step in 0..100 {
            let uniform = (f64::from(step) + 0.5) / 100.0;
            let mut sampler = Sampler { uniform, ..Sampler::default() };
            configure(&mut sampler);
            counts[draw(cpu, &logits(), Pick::Sampled(sampler)).unwrap().token as usize] += 1;
        }
        counts
    })
}

#[test]
fn each_setting_shapes_the_distribution() {
    assert_eq!(shares(|_| {}), [10, 40, 20, 30]);
    assert_eq!(shares(|s| s.temperature = 0.5), [3, 54, 13, 30]);
    assert_eq!(shares(|s| s.temperature = 0.0), [0, 100, 0, 0]);
    assert_eq!(shares(|s| s.temperature = f32::MIN_POSITIVE), [0, 100, 0, 0]);
    assert_eq!(shares(|s| s.top_k = 2), [0, 57, 0, 43]);
    assert_eq!(shares(|s| s.top_p = 0.75), [0, 44, 22, 34]);
    assert_eq!(shares(|s| s.top_p = 0.0), [0, 100, 0, 0]);
    assert_eq!(shares(|s| s.min_p = 0.6), [0, 57, 0, 43]);
    assert_eq!(shares(|s| (s.top_k, s.top_p) = (2, 0.5)), [0, 100, 0, 0]);
}

#[test]
fn adjustments_move_the_choice_but_not_the_logprobs() {
    let halved = Adjustment { token: 1, penalty: 2.0, bias: 0.0 };
    let raised = Adjustment { token: 0, penalty: 1.0, bias: 3_f32.ln() };
    assert_eq!(shares(|s| s.adjustments = vec![halved, raised]), [30, 20, 20, 30]);

    let sampler = Sampler { adjustments: vec![halved], temperature: 0.0, ..Sampler::default() };
    let scored = draw(&cpu(Isa::fastest(), 1), &logits(), Pick::Sampled(sampler)).unwrap();
    assert_eq!((scored.token, scored.alternatives[0].0), (3, 1));
    assert!((scored.logprob - 0.3_f32.ln()).abs() < 1e-6);
    assert!((scored.alternatives[0].1 - 0.4_f32.ln()).abs() < 1e-6);
}

#[test]
fn logits_that_are_not_finite_give_no_token() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert_eq!(on_every_isa(|cpu| draw(cpu, &[0.0, bad, 1.0], Pick::Given(0))), None);
    }
}
