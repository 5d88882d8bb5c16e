//! How well a model predicts a text, and how far its predictions are from a reference's.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::{Estimate, Figure};

/// The least probability of all unlisted tokens, since rounding can make the listed ones seem to
/// leave nothing.
const LEAST_REST: f64 = 1e-6;
/// A bound on the bytes per token, above any real text's average.
pub(crate) const MAX_BYTES_PER_TOKEN: usize = 32;

/// The first chunks of a text, each of which a model sees by itself.
#[derive(Clone, Copy)]
pub struct Chunking {
    pub count: usize,
    pub tokens: usize,
}

impl Chunking {
    /// Returns the positions whose predictions count: the second half, which has some context.
    pub fn scored(self) -> Range<usize> {
        self.tokens / 2..self.tokens - 1
    }

    pub(crate) fn too_short(self) -> String {
        format!("the text has less than one chunk of {} tokens", self.tokens)
    }

    /// Cuts `text` into chunks of tokens. Each starts with a start token, if the model has one.
    pub fn cut(
        self,
        text: &str,
        tokenize: impl Fn(&str) -> Result<Vec<u32>>,
    ) -> Result<Vec<Vec<u32>>> {
        let enough =
            text.floor_char_boundary(self.count.saturating_mul(self.tokens * MAX_BYTES_PER_TOKEN));
        let (tokens, start) = (tokenize(&text[..enough])?, tokenize("")?);
        ensure!(tokens.len() >= self.tokens, self.too_short());
        let start = start.first().filter(|start| **start == tokens[0]);
        let chunk = |chunk: &[u32]| [&[*start.unwrap_or(&chunk[0])], &chunk[1..]].concat();
        Ok(tokens.chunks_exact(self.tokens).take(self.count).map(chunk).collect())
    }
}

/// What a model expects after one position. All numbers are logprobs.
pub enum Prediction {
    /// The logprobs of the whole vocabulary, and the token that did follow.
    Whole(Vec<f32>, u32),
    /// An API's likeliest tokens, and the logprob of the one that followed.
    Listed(BTreeMap<String, f32>, f32),
}

fn likeliest<K>(all: impl Iterator<Item = (K, f32)>) -> Option<K> {
    all.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(token, _)| token)
}

impl Prediction {
    fn logprob(&self) -> f64 {
        match self {
            Self::Whole(all, next) => all[*next as usize].into(),
            Self::Listed(_, logprob) => (*logprob).into(),
        }
    }

    /// Returns the KL divergence from `reference`, and whether the two have the same likeliest
    /// token.
    fn compare(&self, reference: &Self) -> Option<(f64, bool)> {
        let term = |(exact, own): (f32, f32)| f64::from(exact.exp() * (exact - own));
        match (reference, self) {
            (Self::Whole(exact, _), Self::Whole(own, _)) => {
                let tops = [exact, own].map(|all| likeliest(all.iter().copied().enumerate()));
                Some((
                    exact.iter().copied().zip(own.iter().copied()).map(term).sum(),
                    tops[0] == tops[1],
                ))
            }
            // The tokens that only one side lists are pooled with all unlisted ones, which can only
            // lower the divergence.
            (Self::Listed(exact, _), Self::Listed(own, _)) => {
                let tops = [exact, own]
                    .map(|all| likeliest(all.iter().map(|(token, logprob)| (token, *logprob))));
                let both: Vec<_> = exact
                    .iter()
                    .filter_map(|(token, exact)| Some((*exact, *own.get(token)?)))
                    .collect();
                let rest = |side: fn(&(f32, f32)) -> f32| {
                    (1.0 - both.iter().map(|two| f64::from(side(two)).exp()).sum::<f64>())
                        .max(LEAST_REST)
                        .ln() as f32
                };
                let rests = (rest(|two| two.0), rest(|two| two.1));
                Some((
                    both.into_iter().chain([rests]).map(term).sum(),
                    tops[0].is_some() && tops[0] == tops[1],
                ))
            }
            _ => None,
        }
    }
}

/// The mean loss, divergence and agreement of each chunk. Neighbouring tokens are alike, so a chunk
/// counts as one sample.
#[derive(Default)]
pub struct Tally {
    positions: usize,
    is_listed: bool,
    losses: Vec<f64>,
    reference_losses: Vec<f64>,
    divergences: Vec<f64>,
    agreements: Vec<f64>,
}

impl Tally {
    pub fn add(&mut self, own: &[Prediction], reference: Option<&[Prediction]>) -> Result<()> {
        let count = own.len() as f64;
        let loss = |all: &[Prediction]| {
            let loss = -all.iter().map(Prediction::logprob).sum::<f64>() / count;
            Some(loss)
                .filter(|loss| loss.is_finite())
                .context("a model's predictions are not finite")
        };
        self.positions += own.len();
        self.is_listed = matches!(own, [Prediction::Listed(..), ..]);
        self.losses.push(loss(own)?);
        let Some(reference) = reference else { return Ok(()) };
        let compared: Vec<_> =
            own.iter().zip(reference).filter_map(|(own, exact)| own.compare(exact)).collect();
        self.reference_losses.push(loss(reference)?);
        self.divergences.push(compared.iter().map(|it| it.0).sum::<f64>() / count);
        self.agreements.push(compared.iter().filter(|it| it.1).count() as f64 / count);
        Ok(())
    }

    pub fn figures(&self, task: &str) -> Vec<Figure> {
        let mut estimates = vec![("perplexity", Estimate::mean(&self.losses).map(f64::exp))];
        if !self.divergences.is_empty() {
            let name = if self.is_listed { "KL over listed tokens" } else { "KL" };
            estimates.extend([
                ("reference perplexity", Estimate::mean(&self.reference_losses).map(f64::exp)),
                (name, Estimate::mean(&self.divergences).map(|it| it.max(0.0))),
                ("same top token", Estimate::mean_proportion(&self.agreements, self.positions)),
            ]);
        }
        let figure = |(measure, estimate)| Figure {
            task: task.into(),
            measure,
            estimate,
            count: self.positions,
        };
        estimates.into_iter().map(figure).collect()
    }
}
