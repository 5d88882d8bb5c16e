use serde_json::json;

use super::Source;
use super::decoder::Decoder;
use crate::ModelSpec;

pub(super) fn spec(source: Source) -> Result<ModelSpec, String> {
    Decoder::new(source, json!({}))?
        .spec(|layer| Ok((layer.attention(false)?.into(), layer.dense()?)))
}
