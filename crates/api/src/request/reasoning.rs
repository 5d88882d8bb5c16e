//! `chat_template_kwargs` and `reasoning_effort`, as a template's variables.

use serde_json::{Map, Value};

use super::fields::Object;
use super::unsupported;
use crate::error::ApiError;
use crate::output::Markup;
use crate::text::TextModel;

const MAX_VARIABLES: usize = 64;
/// Those that come from the request's own fields.
const RESERVED: [&str; 4] = ["messages", "tools", "documents", "add_generation_prompt"];
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const HARMONY_EFFORTS: [&str; 3] = ["low", "medium", "high"];
/// What templates call their switch for reasoning.
pub const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

pub fn variables(body: &Object, model: &TextModel) -> Result<Map<String, Value>, ApiError> {
    let mut variables = Map::new();
    let is_harmony = matches!(model.markup, Markup::Harmony { .. });
    let known = if is_harmony { &HARMONY_EFFORTS[..] } else { &EFFORTS };
    if let Some(effort) = body.one_of("reasoning_effort", known)? {
        let field = body.require("reasoning_effort")?;
        let has_switch =
            ["reasoning_effort", SWITCHES[0]].iter().any(|name| model.template_mentions(name));
        if effort != "none" && model.markup == Markup::None && !has_switch {
            return Err(unsupported::error(&field, r#""none" by a model that does not reason"#));
        }
        if effort == "none" && !has_switch && model.always_reasons() {
            return Err(unsupported::error(
                &field,
                "another effort by a model that always reasons",
            ));
        }
        variables.insert("reasoning_effort".into(), effort.into());
        variables.extend(SWITCHES.map(|name| (name.into(), (effort != "none").into())));
    }
    if let Some(given) = body.object("chat_template_kwargs")? {
        for (name, field) in given.members(MAX_VARIABLES)? {
            if RESERVED.contains(&name) {
                return Err(ApiError::invalid(&field.path, "must not be set there"));
            }
            variables.insert(name.into(), field.value.clone());
        }
    }
    Ok(variables)
}
