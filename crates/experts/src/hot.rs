//! Decides which experts a cache holds. It touches no weights and no clock.
//!
//! An expert's heat is the share of recent tokens that chose it. A copy reads as much of the host's
//! memory as a miss does, so an expert replaces another only when it is clearly hotter.

/// A token counts half as much after so many more. `benches/hit_rate.rs` compares other values.
pub const HALF_LIFE_TOKENS: f32 = 32.0;
/// An expert replaces one that is colder by at least this share of its layer's mean heat.
pub const MARGIN: f32 = 0.25;

/// One layer's experts.
pub struct LayerSizes {
    pub top_k: usize,
    pub bytes: Vec<u64>,
}

struct Expert {
    heat: f32,
    margin: f32,
    /// An index of [`HotExperts::sizes`].
    size: usize,
    is_held: bool,
}

/// An expert to copy, and the one whose memory it takes, if there is no free memory for it.
#[derive(Debug, PartialEq)]
pub struct Swap {
    pub wanted: usize,
    pub victim: Option<usize>,
}

/// Experts are known by their numbers, which count through all layers.
pub struct HotExperts {
    experts: Vec<Expert>,
    /// The number of each layer's first expert, and then the number of all.
    starts: Vec<usize>,
    /// The sizes of experts, each of them once.
    sizes: Vec<u64>,
    /// What one token leaves of a heat.
    decay: f32,
    held_bytes: u64,
    pub limit_bytes: u64,
}

