//! Validates a generation before the engine takes it.

use trackyard_generation::{Failure, Generation, MAX_TOP_LOGPROBS};

use crate::tiles::TileShape;

/// What a generation must stay within.
#[derive(Clone, Copy)]
pub struct Limits {
    pub vocab_size: usize,
    pub context_tokens: usize,
    /// A model without an image encoder takes no tiles.
    pub tile: Option<TileShape>,
}

impl Limits {
    /// The router checks all this with better words, but a track does not rely on that.
    pub fn check(self, generation: &Generation) -> Result<(), Failure> {
        let Generation { prompt, generated, sampling, .. } = generation;
        let total = prompt.len() + (generation.max_tokens as usize).max(generated.len());
        if total > self.context_tokens {
            let most = self.context_tokens;
            return Err(Failure::Invalid(format!(
                "the request needs {total} tokens, but the limit is {most}"
            )));
        }
        let biased = sampling.logit_bias.iter().map(|(token, _)| token);
        let known =
            prompt.iter().chain(generated).chain(biased).all(|&t| (t as usize) < self.vocab_size);
        let mut offsets = sampling.logit_bias.iter().map(|(_, bias)| bias);
        let finite = offsets.all(|bias| bias.abs() <= 1e6)
            && sampling.frequency_penalty.abs() <= 1e6
            && sampling.presence_penalty.abs() <= 1e6;
        let rules = [
            (!prompt.is_empty(), "the prompt is empty"),
            (known, "a token is outside the vocabulary"),
            (self.fits_tiles(generation), "an image does not fit the model or the prompt"),
            (generation.top_logprobs <= MAX_TOP_LOGPROBS, "top_logprobs is out of range"),
            (finite, "a penalty or bias is out of range"),
            (sampling.repetition_penalty > 0.0, "repetition_penalty is out of range"),
            (sampling.repetition_penalty.is_finite(), "repetition_penalty is out of range"),
            ((0.0..=f32::MAX).contains(&sampling.temperature), "temperature is out of range"),
            ((0.0..=1.0).contains(&sampling.top_p), "top_p is out of range"),
            ((0.0..=1.0).contains(&sampling.min_p), "min_p is out of range"),
        ];
        rules
            .iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(()), |(_, broken)| Err(Failure::Invalid((*broken).into())))
    }

    /// No tile may cover the prompt's last position, which always runs, and runs as decoding does.
    fn fits_tiles(self, Generation { prompt, tiles, .. }: &Generation) -> bool {
        let Some(shape) = self.tile else { return tiles.is_empty() };
        let starts = tiles.iter().map(|(position, _)| *position as usize);
        let ends = starts.clone().skip(1).chain([prompt.len().saturating_sub(1)]);
        starts.zip(ends).all(|(start, end)| start + shape.tokens <= end)
            && tiles.iter().all(|(_, tile)| tile.pixels.len() == shape.bytes)
    }
}
