//! The text that each model family writes around its tool calls.

use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;

/// A family's syntax for tool calls: `opener lead NAME middle ARGUMENTS end (next NAME middle
/// ARGUMENTS end)* close`.
#[derive(PartialEq)]
pub struct CallFormat {
    /// The text that identifies the format, in a call that the template has written or else in the
    /// template's source.
    signature: &'static str,
    /// The texts that can open a turn's calls. Prompts teach the first one.
    pub openers: &'static [&'static str],
    /// Whether calls count only at the start of an answer, since the opener can be ordinary text.
    pub only_at_start: bool,
    pub lead: &'static str,
    /// The end of `lead` and of `next`, with which the model may open a call too.
    pub shortcut: Option<&'static str>,
    /// Whether a colon and the call's number follow its name.
    pub is_numbered: bool,
    pub middle: &'static str,
    /// The tags around each argument. Without tags, the arguments are a JSON object.
    pub tags: Option<Tags>,
    pub end: &'static str,
    /// The text after `end`, which a model that has taken the shortcut may leave out.
    pub trailer: &'static str,
    /// The text between two calls. It is `None` for a format with one call in a turn.
    pub next: Option<&'static str>,
    pub close: &'static str,
}

/// The syntax of one argument in a format without JSON: `key NAME value VALUE close after`.
#[derive(Clone, Copy, PartialEq)]
pub struct Tags {
    pub key: &'static str,
    pub value: &'static str,
    pub close: &'static str,
    pub after: &'static str,
}

/// Qwen's format, which also serves models that have no format of their own.
const QWEN: CallFormat = CallFormat {
    signature: "<tool_call>\n{\"name\"",
    openers: &["<tool_call>"],
    only_at_start: false,
    lead: "\n{\"name\": \"",
    shortcut: None,
    is_numbered: false,
    middle: "\", \"arguments\": ",
    tags: None,
    end: "}\n</tool_call>",
    trailer: "",
    next: Some("\n<tool_call>\n{\"name\": \""),
    close: "",
};

const QWEN_CODER: CallFormat = CallFormat {
    signature: "<tool_call>\n<function=",
    lead: "\n<function=",
    middle: ">\n",
    tags: Some(Tags { key: "<parameter=", value: ">\n", close: "\n</parameter>", after: "\n" }),
    shortcut: Some("<function="),
    end: "</function>",
    trailer: "\n</tool_call>",
    next: Some("\n<tool_call>\n<function="),
    ..QWEN
};

const GLM_TAGS: Tags =
    Tags { key: "<arg_key>", value: "</arg_key>\n<arg_value>", close: "</arg_value>", after: "\n" };
const GLM: CallFormat = CallFormat {
    signature: GLM_TAGS.value,
    lead: "",
    middle: "\n",
    tags: Some(GLM_TAGS),
    end: "</tool_call>",
    next: Some("\n<tool_call>"),
    ..QWEN
};
const GLM_4_7: CallFormat = CallFormat {
    signature: "</arg_key><arg_value>",
    middle: "",
    tags: Some(Tags { value: "</arg_key><arg_value>", after: "", ..GLM_TAGS }),
    next: Some("<tool_call>"),
    ..GLM
};

/// Granite's format. The real Granite writes the second opener, though its template asks for the
/// first.
const GRANITE: CallFormat = CallFormat {
    signature: "<|tool_call|>",
    openers: &["<|tool_call|>", "<tool_call>"],
    lead: "[{\"name\": \"",
    end: "}",
    next: Some(", {\"name\": \""),
    close: "]",
    ..QWEN
};
const MISTRAL: CallFormat = CallFormat {
    signature: "[TOOL_CALLS] [",
    openers: &["[TOOL_CALLS]"],
    lead: " [{\"name\": \"",
    ..GRANITE
};
const MISTRAL_UNSPACED: CallFormat =
    CallFormat { signature: "[TOOL_CALLS][", lead: GRANITE.lead, ..MISTRAL };

const LLAMA: CallFormat = CallFormat {
    signature: "{\"name\": \"sample_function\", \"parameters\": {\"sample_key\"",
    openers: &["{\"name\": \"", "<|python_tag|>{\"name\": \""],
    only_at_start: true,
    lead: "",
    middle: "\", \"parameters\": ",
    end: "}",
    next: None,
    ..QWEN
};

