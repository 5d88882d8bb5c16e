//! Maps llama.cpp's architectures to our families.
//!
//! Each architecture has a file, which `table.rs` lists. It makes the family's config from the
//! metadata, and says where the converter has put each slice of the original tensors. What most
//! architectures share is in `decoder.rs` for the config, and in `names.rs` for the tensors.

mod decoder;
mod deepseek2;
mod deepseek32;
mod deepseek4;
mod gather;
mod gemma4;
mod glm4moe;
mod glm5_next;
mod gpt_oss;
mod granitemoe;
mod keys;
mod layout;
mod llama;
mod minimax_m2;
mod names;
mod olmoe;
mod place;
mod qwen3;
mod qwen35;
mod qwen3next;
mod qwen4exp;
mod rope;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod types;

use serde_json::Value;

use self::keys::Keys;
pub(crate) use self::layout::GgufLayout;
use self::source::GgufSource;
use self::table::Architecture;
use self::types::TensorTypes;
use super::header::Header;
use crate::sources::TensorSource;

/// Makes the `config.json` of a model. It has all that a spec needs, each tensor's type included.
///
/// This call may block: Llama 3 and Gemma have RoPE settings in a small tensor, which it reads.
pub(crate) fn config(header: &Header) -> Result<Value, String> {
    let name = header.metadata.get("general.architecture").and_then(Value::as_str);
    let architecture = Architecture::named(name.ok_or("it has no general.architecture")?)?;
    let keys = Keys::new(header, architecture.name);
    let mut config = (architecture.config)(&keys)?;
    let layers = keys.size("block_count")?;
    let tensors = header.index.names().filter_map(|name| header.index.get(name));
    let types = TensorTypes::new(tensors.map(|it| (&it.name[..], &it.dtype[..])), layers)?;
    GgufLayout::add_to(&mut config, architecture, &types);
    Ok(config)
}

/// Returns the source of the tensors that the spec of [`config`] names.
pub(crate) fn source(header: Header, config: &Value) -> Result<Box<dyn TensorSource>, String> {
    let layout = GgufLayout::of(config)?.ok_or("its config is not that of a GGUF file")?;
    let keys = Keys::new(&header, layout.architecture_name());
    let prediction_layers = keys.layers()?.end..keys.size("block_count")?;
    Ok(Box::new(GgufSource { index: header.index, layout, prediction_layers }))
}
