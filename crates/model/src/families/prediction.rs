//! The layer for multi-token prediction (MTP), which some checkpoints have after their own layers.
//!
//! It joins a token's embedding with the model's state at the position before, runs one layer of
//! the family, and predicts the next token. Of several such layers, only the first is used.

use super::decoder::Decoder;
use super::layer::{Layer, LayerParts};
use crate::{BodySpec, JoinSpec, MatrixSpec, ModelSpec, PartSpec, Slice};

/// The modules of a prediction layer, in one of the makers' spellings.
struct Names {
    layer: String,
    embedding_norm: String,
    state_norm: String,
    /// The projections of the embedding and of the state. They are equal if one tensor has both.
    projections: [String; 2],
    final_norm: String,
    /// The prefix of the module that merges several streams.
    head: String,
}

impl Names {
    fn find(decoder: &Decoder) -> Option<Self> {
        let layer = format!("{}.layers.{}", decoder.root(), decoder.config.num_hidden_layers);
        let numbered = Self {
            embedding_norm: format!("{layer}.enorm"),
            state_norm: format!("{layer}.hnorm"),
            projections: [(); 2].map(|()| format!("{layer}.eh_proj")),
            final_norm: format!("{layer}.shared_head.norm"),
            head: layer.clone(),
            layer,
        };
        let qwen = |projections: [&str; 2]| Self {
            layer: "mtp.layers.0".into(),
            embedding_norm: "mtp.pre_fc_norm_embedding".into(),
            state_norm: "mtp.pre_fc_norm_hidden".into(),
            projections: projections.map(|name| format!("mtp.{name}")),
            final_norm: "mtp.norm".into(),
            head: "mtp".into(),
        };
        let all = [numbered, qwen(["fc", "fc"]), qwen(["fc_embedding", "fc_hidden"])];
        all.into_iter().find(|it| (decoder.input.has)(&format!("{}.weight", it.projections[0])))
    }

    fn join(&self, decoder: &Decoder, streams: usize) -> PartSpec {
        let (width, format) = (decoder.config.hidden_size, decoder.input.formats.attention);
        let sides = if self.projections[0] == self.projections[1] { 2 } else { 1 };
        let [embedding, state] = [0, 1].map(|side| {
            let tensor = format!("{}.weight", self.projections[side]);
            let first = side % sides * width;
            Slice::whole(tensor, &[width, sides * width]).with_inputs(first..first + width)
        });
        let join = JoinSpec {
            embedding_norm: decoder.norm(&self.embedding_norm, width),
            embedding: MatrixSpec::new(embedding, format),
            state_norm: decoder.norm_of_streams(&self.state_norm, streams),
            state: MatrixSpec {
                is_by_head: true,
                ..MatrixSpec::stacked(vec![state; streams], format)
            },
        };
        PartSpec { keeps_state: false, ..PartSpec::without_norm(BodySpec::Join(Box::new(join))) }
    }
}

impl Decoder<'_> {
    /// Builds a model as [`Decoder::stack`] does, with its prediction layer if it has one.
    ///
    /// `end` finishes each of the two. It also gets the prefix of the modules after the last layer.
    pub fn stack_with_prediction(
        &self,
        parts_of: impl Fn(&Layer) -> Result<LayerParts, String>,
        end: impl Fn(ModelSpec, &str) -> ModelSpec,
    ) -> Result<ModelSpec, String> {
        let spec = end(self.stack(&parts_of)?, self.root());
        let Some(names) = Names::find(self) else { return Ok(spec) };
        let mut layer =
            parts_of(&Layer::new(self, self.config.num_hidden_layers, names.layer.clone()))?;
        layer.parts.insert(0, names.join(self, spec.streams));
        let prediction = end(self.chain([layer], &names.final_norm)?, &names.head);
        Ok(ModelSpec { prediction: Some(Box::new(prediction)), ..spec })
    }
}
