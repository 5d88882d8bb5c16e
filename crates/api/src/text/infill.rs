//! Fill-in-the-middle prompts, for `suffix`.

/// The tokens before the prefix, before the suffix and before the middle, as Qwen, StarCoder and
/// Granite, DeepSeek, and GLM spell them.
const MARKERS: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
];
/// The tokens that end a middle. In training one of them follows it, whichever token ends a chat's
/// turn.
const ENDS: [&str; 6] =
    ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|repo_name|>"];

pub struct Infill {
    markers: [&'static str; 3],
    pub end_tokens: Vec<u32>,
}

impl Infill {
    pub fn detect(id_of: impl Fn(&str) -> Option<u32>) -> Option<Self> {
        let markers = MARKERS.into_iter().find(|all| all.iter().all(|it| id_of(it).is_some()))?;
        Some(Self { markers, end_tokens: ENDS.into_iter().filter_map(id_of).collect() })
    }

    pub fn prompt(&self, prefix: &str, suffix: &str) -> String {
        let [before_prefix, before_suffix, before_middle] = self.markers;
        [before_prefix, prefix, before_suffix, suffix, before_middle].concat()
    }
}