const DEEPSEEK: CallFormat = CallFormat {
    signature: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    openers: &["<｜tool▁calls▁begin｜>"],
    lead: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle: "\n```json\n",
    end: "\n```<｜tool▁call▁end｜>",
    next: Some("\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
    close: "<｜tool▁calls▁end｜>",
    ..QWEN
};
const DEEPSEEK_3_1: CallFormat = CallFormat {
    signature: "<｜tool▁sep｜>{",
    lead: "<｜tool▁call▁begin｜>",
    middle: "<｜tool▁sep｜>",
    end: "<｜tool▁call▁end｜>",
    next: Some("<｜tool▁call▁begin｜>"),
    ..DEEPSEEK
};

const KIMI: CallFormat = CallFormat {
    signature: "<|tool_call_argument_begin|>",
    openers: &["<|tool_calls_section_begin|>"],
    lead: "<|tool_call_begin|>functions.",
    is_numbered: true,
    middle: "<|tool_call_argument_begin|>",
    end: "<|tool_call_end|>",
    next: Some("<|tool_call_begin|>functions."),
    close: "<|tool_calls_section_end|>",
    ..QWEN
};

/// gpt-oss's format. Each call is a message whose header has the function's name.
pub const HARMONY: CallFormat =
    CallFormat { signature: " to=functions.", openers: &[], end: "", next: None, ..QWEN };

/// The stand-in for an unknown format, which is used to write earlier calls as text.
pub const UNKNOWN: CallFormat = CallFormat {
    openers: &[],
    lead: "{\"name\": \"",
    end: "}",
    next: Some("\n{\"name\": \""),
    ..QWEN
};

const MISTRAL_ID_BYTES: usize = 9;

const ALL: [&CallFormat; 12] = [
    &QWEN_CODER,
    &QWEN,
    &GLM,
    &GLM_4_7,
    &GRANITE,
    &MISTRAL,
    &MISTRAL_UNSPACED,
    &LLAMA,
    &DEEPSEEK,
    &DEEPSEEK_3_1,
    &KIMI,
    &HARMONY,
];

impl CallFormat {
    /// Detects the format from `sample`, a call as the template writes it, or else from the words
    /// that the template mentions. Returns `None` for an unknown format.
    pub fn detect(sample: Option<&str>, mentions: impl Fn(&str) -> bool) -> Option<&'static Self> {
        match sample {
            Some(sample) => ALL.into_iter().find(|format| sample.contains(format.signature)),
            None => Some(if mentions(GRANITE.signature) { &GRANITE } else { &QWEN }),
        }
    }

    pub fn has_literal(&self, text: &str) -> bool {
        let tags = self.tags.iter().flat_map(|tags| [tags.key, tags.value, tags.close]);
        let own = [self.lead, self.middle, self.end, self.trailer, self.close]
            .into_iter()
            .chain(self.next);
        self.openers.iter().copied().chain(own).chain(tags).any(|literal| literal.contains(text))
    }

    /// Creates a call's id. Kimi reads its own form back, and Mistral's templates insist on nine
    /// letters and digits.
    pub fn new_id(&self, name: &str, number: usize) -> String {
        let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
        match self {
            _ if self.is_numbered => format!("functions.{name}:{number}"),
            _ if self.openers == MISTRAL.openers => random(MISTRAL_ID_BYTES),
            _ => format!("call_{}", random(24)),
        }
    }

    /// Returns the id to show in place of one that another model has made, if the template would
    /// refuse it.
    pub fn own_id(&self, id: &str) -> Option<String> {
        let digest = || blake3::hash(id.as_bytes()).to_hex()[..MISTRAL_ID_BYTES].into();
        (self.openers == MISTRAL.openers && id.len() != MISTRAL_ID_BYTES).then(digest)
    }

    /// Returns every text that can start the calls of a turn.
    pub fn triggers(&self) -> Vec<&'static str> {
        self.openers.iter().copied().chain(self.shortcut).collect()
    }

    /// Writes calls in this format. `calls` have OpenAI's shape, with their arguments as text or as
    /// an object.
    pub fn write(&self, calls: &[Value]) -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let write = |(number, call): (usize, &Value)| {
            let (name, given) = (text(&call["function"]["name"]), &call["function"]["arguments"]);
            let number = if self.is_numbered { format!(":{number}") } else { String::new() };
            let arguments = self.tags.map_or(text(given), |Tags { key, value, close, after }| {
                let members = given.as_object().into_iter().flatten();
                members.map(|(k, v)| format!("{key}{k}{value}{}{close}{after}", text(v))).collect()
            });
            format!("{name}{number}{}{arguments}{}{}", self.middle, self.end, self.trailer)
        };
        let all: Vec<_> = calls.iter().enumerate().map(write).collect();
        let (opener, next) = (self.openers.first().unwrap_or(&""), self.next.unwrap_or_default());
        format!("{opener}{}{}{}", self.lead, all.join(next), self.close)
    }
}
