//! `tools`, and the fields that say which may be called.

use super::fields::Object;
use super::unsupported;
use crate::calls::is_name_character;
use crate::constraint::{Tool, Tools};
use crate::error::ApiError;

pub const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

/// Of a tool, a call or a choice.
pub fn function<'a>(object: &Object<'a>) -> Result<(&'a str, Object<'a>), ApiError> {
    if object.string("type")?.is_some_and(|kind| kind != "function") {
        return Err(unsupported::error(&object.require("type")?, r#""function""#));
    }
    let function = object.require("function")?.object()?;
    Ok((function.require("name")?.string()?, function))
}

pub fn list<'a>(body: &Object<'a>) -> Result<Vec<Tool<'a>>, ApiError> {
    let mut tools: Vec<Tool> = Vec::new();
    for object in body.objects("tools", MAX_TOOLS)? {
        let (name, function) = function(&object)?;
        let is_plain =
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character);
        if !is_plain || tools.iter().any(|tool| tool.name == name) {
            let rule = format!("unique, and of 1 to {MAX_NAME_BYTES} letters, digits, _, - and .");
            return Err(function.require("name")?.must_be(rule));
        }
        function.string("description")?;
        tools.push(Tool {
            name,
            parameters: function.object("parameters")?.map(|schema| schema.value()),
            param: format!("{}.parameters", function.path()),
            is_enforced: function.flag("strict")?.unwrap_or(false),
        });
    }
    Ok(tools)
}

/// `None` if there are no tools.
pub fn read<'a>(body: &Object<'a>) -> Result<Option<Tools<'a>>, ApiError> {
    let (mut callable, choice) = (list(body)?, body.get("tool_choice"));
    let (has_tools, mut is_parallel) =
        (!callable.is_empty(), body.flag("parallel_tool_calls")?.unwrap_or(true));
    let mode = match choice {
        Some(named) if named.value.is_object() => {
            let (name, _) = function(&named.object()?)?;
            callable.retain(|tool| tool.name == name);
            is_parallel = false;
            "required"
        }
        Some(mode) => mode.one_of(&["auto", "none", "required"])?,
        None => "auto",
    };
    let is_required = mode == "required";
    if is_required && callable.is_empty() {
        return Err(ApiError::invalid(
            "tool_choice",
            "needs a function that `tools` does not have",
        ));
    }
    callable.retain(|_| mode != "none");
    callable.iter_mut().for_each(|tool| tool.is_enforced |= is_required);
    let messages = body.value()["messages"].as_array().into_iter().flatten();
    let earlier_calls = messages.filter_map(|it| it["tool_calls"].as_array()).map(Vec::len).sum();
    Ok(has_tools.then_some(Tools { callable, is_required, is_parallel, earlier_calls }))
}
