//! The architectures that we can read.

use serde_json::Value;

use super::keys::Keys;
use super::place::{Place, Wanted};
use super::{
    deepseek2, deepseek4, deepseek32, gemma4, glm4moe, glm5_next, gpt_oss, granitemoe, llama,
    minimax_m2, names, olmoe, qwen3, qwen3next, qwen4exp, qwen35,
};
use crate::ModelSpec;
use crate::kept_formats::FormatOf;

type MakeConfig = fn(&Keys) -> Result<Value, String>;
type FindPlace = fn(&Wanted) -> Option<Place>;

#[derive(Clone, Copy)]
pub(super) struct Architecture {
    /// The value of `general.architecture`, with which the architecture's keys also start.
    pub name: &'static str,
    pub config: MakeConfig,
    pub place: FindPlace,
    /// Reorders a spec's computation, where only the file's order lets a matrix keep its codes.
    pub follow_file_order: fn(&mut ModelSpec, FormatOf),
}

const ARCHITECTURES: [Architecture; 18] = [
    Architecture::new("deepseek2", deepseek2::config, deepseek2::place),
    Architecture::new("deepseek32", deepseek32::config, deepseek32::place),
    Architecture::new("deepseek4", deepseek4::config, deepseek4::place),
    Architecture::new("gemma4", gemma4::config, gemma4::place),
    Architecture::new("glm-dsa", deepseek32::glm, deepseek32::place),
    Architecture::new("glm4moe", glm4moe::config, names::place),
    Architecture::new("glm5-next", glm5_next::config, glm5_next::place),
    Architecture::new("gpt-oss", gpt_oss::config, gpt_oss::place),
    Architecture::new("granitemoe", granitemoe::config, granitemoe::place),
    Architecture::new("llama", llama::config, llama::place),
    Architecture::new("minimax-m2", minimax_m2::config, names::place),
    Architecture::new("olmoe", olmoe::config, names::place),
    Architecture::new("qwen3", qwen3::dense, names::place),
    Architecture::new("qwen35", qwen35::dense, qwen35::place).with_tiled_heads(),
    Architecture::new("qwen35moe", qwen35::sparse, qwen35::place).with_tiled_heads(),
    Architecture::new("qwen3moe", qwen3::sparse, names::place),
    Architecture::new("qwen3next", qwen3next::config, qwen3next::place),
    Architecture::new("qwen4exp", qwen4exp::config, qwen4exp::place).with_tiled_heads(),
];

impl Architecture {
    const fn new(name: &'static str, config: MakeConfig, place: FindPlace) -> Self {
        Self { name, config, place, follow_file_order: |_, _| {} }
    }

    const fn with_tiled_heads(self) -> Self {
        Self { follow_file_order: qwen35::follow_file_order, ..self }
    }

    pub fn named(name: &str) -> Result<Self, String> {
        ARCHITECTURES.into_iter().find(|it| it.name == name).ok_or_else(|| {
            let known = ARCHITECTURES.map(|it| it.name).join(", ");
            let name: String = name.chars().take(64).collect();
            format!("unsupported GGUF architecture {name:?}; supported are {known}")
        })
    }
}
