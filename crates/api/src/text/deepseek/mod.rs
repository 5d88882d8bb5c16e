//! Chat templates for DeepSeek V3.2 and V4, whose checkpoints have a Python script in place of one.
//!
//! The layout of a conversation is in the templates here. The instructions that the model was
//! trained on are read from the script, which is never run.

mod literals;

use serde_json::{Map, Value, json};

use self::literals::string_after;
use super::EFFORTS;
use crate::output::THINK_TAGS;

/// The placeholder in the instructions on tools for the list of them.
const SCHEMAS: &str = "{tool_schemas}";
/// The other placeholders in the instructions on tools, and what they stand for.
const PLACEHOLDERS: [(&str, &str); 3] = [
    ("{dsml_token}", "｜DSML｜"),
    ("{thinking_start_token}", THINK_TAGS[0]),
    ("{thinking_end_token}", THINK_TAGS[1]),
];
/// The instruction for the highest effort, for a checkpoint that has lost its script.
const MAX_EFFORT: &str =
    "Reasoning Effort: maximum. Reason at full length, and check each step before you answer.\n\n";

pub struct BuiltIn {
    model_type: &'static str,
    pub source: &'static str,
    /// The script's path in a checkpoint.
    pub script: &'static str,
    /// The script's name for its instructions on tools.
    tools_constant: &'static str,
    /// The name of the tag around a turn's calls.
    calls_tag: &'static str,
}

static ALL: [BuiltIn; 2] = [
    BuiltIn {
        model_type: "deepseek_v32",
        source: concat!(include_str!("shared.jinja"), include_str!("v32.jinja")),
        script: "encoding/encoding_dsv32.py",
        tools_constant: "TOOLS_SYSTEM_TEMPLATE",
        calls_tag: "function_calls",
    },
    BuiltIn {
        model_type: "deepseek_v4",
        source: concat!(include_str!("shared.jinja"), include_str!("v4.jinja")),
        script: "encoding/encoding_dsv4.py",
        tools_constant: "TOOLS_TEMPLATE",
        calls_tag: "tool_calls",
    },
];

pub fn built_in(model_type: &str) -> Option<&'static BuiltIn> {
    ALL.iter().find(|it| it.model_type == model_type)
}

/// Returns the script from the assignment to a constant on.
fn assigned<'a>(script: &'a str, name: &str) -> Option<&'a str> {
    let places = script.match_indices(name).map(|(at, _)| at);
    let line_starts = places.filter(|&at| at == 0 || script[..at].ends_with('\n'));
    let mut rests = line_starts.map(|at| &script[at + name.len()..]);
    rests.find(|rest| rest.starts_with([' ', ':', '=']))
}

/// Returns the text that opens a prompt, for each effort that has one. The first release of V4 has
/// one such text, and later ones have a table.
fn effort_prompts(script: &str) -> Value {
    let Some(table) = assigned(script, "REASONING_EFFORT_PROMPTS") else {
        let max = assigned(script, "REASONING_EFFORT_MAX").and_then(|it| string_after(it, "="));
        return json!({"max": max.as_deref().unwrap_or(MAX_EFFORT)});
    };
    let table = table.split_once("\n}").map_or(table, |(table, _)| table);
    let prompt = |level| Some((level, string_after(table, &format!("\"{level}\":"))?));
    EFFORTS.into_iter().filter_map(prompt).collect()
}

impl BuiltIn {
    /// Returns the template's variables. `script` is empty if the checkpoint has none.
    pub fn globals(&self, script: &str) -> Map<String, Value> {
        let shipped = assigned(script, self.tools_constant).and_then(|it| string_after(it, "="));
        let lesson = shipped.filter(|it| it.contains(SCHEMAS)).unwrap_or_else(|| self.own_lesson());
        let lesson = PLACEHOLDERS.iter().fold(lesson, |text, (name, it)| text.replace(name, it));
        let (before, after) = lesson.split_once(SCHEMAS).unwrap_or_default();
        Map::from_iter([
            ("around_tools".into(), json!([before, after])),
            ("calls_tag".into(), self.calls_tag.into()),
            ("effort_prompts".into(), effort_prompts(script)),
        ])
    }

    /// Returns the instructions on tools for a checkpoint that has lost its script.
    fn own_lesson(&self) -> String {
        let calls = self.calls_tag;
        format!(
            "## Tools\n\nTo call tools, end your reply with a block of this form, with one invoke \
             for each call:\n\n<｜DSML｜{calls}>\n<｜DSML｜invoke name=\"NAME\">\n\
             <｜DSML｜parameter name=\"KEY\" string=\"true|false\">VALUE</｜DSML｜parameter>\n\
             </｜DSML｜invoke>\n</｜DSML｜{calls}>\n\nWrite a string bare, with string=\"true\". \
             Write any other value as JSON, with string=\"false\".\n\nThese are the tools:\n\n\
             {SCHEMAS}\n"
        )
    }
}
