//! `chat_template_kwargs` and `reasoning_effort`, as a template's variables.

use serde_json::{Map, Value};

use super::fields::Object;
use crate::error::ApiError;
use crate::text::{EFFORTS, TextModel};

const MAX_VARIABLES: usize = 64;
/// The template's variables that come from the request's own fields.
const RESERVED: [&str; 4] = ["messages", "tools", "documents", "add_generation_prompt"];

pub fn variables(body: &Object, model: &TextModel) -> Result<Map<String, Value>, ApiError> {
    let effort = body.one_of("reasoning_effort", &EFFORTS)?;
    let mut variables = effort.map(|effort| model.efforts.variables(effort)).unwrap_or_default();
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
