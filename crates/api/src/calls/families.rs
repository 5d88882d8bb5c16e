//! The text that each model family writes around its tool calls.

use super::format::{Arguments, CallFormat, Tags};

/// Qwen's format, which also serves models that have no format of their own.
pub(super) const QWEN: CallFormat = CallFormat {
    signature: "<tool_call>\n{\"name\"",
    openers: &["<tool_call>"],
    only_at_start: false,
    lead: "\n{\"name\": \"",
    shortcut: None,
    is_numbered: false,
    middle: "\", \"arguments\": ",
    arguments: Arguments::Json,
    end: "}\n</tool_call>",
    trailer: "",
    next: Some("\n<tool_call>\n{\"name\": \""),
    close: "",
};

const QWEN_CODER: CallFormat = CallFormat {
    signature: "<tool_call>\n<function=",
    lead: "\n<function=",
    middle: ">\n",
    arguments: Arguments::Tagged(Tags {
        key: "<parameter=",
        value: ">\n",
        close: "\n</parameter>",
        ..GLM_TAGS
    }),
    shortcut: Some("<function="),
    end: "</function>",
    trailer: "\n</tool_call>",
    next: Some("\n<tool_call>\n<function="),
    ..QWEN
};

const GLM_TAGS: Tags = Tags {
    key: "<arg_key>",
    value: "</arg_key>\n<arg_value>",
    json_value: None,
    close: "</arg_value>",
    after: "\n",
    blank: None,
};
const GLM: CallFormat = CallFormat {
    signature: GLM_TAGS.value,
    lead: "",
    middle: "\n",
    arguments: Arguments::Tagged(GLM_TAGS),
    end: "</tool_call>",
    next: Some("\n<tool_call>"),
    ..QWEN
};
const GLM_4_7: CallFormat = CallFormat {
    signature: "</arg_key><arg_value>",
    middle: "",
    arguments: Arguments::Tagged(Tags { value: "</arg_key><arg_value>", after: "", ..GLM_TAGS }),
    next: Some("<tool_call>"),
    ..GLM
};

/// Granite's format. The real Granite writes the second opener, though its template asks for the
/// first.
pub(super) const GRANITE: CallFormat = CallFormat {
    signature: "<|tool_call|>",
    openers: &["<|tool_call|>", "<tool_call>"],
    lead: "[{\"name\": \"",
    end: "}",
    next: Some(", {\"name\": \""),
    close: "]",
    ..QWEN
};
pub(super) const MISTRAL: CallFormat = CallFormat {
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

/// Defines a version of DeepSeek's DSML from the names of its three tags.
macro_rules! dsml {
    ($calls:literal, $invoke:literal, $parameter:literal) => {
        CallFormat {
            signature: concat!(
                "<｜DSML｜", $calls, ">\n<｜DSML｜", $invoke, " name=\"sample_function"
            ),
            openers: &[concat!("\n\n<｜DSML｜", $calls, ">"), concat!("<｜DSML｜", $calls, ">")],
            lead: concat!("\n<｜DSML｜", $invoke, " name=\""),
            middle: "\">\n",
            arguments: Arguments::Tagged(Tags {
                key: concat!("<｜DSML｜", $parameter, " name=\""),
                value: "\" string=\"true\">",
                json_value: Some("\" string=\"false\">"),
                close: concat!("</｜DSML｜", $parameter, ">"),
                after: "\n",
                blank: Some("\n"),
            }),
            end: concat!("</｜DSML｜", $invoke, ">"),
            next: Some(concat!("\n<｜DSML｜", $invoke, " name=\"")),
            close: concat!("\n</｜DSML｜", $calls, ">"),
            ..QWEN
        }
    };
}
const DEEPSEEK_3_2: CallFormat = dsml!("function_calls", "invoke", "parameter");
const DEEPSEEK_4: CallFormat = dsml!("tool_calls", "invoke", "parameter");
const DEEPSEEK_4_1: CallFormat = dsml!(" calls", " invoke", " parameter");

const MINIMAX: CallFormat = CallFormat {
    signature: "<minimax:tool_call>\n<invoke name=\"sample_function",
    openers: &["\n<minimax:tool_call>", "<minimax:tool_call>"],
    lead: "\n<invoke name=\"",
    middle: "\">\n",
    arguments: Arguments::Tagged(Tags {
        key: "<parameter name=\"",
        value: "\">",
        close: "</parameter>",
        ..GLM_TAGS
    }),
    end: "</invoke>",
    next: Some("\n<invoke name=\""),
    close: "\n</minimax:tool_call>",
    ..QWEN
};

const GEMMA: CallFormat = CallFormat {
    signature: "<|tool_call>call:",
    openers: &["<|tool_call>"],
    lead: "call:",
    middle: "",
    arguments: Arguments::Delimited("<|\"|>"),
    end: "<tool_call|>",
    next: Some("<|tool_call>call:"),
    ..QWEN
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

pub(super) const ALL: [&CallFormat; 17] = [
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
    &DEEPSEEK_3_2,
    &DEEPSEEK_4,
    &DEEPSEEK_4_1,
    &MINIMAX,
    &GEMMA,
    &KIMI,
    &HARMONY,
];
