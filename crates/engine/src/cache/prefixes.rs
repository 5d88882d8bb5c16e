//! Works out which pages a prefix consists of, wherever they are kept.

use trackyard_kernels::PAGE_TOKENS;
use trackyard_model::Retention;

use super::demand::Demand;

/// Templates end a prompt with a few tokens that the next turn leaves out, such as an open think
/// block. So the next turn is expected to branch off this much earlier.
const PROMPT_MARGIN: usize = 8;

/// The start of a prompt that a cache has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PrefixHit {
    /// The pages that can be skipped, since every layer has what it would still read of them.
    pub pages: usize,
    /// The pages that could be skipped if windows and recurrent layers had what they need there.
    pub shared_pages: usize,
}

/// One cache group's page, by its number in a sequence. A snapshot counts as the page before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub group: usize,
    pub page: usize,
}

/// Returns the number of pages that a conversation's next turn is likely to share with a prompt.
pub fn lasting_pages(prompt_tokens: usize) -> usize {
    prompt_tokens.saturating_sub(PROMPT_MARGIN) / PAGE_TOKENS
}

/// Returns the first page that a group still needs once so many tokens are computed.
pub(crate) fn first_needed(retention: Retention, computed: usize) -> usize {
    match retention {
        Retention::All => 0,
        Retention::Window(size) => (computed + 1).saturating_sub(size) / PAGE_TOKENS,
        Retention::Snapshot => (computed / PAGE_TOKENS).saturating_sub(1),
    }
}

impl PrefixHit {
    pub fn tokens(self) -> usize {
        self.pages * PAGE_TOKENS
    }

    /// Returns where later prompts are likely to branch off: where this one did, and near its end.
    pub(crate) fn branches(self, prompt_tokens: usize) -> [usize; 2] {
        [self.shared_pages, lasting_pages(prompt_tokens)].map(|pages| pages * PAGE_TOKENS)
    }
}

impl Demand {
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// Returns whether a group keeps every position, and not only a window or a state.
    pub fn keeps_all(&self, group: usize) -> bool {
        self.groups[group].retention == Retention::All
    }

    /// Returns the first page that a prefix of at least `known` pages may need, apart from the
    /// pages of those groups that keep every position.
    pub fn first_unknown(&self, known: usize) -> usize {
        let others = self.groups.iter().filter(|group| group.retention != Retention::All);
        others.map(|it| first_needed(it.retention, known * PAGE_TOKENS)).min().unwrap_or(known)
    }

    /// Finds the longest prefix of at most `pages` pages that a sequence could skip. The caller
    /// knows that it can skip `known` pages.
    pub fn find_prefix(
        &self,
        known: usize,
        pages: usize,
        has: impl Fn(Entry) -> bool,
    ) -> PrefixHit {
        let mut hit = PrefixHit { pages: known, shared_pages: known };
        let first = self.first_unknown(known);
        // Each group has an unbroken run of cached pages from here up to the current one.
        let mut run_starts = vec![first; self.groups.len()];
        for page in first..pages {
            let mut has_rest = true;
            for (group, (own, start)) in self.groups.iter().zip(&mut run_starts).enumerate() {
                if own.retention == Retention::All {
                    if page >= known && !has(Entry { group, page }) {
                        return hit;
                    }
                    continue;
                }
                if !has(Entry { group, page }) {
                    *start = page + 1;
                }
                has_rest &= *start <= first_needed(own.retention, (page + 1) * PAGE_TOKENS);
            }
            if page >= known {
                let pages = if has_rest { page + 1 } else { hit.pages };
                hit = PrefixHit { pages, shared_pages: page + 1 };
            }
        }
        hit
    }

    /// Returns all pages of a hit, in the order of their positions.
    pub fn entries(&self, hit: PrefixHit) -> Vec<Entry> {
        let of_groups = self.groups.iter().enumerate().flat_map(|(group, own)| {
            let end = if own.retention == Retention::All { hit.shared_pages } else { hit.pages };
            (first_needed(own.retention, hit.tokens())..end).map(move |page| Entry { group, page })
        });
        let mut entries: Vec<_> = of_groups.collect();
        entries.sort_by_key(|entry| entry.page);
        entries
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::cache::CacheGroup;

    const RETENTIONS: [Retention; 4] =
        [Retention::All, Retention::Window(5), Retention::Window(40), Retention::Snapshot];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_hit_is_the_longest_prefix_whose_entries_are_all_there(
            retentions in prop::sample::subsequence(&RETENTIONS, 1..=4),
            held in prop::collection::vec(prop::array::uniform4(prop::bool::weighted(0.9)), 0..20),
        ) {
            let groups = retentions.iter().map(|&retention| CacheGroup { retention, pool: 0 });
            let demand = Demand { groups: groups.collect(), chunk_tokens: 1 };
            let has = |entry: Entry| held[entry.page][entry.group];
            let is_whole = |&pages: &usize| {
                demand.entries(PrefixHit { pages, shared_pages: pages }).into_iter().all(has)
            };
            let hit = demand.find_prefix(0, held.len(), has);
            prop_assert_eq!(Some(hit.pages), (0..=held.len()).rfind(is_whole));
            prop_assert!(demand.entries(hit).into_iter().all(has));
            for known in (0..=held.len()).filter(is_whole) {
                prop_assert_eq!(demand.find_prefix(known, held.len(), has), hit);
            }
        }
    }
}
