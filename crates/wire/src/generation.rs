//! The stream on which a router gives a track one generation, and gets its events back.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use trackyard_generation::{Event, Generation, Spellings};

/// The most prefix keys that a router asks a track about at once.
pub const MAX_ASKED_KEYS: usize = 32;

/// What a router sends on a generation's stream: the generation, and its spellings if asked.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Generate(Box<Generation>),
    Spell(Spellings),
    /// A generation that only the track can read.
    Sealed(Bytes),
    /// A generation with its [`Generation::tenant`], which version 1 has no place for.
    GenerateFor(u64, Box<Generation>),
}

/// What a track sends on a generation's stream: perhaps `NeedsSpellings`; then `Admitted` and
/// events, or one `Failed`.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Admitted,
    Event(Event),
    NeedsSpellings,
    /// An `Admitted` or an event, which only the sender of a sealed order can read.
    Sealed(Bytes),
}

#[cfg(test)]
mod tests {
    use trackyard_generation::{Grammar, Sampling, Tile};

    use super::*;

    #[test]
    fn the_layout_of_an_order_in_version_1_is_fixed() {
        let levels = [(1.0, 2.0), (3.0, 4.0), (5.0, 6.0)];
        let generation = Generation {
            request_id: "id".into(),
            prompt: vec![1, 300],
            tiles: vec![(2, Tile { pixels: vec![3, 4].into(), levels, digest: [5; 32] })],
            generated: vec![6],
            max_tokens: 7,
            end_tokens: vec![8],
            sampling: Sampling {
                repetition_penalty: 1.5,
                frequency_penalty: 0.25,
                presence_penalty: -0.5,
                logit_bias: vec![(9, 2.0)],
                temperature: 0.75,
                top_k: 10,
                top_p: 0.5,
                min_p: 0.125,
                seed: 11,
                choice: 12,
            },
            top_logprobs: 13,
            score_prompt: true,
            adapter: Some(14),
            grammar: Some(Grammar { lark: "g".into(), spellings: [15; 32] }),
            tenant: 0,
            cache_scope: postcard::from_bytes(&[16; 32]).unwrap(),
        };
        let floats = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
        let expected = [
            // The variant, `request_id` and `prompt`.
            &[0, 2, b'i', b'd', 2, 1, 172, 2][..],
            // `tiles`
            &[1, 2, 2, 3, 4],
            &floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
            &[5; 32],
            // `generated`, `max_tokens` and `end_tokens`
            &[1, 6, 7, 1, 8],
            // `sampling`
            &floats(&[1.5, 0.25, -0.5]),
            &[1, 9],
            &floats(&[2.0, 0.75]),
            &[10],
            &floats(&[0.5, 0.125]),
            &[11, 12],
            // `top_logprobs`, `score_prompt` and `adapter`
            &[13, 1, 1, 14],
            // `grammar` and `cache_scope`
            &[1, 1, b'g'],
            &[15; 32],
            &[16; 32],
        ]
        .concat();
        let order = Order::Generate(generation.clone().into());
        assert_eq!(postcard::to_stdvec(&order).unwrap(), expected);
        let decoded = postcard::from_bytes(&expected).unwrap();
        assert!(matches!(decoded, Order::Generate(decoded) if *decoded == generation));
    }
}
