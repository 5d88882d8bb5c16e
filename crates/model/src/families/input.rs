//! What a family builds its spec from.

use serde_json::Value;
use trackyard_kernels::WeightFormat;

use crate::{ModelSpec, Weights};

pub(super) type Family = fn(FamilyInput) -> Result<ModelSpec, String>;

/// Says whether the checkpoint has a tensor of this name.
pub(crate) type HasTensor<'a> = &'a dyn Fn(&str) -> bool;

#[derive(Clone, Copy)]
pub(super) struct FamilyInput<'a> {
    pub config: &'a Value,
    pub formats: Formats,
    /// This test may only choose among spellings of a name. Routers and `plan` have no tensors, and
    /// must still get the right sizes.
    pub has: HasTensor<'a>,
    /// The prefix of the tensor names of a decoder from transformers.
    pub root: &'static str,
    /// Finds the family of a nested config, such as a vision model's `text_config`.
    pub family_of: fn(&Value) -> Result<Family, String>,
}

/// The format that `--weights` gives each kind of tensor.
#[derive(Clone, Copy)]
pub(super) struct Formats {
    pub feed_forward: WeightFormat,
    /// The format of attention, and also of recurrent layers, shared experts and an image encoder.
    pub attention: WeightFormat,
    /// The format of the embedding and the output matrix.
    pub vocabulary: WeightFormat,
    pub gate: WeightFormat,
}

impl Formats {
    pub fn new(weights: Weights) -> Self {
        let (feed_forward, sensitive) = (weights.feed_forward(), weights.sensitive());
        // A slightly wrong gate picks another expert altogether.
        Self { feed_forward, attention: sensitive, vocabulary: sensitive, gate: WeightFormat::Bf16 }
    }
}

impl FamilyInput<'_> {
    /// Builds the text model of a multimodal checkpoint. The other models' tensors are never read.
    pub fn text_model(self, family: Family) -> Result<ModelSpec, String> {
        let mut text =
            self.config["text_config"].as_object().ok_or("it has no text_config")?.clone();
        for name in ["quantization_config", "dtype", "tie_word_embeddings"] {
            let given = self.config.get(name).filter(|value| !value.is_null());
            text.extend(given.map(|value| (name.into(), value.clone())));
        }
        family(FamilyInput { config: &text.into(), ..self })
    }
}
