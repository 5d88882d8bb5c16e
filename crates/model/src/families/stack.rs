//! Stacks a [`Decoder`]'s layers between its embedding and its output matrix.

use std::collections::BTreeMap;

use super::decoder::{Config, Decoder, MAX_CONTEXT_TOKENS};
use super::layer::{FeedForward, Layer, LayerParts};
use crate::{BlockSpec, BodySpec, MatrixSpec, ModelSpec, PartSpec, Slice};

/// Refuses a model in which the first layer that needs picks has no indexer.
fn check_picks(parts: &[PartSpec]) -> Result<(), String> {
    let mut sparse = parts.iter().filter_map(|part| part.attention()?.sparse.as_ref());
    match sparse.find(|sparse| sparse.picks.is_some()) {
        Some(first) if first.indexer.is_none() => {
            Err("indexer_types: the first layer of attention has no indexer to share".into())
        }
        _ => Ok(()),
    }
}

impl Decoder<'_> {
    /// Builds the model. `halves` gives each layer's mixer, such as attention, and feed-forward.
    pub fn spec(
        &self,
        halves: impl Fn(&Layer) -> Result<(BodySpec, FeedForward), String>,
    ) -> Result<ModelSpec, String> {
        self.stack(|layer| halves(layer).map(|(mixer, rest)| layer.halves(mixer, rest)))
    }

    /// Builds the model as [`Decoder::spec`] does, with its prediction layer if it has one.
    pub fn spec_with_prediction(
        &self,
        halves: impl Fn(&Layer) -> Result<(BodySpec, FeedForward), String>,
    ) -> Result<ModelSpec, String> {
        let parts_of = |layer: &Layer| halves(layer).map(|(mixer, rest)| layer.halves(mixer, rest));
        self.stack_with_prediction(parts_of, |spec, _| spec)
    }

    /// Builds a model whose layers have other parts or norms than the usual two.
    pub fn stack(
        &self,
        parts_of: impl Fn(&Layer) -> Result<LayerParts, String>,
    ) -> Result<ModelSpec, String> {
        let root = self.root();
        let layer = |index| parts_of(&Layer::new(self, index, format!("{root}.layers.{index}")));
        let layers = (0..self.config.num_hidden_layers).map(layer);
        self.chain(layers.collect::<Result<Vec<_>, _>>()?, &format!("{root}.norm"))
    }

    /// Puts layers between the embedding and the output matrix.
    pub fn chain(
        &self,
        layers: impl IntoIterator<Item = LayerParts>,
        final_norm: &str,
    ) -> Result<ModelSpec, String> {
        let (Config { hidden_size: width, vocab_size, .. }, root) = (&self.config, self.root());
        let (mut parts, mut experts) = (Vec::new(), BTreeMap::new());
        for layer in layers {
            parts.extend(layer.parts);
            experts.extend(layer.experts);
        }
        check_picks(&parts)?;
        // In a block of their own, the parts after the last cache run only on the rows that need
        // logits.
        let last =
            parts.split_off(parts.iter().rposition(PartSpec::writes_cache).map_or(0, |it| it + 1));
        let vocabulary = |name: String| {
            MatrixSpec::new(
                Slice::whole(name, &[*vocab_size, *width]),
                self.input.formats.vocabulary,
            )
        };
        let stretched = self.rope.stretched_context().min(MAX_CONTEXT_TOKENS);
        Ok(ModelSpec {
            experts,
            output: (!self.config.tie_word_embeddings).then(|| vocabulary("lm_head.weight".into())),
            stored_formats: self.stored_formats.clone(),
            spare_modules: self.spare_modules.take(),
            ..ModelSpec::new(
                vocabulary(format!("{root}.embed_tokens.weight")),
                vec![BlockSpec::single(parts), BlockSpec::single(last)],
                self.norm(final_norm, *width),
                self.config.max_position_embeddings.max(stretched),
            )
        })
    }
}
