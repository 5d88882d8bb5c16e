//! The expert cache's hit rate on a trace of real routing, beside the best that any cache could have.
//!
//! `benches/routing_trace.py` writes the trace. Each of its lines is one token: for each layer the
//! chosen experts, with commas between experts and spaces between layers.

use std::collections::{BTreeSet, VecDeque};
use std::error::Error;

use trackyard_experts::hot::{HALF_LIFE_TOKENS, HotExperts, LayerSizes, MARGIN, Swap};

struct Trace {
    /// For each token and layer, the chosen experts.
    tokens: Vec<Vec<Vec<usize>>>,
    experts: usize,
}

/// The hits and the copies of a whole trace.
struct Outcome(usize, usize);

impl Trace {
    fn layers(&self) -> usize {
        self.tokens[0].len()
    }

    /// Returns each pair's expert in order, numbered through all layers.
    fn uses(&self) -> Vec<usize> {
        let layers = self.tokens.iter().flat_map(|token| token.iter().enumerate());
        layers
            .flat_map(|(layer, own)| own.iter().map(move |it| layer * self.experts + it))
            .collect()
    }

    /// Runs the product's policy, whose copies arrive between two tokens.
    fn by_heat(&self, places: usize, half_life: f32, margin: f32) -> Outcome {
        let layer =
            |own: &Vec<usize>| LayerSizes { top_k: own.len(), bytes: vec![1; self.experts] };
        let mut hot =
            HotExperts::new(&Vec::from_iter(self.tokens[0].iter().map(layer)), half_life, margin);
        hot.limit_bytes = places as u64;
        let (mut hits, mut copies) = (0, 0);
        for token in &self.tokens {
            for (layer, own) in token.iter().enumerate() {
                hits += own.iter().filter(|&it| hot.is_held(layer * self.experts + it)).count();
                hot.observe(layer, 1, own.iter().copied());
            }
            while let Some(Swap { .. }) = hot.next_swap(|_| true) {
                copies += 1;
            }
        }
        Outcome(hits, copies)
    }

    /// Gives each layer an equal share, since one list for all would evict each expert just before
    /// its layer's next turn.
    fn least_recently_used(&self, places: usize) -> Outcome {
        let (mut held, mut hits, mut copies) = (vec![VecDeque::new(); self.layers()], 0, 0);
        for (layer, own) in self.tokens.iter().flat_map(|token| token.iter().enumerate()) {
            let held = &mut held[layer];
            hits += own.iter().filter(|it| held.contains(it)).count();
            let old = held.clone();
            held.retain(|it| !own.contains(it));
            own.iter().rev().for_each(|it| held.push_front(it));
            held.truncate((places + layer) / self.layers());
            copies += held.iter().filter(|it| !old.contains(it)).count();
        }
        Outcome(hits, copies)
    }

    /// Holds the experts that the whole trace uses most.
    fn best_fixed(&self, places: usize) -> Outcome {
        let mut counts = vec![0; self.layers() * self.experts];
        self.uses().into_iter().for_each(|expert| counts[expert] += 1);
        counts.sort_unstable();
        Outcome(counts.iter().rev().take(places).sum(), 0)
    }

    /// Belady's rule, which knows the future and copies in no time, keeps what is needed soonest.
    fn best_possible(&self, places: usize) -> Outcome {
        let uses = self.uses();
        let mut upcoming = Vec::from_iter(uses.len()..uses.len() + self.layers() * self.experts);
        let mut next = vec![0; uses.len()];
        for (at, &expert) in uses.iter().enumerate().rev() {
            next[at] = std::mem::replace(&mut upcoming[expert], at);
        }
        // An expert is known here by the time of its next use.
        let (mut held, mut hits, mut copies) = (BTreeSet::new(), 0, 0);
        for (at, next) in next.into_iter().enumerate() {
            let is_hit = held.remove(&at);
            held.insert(next);
            let stays = held.len() <= places || held.pop_last() != Some(next);
            hits += usize::from(is_hit);
            copies += usize::from(!is_hit && stays);
        }
        Outcome(hits, copies)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().skip(1).find(|it| !it.starts_with('-')).ok_or("name a trace")?;
    let layer = |text: &str| text.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>();
    let token = |line: &str| line.split(' ').map(layer).collect::<Result<Vec<_>, _>>();
    let tokens =
        std::fs::read_to_string(path)?.lines().map(token).collect::<Result<Vec<_>, _>>()?;
    let experts = 1 + tokens.iter().flatten().flatten().max().ok_or("the trace is empty")?;
    let trace = Trace { tokens, experts };
    let (pairs, tokens) = (trace.uses().len() as f64, trace.tokens.len() as f64);
    let row = |name: &str, run: &dyn Fn(usize) -> Outcome| {
        let cells = [10, 25, 50].map(|percent| {
            let Outcome(hits, copies) = run(trace.layers() * experts * percent / 100);
            format!("{:.1}% ({:.1})", 100.0 * hits as f64 / pairs, copies as f64 / tokens)
        });
        println!("| {name} | {} |", cells.join(" | "));
    };
    println!("| Hit rate (copies for each token) | 10% of the experts | 25% | 50% |");
    row("Trackyard", &|places| trace.by_heat(places, HALF_LIFE_TOKENS, MARGIN));
    row("Least recently used", &|places| trace.least_recently_used(places));
    row("The best fixed set", &|places| trace.best_fixed(places));
    row("The best possible", &|places| trace.best_possible(places));
    for half_life in [8.0, 16.0, 32.0, 64.0, 256.0] {
        for margin in [0.1, 0.25, 0.5, 1.0] {
            let name = format!("A half-life of {half_life}, and a margin of {margin}");
            row(&name, &|places| trace.by_heat(places, half_life, margin));
        }
    }
    Ok(())
}
