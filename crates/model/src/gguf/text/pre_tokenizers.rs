//! What each name in `tokenizer.ggml.pre` stands for.
//!
//! A GGUF file has only the name. The expressions are those of the original tokenizers, some of
//! which llama.cpp has to rewrite for its own matcher.

/// One pass that cuts a text into words.
pub enum Split {
    /// Every match is a word, and so is the text between two matches.
    Regex(&'static str),
    /// Every digit is a word.
    Digits,
}

pub struct PreTokenizer {
    pub names: &'static [&'static str],
    pub splits: &'static [Split],
    /// Whether GPT-2's expression, which the `ByteLevel` step has built in, follows the splits.
    pub ends_with_gpt2: bool,
    pub nfc: bool,
    pub ignore_merges: bool,
    pub adds_bos: bool,
    /// Whether the original has only tiktoken's ranks, which allow more merges than the file lists.
    pub merges_by_rank: bool,
}

const PLAIN: PreTokenizer = PreTokenizer {
    names: &[],
    splits: &[],
    ends_with_gpt2: false,
    nfc: false,
    ignore_merges: false,
    adds_bos: false,
    merges_by_rank: false,
};
const GPT2: PreTokenizer = PreTokenizer { ends_with_gpt2: true, ..PLAIN };

const LLAMA3: Split = Split::Regex(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const QWEN2: Split = Split::Regex(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const QWEN35: Split = Split::Regex(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const SEED_CODER: Split = Split::Regex(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const O200K: Split = Split::Regex(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const TEKKEN: Split = Split::Regex(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const KIMI_K2: Split = Split::Regex(concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
));
const DEEPSEEK_V3: [Split; 3] = [
    Split::Regex(r"\p{N}{1,3}"),
    Split::Regex("[\u{4E00}-\u{9FA5}\u{3040}-\u{309F}\u{30A0}-\u{30FF}]+"),
    Split::Regex(concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )),
];
const DEEPSEEK_CODER: [Split; 5] = [
    Split::Regex(r"[\r\n]"),
    Split::Regex(r"\s?\p{L}+"),
    Split::Regex(r"\s?\p{P}+"),
    Split::Regex("[\u{4E00}-\u{9FA5}\u{800}-\u{4E00}\u{AC00}-\u{D7FF}]+"),
    Split::Digits,
];

pub static PRE_TOKENIZERS: [PreTokenizer; 16] = [
    PreTokenizer { names: &["gpt-2", "phi-2", "granite-docling"], ..GPT2 },
    PreTokenizer { names: &["olmo", "mpt"], nfc: true, ..GPT2 },
    PreTokenizer { names: &["smollm", "starcoder", "refact"], splits: &[Split::Digits], ..GPT2 },
    PreTokenizer { names: &["command-r"], splits: &[Split::Digits], nfc: true, ..GPT2 },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        splits: &[LLAMA3],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], splits: &[LLAMA3], ..PLAIN },
    PreTokenizer {
        names: &["glm4", "glm5", "chatglm-bpe"],
        splits: &[LLAMA3],
        ignore_merges: true,
        ..PLAIN
    },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], splits: &[QWEN2], nfc: true, ..PLAIN },
    PreTokenizer { names: &["qwen35"], splits: &[QWEN35], nfc: true, ..PLAIN },
    PreTokenizer { names: &["seed-coder"], splits: &[SEED_CODER], nfc: true, ..PLAIN },
    PreTokenizer { names: &["gpt-4o", "llama4"], splits: &[O200K], ignore_merges: true, ..PLAIN },
    PreTokenizer { names: &["minimax-m2"], splits: &[O200K], nfc: true, ..PLAIN },
    PreTokenizer {
        names: &["tekken", "pixtral"],
        splits: &[TEKKEN],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizer {
        names: &["kimi-k2"],
        splits: &[KIMI_K2],
        ignore_merges: true,
        merges_by_rank: true,
        ..PLAIN
    },
    PreTokenizer { names: &["deepseek-v3", "joyai-llm"], splits: &DEEPSEEK_V3, ..PLAIN },
    PreTokenizer { names: &["deepseek-coder"], splits: &DEEPSEEK_CODER, ..PLAIN },
];
