use serde_json::Value;

use super::{Formats, decoder::Decoder};
use crate::{BodySpec, MlpSpec, ModelSpec, Slice};

pub(super) fn spec(config: &Value, formats: Formats) -> Result<ModelSpec, String> {
    let decoder = Decoder::parse(config)?;
    let (width, inner) = (decoder.hidden_size, decoder.intermediate_size);
    decoder.spec(formats, |_, layer| {
        let projection = |name: &str, shape: [usize; 2]| {
            Slice::whole(format!("{layer}.mlp.{name}_proj.weight"), &shape)
        };
        BodySpec::Dense(Box::new(MlpSpec {
            gate: projection("gate", [inner, width]),
            up: projection("up", [inner, width]),
            down: projection("down", [width, inner]),
            format: formats.feed_forward,
        }))
    })
}