impl HotExperts {
    pub fn new(layers: &[LayerSizes], half_life_tokens: f32, margin: f32) -> Self {
        let (mut experts, mut starts, mut sizes) = (Vec::new(), vec![0], Vec::new());
        for LayerSizes { top_k, bytes } in layers {
            let margin = margin * *top_k as f32 / bytes.len() as f32;
            for bytes in bytes {
                let size = sizes.iter().position(|known| known == bytes).unwrap_or(sizes.len());
                sizes.extend((size == sizes.len()).then_some(bytes));
                experts.push(Expert { heat: 0.0, margin, size, is_held: false });
            }
            starts.push(experts.len());
        }
        let decay = 0.5_f32.powf(half_life_tokens.recip());
        Self { experts, starts, sizes, decay, held_bytes: 0, limit_bytes: 0 }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// Takes in the choices of so many tokens, as numbers within their layer.
    pub fn observe(&mut self, layer: usize, tokens: usize, chosen: impl Iterator<Item = usize>) {
        /// Heats stay above this, since subnormal numbers are slow.
        const COLDEST: f32 = 1e-20;
        let experts = &mut self.experts[self.starts[layer]..self.starts[layer + 1]];
        let kept = self.decay.powi(tokens as i32);
        experts.iter_mut().for_each(|it| it.heat = (it.heat * kept).max(it.heat.min(COLDEST)));
        chosen.for_each(|expert| experts[expert].heat += (1.0 - kept) / tokens as f32);
    }

    fn set_held(&mut self, number: usize, is_held: bool) {
        let expert = &mut self.experts[number];
        let bytes = self.sizes[expert.size];
        self.held_bytes =
            self.held_bytes + bytes * u64::from(is_held) - bytes * u64::from(expert.is_held);
        expert.is_held = is_held;
    }

    /// Returns the swap that gains most, and counts it as made. Experts replace only those of their
    /// own size, so that no memory has to be freed.
    pub fn next_swap(&mut self, may_evict: impl Fn(usize) -> bool) -> Option<Swap> {
        // These are the hottest absent expert and the coldest held one of each size.
        let mut ends = vec![[(None, 0.0), (None, f32::MAX)]; self.sizes.len()];
        for (number, expert) in self.experts.iter().enumerate() {
            let [hottest, coldest] = &mut ends[expert.size];
            if !expert.is_held && expert.heat > hottest.1 {
                *hottest = (Some(number), expert.heat);
            } else if expert.is_held && expert.heat < coldest.1 && may_evict(number) {
                *coldest = (Some(number), expert.heat);
            }
        }
        let swaps = ends.into_iter().zip(&self.sizes).filter_map(|([hottest, coldest], bytes)| {
            let wanted = hottest.0?;
            if self.held_bytes + bytes <= self.limit_bytes {
                return Some((hottest.1, Swap { wanted, victim: None }));
            }
            let gain = hottest.1 - coldest.1;
            (gain > self.experts[wanted].margin)
                .then_some((gain, Swap { wanted, victim: coldest.0 }))
        });
        let (_, swap) = swaps.max_by(|a, b| a.0.total_cmp(&b.0))?;
        swap.victim.inspect(|&victim| self.set_held(victim, false));
        self.set_held(swap.wanted, true);
        Some(swap)
    }

    /// Gives up the coldest experts until the rest are within the limit, and returns them.
    pub fn shed(&mut self) -> Vec<usize> {
        let mut held =
            Vec::from_iter((0..self.experts.len()).filter(|&it| self.experts[it].is_held));
        held.sort_by(|&a, &b| self.experts[a].heat.total_cmp(&self.experts[b].heat));
        held.retain(|&number| {
            let goes = self.held_bytes > self.limit_bytes;
            self.set_held(number, !goes);
            goes
        });
        held
    }

    pub fn is_held(&self, number: usize) -> bool {
        self.experts[number].is_held
    }

    /// Gives up an expert that could not be copied. It is wanted again once tokens have warmed it.
    pub fn forget(&mut self, number: usize) {
        self.set_held(number, false);
        self.experts[number].heat = 0.0;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn cache(bytes: &[&[u64]], limit_bytes: u64) -> HotExperts {
        let layers = bytes.iter().map(|it| LayerSizes { top_k: 1, bytes: it.to_vec() });
        HotExperts {
            limit_bytes,
            ..HotExperts::new(&Vec::from_iter(layers), HALF_LIFE_TOKENS, MARGIN)
        }
    }

    fn swaps(hot: &mut HotExperts) -> Vec<Swap> {
        std::iter::from_fn(|| hot.next_swap(|_| true)).collect()
    }

    #[test]
    fn an_expert_replaces_another_only_once_it_is_clearly_hotter() {
        let mut hot = cache(&[&[10; 4]], 19);
        assert_eq!(swaps(&mut hot), []);
        hot.observe(0, 1000, [2; 1000].into_iter());
        assert_eq!(swaps(&mut hot), [Swap { wanted: 2, victim: None }]);
        hot.observe(0, 1000, [3; 520].into_iter().chain([2; 480]));
        assert_eq!(swaps(&mut hot), []);
        hot.observe(0, 1000, [3; 700].into_iter().chain([2; 300]));
        assert_eq!(hot.next_swap(|_| false), None);
        assert_eq!(swaps(&mut hot), [Swap { wanted: 3, victim: Some(2) }]);
    }

    #[test]
    fn the_coldest_go_when_the_limit_falls() {
        let mut hot = cache(&[&[10; 2], &[10; 2]], 40);
        hot.observe(0, 10, [0, 1, 1, 1, 1, 1, 1, 1, 1, 1].into_iter());
        hot.observe(1, 10, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1].into_iter());
        assert_eq!(Vec::from_iter(swaps(&mut hot).iter().map(|it| it.wanted)), [1, 2, 3, 0]);
        hot.limit_bytes = 25;
        assert_eq!((hot.shed(), hot.held_bytes()), (vec![0, 3], 20));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_held_stays_within_the_limit(
            steps in prop::collection::vec((0..2_usize, 0..4_usize, 1..200_usize, 0..60_u64), 1..40),
        ) {
            let sizes = [7, 7, 11, 7, 11, 11, 3, 7];
            let (mut hot, mut held) = (cache(&[&sizes[..4], &sizes[4..]], 0), [false; 8]);
            for (layer, expert, tokens, limit_bytes) in steps {
                hot.limit_bytes = limit_bytes;
                hot.shed().into_iter().for_each(|it| held[it] = false);
                hot.observe(layer, tokens, std::iter::repeat_n(expert, tokens));
                for Swap { wanted, victim } in swaps(&mut hot) {
                    prop_assert!(!held[wanted] && victim.is_none_or(|it| held[it] && sizes[it] == sizes[wanted]));
                    victim.inspect(|&it| held[it] = false);
                    held[wanted] = true;
                }
                let bytes: u64 = sizes.iter().zip(held).map(|(size, held)| size * u64::from(held)).sum();
                prop_assert!(bytes == hot.held_bytes() && bytes <= limit_bytes);
            }
        }
    }
}
