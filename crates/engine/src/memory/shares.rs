//! Divides the memory that a track's weights leave among its caches, adapters and grammars.

use anyhow::{Result, ensure};
use bytesize::ByteSize;

/// By default, adapters and grammars each get this part of what the weights leave.
const DEFAULT_PART: u64 = 8;
/// The most that grammars get by default. It holds a full batch of agents with hundreds of tools.
pub const GRAMMAR_BYTES: u64 = 1 << 30;

/// The memory that an operator has asked for, beside that of the KV cache.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    /// This much is kept for adapters, which also get whatever the KV cache leaves.
    pub adapter_bytes: Option<u64>,
    /// This much more is kept for the adapters that are known at the start.
    pub known_adapter_bytes: u64,
    pub grammar_bytes: Option<u64>,
    /// A bound on all but the weights, for tracks that share one process's memory.
    pub spare_bytes: Option<u64>,
    /// The room for adapters on the device of [`crate::ExpertsAt::Device`].
    pub expert_device_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Division {
    /// The memory for the KV cache and recurrent states.
    pub cache_bytes: u64,
    pub adapter_bytes: u64,
    /// Grammars are in the host's memory, so they take nothing of a GPU's.
    pub grammar_bytes: u64,
}

impl Shares {
    /// The cache gets `least_cache`, which `spare` must hold. It gets what is left over too, unless
    /// `is_cache_fixed`.
    pub(super) fn divide(
        &self,
        spare: u64,
        least_cache: u64,
        is_cache_fixed: bool,
        is_on_host: bool,
    ) -> Result<Division> {
        let charged = |grammar_bytes: u64| if is_on_host { grammar_bytes } else { 0 };
        let asked_grammars = charged(self.grammar_bytes.unwrap_or(0));
        let asked_adapters =
            self.adapter_bytes.unwrap_or(0).saturating_add(self.known_adapter_bytes);
        let asked = asked_adapters.saturating_add(asked_grammars);
        let room = spare.saturating_sub(least_cache);
        ensure!(
            asked <= room,
            "too little memory: adapters need {} and grammars {}, but the weights and the KV cache leave {} of --memory",
            ByteSize(asked_adapters),
            ByteSize(asked_grammars),
            ByteSize(room)
        );
        let part = (room - asked) / if is_cache_fixed { 2 } else { DEFAULT_PART };
        let default_grammars = if is_on_host { part.min(GRAMMAR_BYTES) } else { GRAMMAR_BYTES };
        let grammar_bytes = self.grammar_bytes.unwrap_or(default_grammars);
        let left = room - charged(grammar_bytes);
        let adapter_bytes = match is_cache_fixed {
            true => left,
            false => self.known_adapter_bytes + self.adapter_bytes.unwrap_or(part),
        };
        Ok(Division {
            cache_bytes: least_cache + left - adapter_bytes,
            adapter_bytes,
            grammar_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::option::of;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_parts_add_up_and_have_what_was_asked_for(
            (least_cache, room) in (0..1_u64 << 34, 0..1_u64 << 35),
            (adapter_bytes, grammar_bytes) in (of(0..1_u64 << 34), of(0..1_u64 << 34)),
            (is_cache_fixed, is_on_host) in (any::<bool>(), any::<bool>()),
        ) {
            let shares = Shares { adapter_bytes, grammar_bytes, ..Shares::default() };
            let divided = shares.divide(least_cache + room, least_cache, is_cache_fixed, is_on_host);
            let charged = |bytes| bytes * u64::from(is_on_host);
            let asked = adapter_bytes.unwrap_or(0) + charged(grammar_bytes.unwrap_or(0));
            prop_assert_eq!(divided.is_ok(), asked <= room);
            if let Ok(parts) = divided {
                let sum = parts.cache_bytes + parts.adapter_bytes + charged(parts.grammar_bytes);
                prop_assert_eq!(sum, least_cache + room);
                prop_assert!(parts.cache_bytes >= least_cache);
                prop_assert!(!is_cache_fixed || parts.cache_bytes == least_cache);
                prop_assert!(parts.adapter_bytes >= adapter_bytes.unwrap_or(0));
                prop_assert!(grammar_bytes.is_none_or(|bytes| bytes == parts.grammar_bytes));
            }
        }
    }
}
