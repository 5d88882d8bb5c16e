//! Stacks a [`Decoder`]'s layers between its embedding and its output matrix.

use std::collections::BTreeMap;

use super::decoder::{Config, Decoder, MAX_CONTEXT_TOKENS};
use super::layer::{FeedForward, Layer};
use crate::{BlockSpec, BodySpec, LayerId, MatrixSpec, ModelSpec, PartSpec, Slice, Weights};

impl Decoder<'_> {
    /// Builds the model. `halves` gives each layer's mixer, such as attention, and feed-forward.
    pub fn spec(
        &self,
        halves: impl Fn(&Layer) -> Result<(BodySpec, FeedForward), String>,
    ) -> Result<ModelSpec, String> {
        let Config { hidden_size: width, vocab_size, .. } = self.config;
        let is_nested = (self.input.has)("model.language_model.embed_tokens.weight");
        let root = if is_nested { "model.language_model" } else { self.input.root };
        let (mut parts, mut experts) = (Vec::new(), BTreeMap::new());
        for index in 0..self.config.num_hidden_layers {
            let layer = Layer::new(self, index, format!("{root}.layers.{index}"));
            let (mixer, feed_forward) = halves(&layer)?;
            let feed_forward = match feed_forward {
                FeedForward::Dense(mlp) => BodySpec::Dense(mlp),
                FeedForward::Sparse(spec) => {
                    let id = LayerId { track: 0, layer: index };
                    experts.insert(id, *spec);
                    BodySpec::Experts(id)
                }
            };
            parts.push(PartSpec::new(layer.norm("input_layernorm", width), mixer));
            parts.push(PartSpec::new(layer.norm("post_attention_layernorm", width), feed_forward));
        }
        let vocabulary = |name: String| {
            MatrixSpec::new(Slice::whole(name, &[vocab_size, width]), self.input.formats.vocabulary)
        };
        let stretched = self.rope.stretched_context().min(MAX_CONTEXT_TOKENS);
        Ok(ModelSpec {
            vocab_size,
            width,
            context_tokens: self.config.max_position_embeddings.max(stretched),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            embedding: vocabulary(format!("{root}.embed_tokens.weight")),
            blocks: vec![BlockSpec::single(parts)],
            splits_by_heads: true,
            experts,
            final_norm: self.norm(&format!("{root}.norm"), width),
            output: (!self.config.tie_word_embeddings).then(|| vocabulary("lm_head.weight".into())),
            encoder: None,
            weights: Weights::default(),
            stored_formats: self.stored_formats.clone(),
            is_compressed: false,
        })
    }
}
