//! The levels of `reasoning_effort` that a chat template takes.

use serde_json::{Map, Value};

use super::template::{ChatTemplate, Conversation, Message};
use crate::output::HARMONY_TOKENS;

pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// What templates call their switch for reasoning.
pub const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const VARIABLE: &str = "reasoning_effort";
/// The levels of gpt-oss. Harmony's template prints any word, but its models know only these.
const HARMONY_EFFORTS: [&str; 3] = ["low", "medium", "high"];
/// The level that stands for a default which the template has no name for. DeepSeek V4's names only
/// `max`, which would otherwise be the nearest to `low`.
const UNNAMED_DEFAULT: &str = "medium";
const NO_EFFORT: &str = "sample_effort";

/// The levels that a template takes, as indices into [`EFFORTS`]. A model that does not reason has
/// none.
#[derive(Default)]
pub struct Efforts(Vec<usize>);

fn variables(level: &str, is_on: bool) -> Map<String, Value> {
    let switches = SWITCHES.map(|name| (name.into(), is_on.into()));
    [(VARIABLE.into(), level.into())].into_iter().chain(switches).collect()
}

impl Efforts {
    pub fn of(template: &ChatTemplate, has_markup: bool) -> Self {
        if !has_markup && !template.mentions(VARIABLE) && !template.mentions(SWITCHES[0]) {
            return Self::default();
        }
        let render = |level: &str| {
            let messages = vec![Message::new("user", "?")];
            let variables = variables(level, level != EFFORTS[0]);
            let question =
                Conversation { messages, variables, add_generation_prompt: true, tools: None };
            template.render(question).ok()
        };
        let fallback = render(NO_EFFORT);
        let is_default_named =
            EFFORTS.iter().any(|level| template.quotes(level) && render(level) == fallback);
        let is_taken = |level: &str| match render(level) {
            None => false,
            _ if template.mentions(HARMONY_TOKENS[1]) => HARMONY_EFFORTS.contains(&level),
            _ if level == UNNAMED_DEFAULT && !is_default_named => true,
            // Some templates give their default for a level that they do not know.
            prompt => prompt != fallback || !template.mentions(VARIABLE) || template.quotes(level),
        };
        Self((0..EFFORTS.len()).filter(|&index| is_taken(EFFORTS[index])).collect())
    }

    /// Returns the template's variables for the level that is nearest to `asked`, which is one of
    /// [`EFFORTS`]. Of two that are as near, the higher counts. Only `none` turns reasoning off.
    pub fn variables(&self, asked: &str) -> Map<String, Value> {
        let asked = EFFORTS.iter().position(|level| *level == asked).unwrap_or_default();
        let levels = self.0.iter().rev().filter(|&&level| level > 0 || asked == 0);
        match levels.min_by_key(|level| level.abs_diff(asked)) {
            Some(&level) => variables(EFFORTS[level], asked > 0),
            None if self.0.is_empty() => Map::new(),
            None => SWITCHES.map(|name| (name.into(), true.into())).into_iter().collect(),
        }
    }
}
