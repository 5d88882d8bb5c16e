//! Drafts a sequence's next tokens from where its last ones have stood before.

use std::collections::HashMap;

use super::drafter::{Draft, Drafter, Forecast, Proposal};

/// The shortest match that is followed.
const GRAM: usize = 3;
/// A longer match is no more likely to go on.
const LONGEST_MATCH: usize = 64;
/// How many misses' worth of evidence the assumed odds count for.
const PRIOR_MISSES: f64 = 2.0;

/// Prompt lookup: proposes what followed the last tokens when they occurred before.
#[derive(Default)]
pub struct NgramDrafter(HashMap<u64, Lookup>);

impl Drafter for NgramDrafter {
    fn propose(&mut self, drafts: &[Draft], _: &mut Forecast) -> Vec<Option<Proposal>> {
        let propose = |draft: &Draft| {
            let lookup = self.0.entry(draft.sequence).or_default();
            lookup.follow(draft.tokens);
            lookup.propose(draft.tokens, draft.draft)
        };
        drafts.iter().map(propose).collect()
    }

    fn forget(&mut self, sequence: u64) {
        self.0.remove(&sequence);
    }
}

/// One sequence's n-grams.
#[derive(Default)]
struct Lookup {
    /// The position after the latest occurrence of each n-gram.
    after: HashMap<[u32; GRAM], u32>,
    seen: usize,
    /// The position of the token to propose, and how many tokens before it match the last ones.
    source: Option<(usize, usize)>,
    /// Proposals are checked against each new token whether they were run or not, so this
    /// sequence's odds are learned at no cost.
    misses: f64,
    assumed_misses: f64,
}

fn assumed_miss(matched: usize) -> f64 {
    4.0 / (matched.min(LONGEST_MATCH) + GRAM) as f64
}

impl Lookup {
    fn follow(&mut self, tokens: &[u32]) {
        // The prompt says little about the answer.
        let first_followed = if self.seen == 0 { tokens.len() } else { 0 };
        for end in self.seen + 1..=tokens.len() {
            if let Some((source, matched)) = self.source {
                let is_right = tokens[source] == tokens[end - 1];
                self.misses += f64::from(!is_right);
                self.assumed_misses += assumed_miss(matched);
                self.source = is_right.then_some((source + 1, matched + 1));
            }
            let earlier =
                tokens[..end].last_chunk().and_then(|g| self.after.insert(*g, end as u32));
            if let Some(source) = earlier.filter(|_| self.source.is_none() && end >= first_followed)
            {
                let pairs = tokens[..source as usize].iter().rev().zip(tokens[..end].iter().rev());
                let matched = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
                self.source = Some((source as usize, matched));
            }
        }
        self.seen = tokens.len();
    }

    fn propose(&self, tokens: &[u32], draft: &[u32]) -> Option<Proposal> {
        let (source, matched) = self.source?;
        let at = source + draft.len();
        let token = tokens.get(at).or_else(|| draft.get(at - tokens.len()))?;
        let correction = (self.misses + PRIOR_MISSES) / (self.assumed_misses + PRIOR_MISSES);
        let chance = (1.0 - correction * assumed_miss(matched + draft.len())).max(0.0);
        Some(Proposal { token: *token, chance })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a draft and its chances, after following a prompt and then the rest one by one.
    fn drafted(tokens: &[u32], prompt: usize) -> (Vec<u32>, Vec<f64>) {
        let (mut drafter, mut draft, mut chances) = (Lookup::default(), Vec::new(), Vec::new());
        (prompt..=tokens.len()).for_each(|end| drafter.follow(&tokens[..end]));
        while let Some(Proposal { token, chance }) =
            drafter.propose(tokens, &draft).filter(|_| draft.len() < 5)
        {
            draft.push(token);
            chances.push(chance);
        }
        (draft, chances)
    }

    #[test]
    fn it_copies_what_followed_and_goes_on_into_its_own_draft() {
        assert_eq!(drafted(&[1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4], 12).0, [5, 6, 7, 8, 9]);
        assert_eq!(drafted(&[7, 8, 7, 8, 7], 2).0, [8, 7, 8, 7, 8]);
        assert!(drafted(&[1, 2, 3, 4, 9, 2, 3], 3).0.is_empty());
    }

    #[test]
    fn it_trusts_a_copy_and_not_a_phrase_that_goes_on_differently_each_time() {
        let copy: Vec<_> = (0..40).chain(0..20).collect();
        assert!(drafted(&copy, 40).1[0] > 0.9);
        let phrases: Vec<_> = (10..30).flat_map(|n| [n, 1, 2, 3, 4, 5]).collect();
        // Two of each three proposals were right.
        assert!((0.6..0.75).contains(&drafted(&phrases, 6).1[0]));
    }
}
