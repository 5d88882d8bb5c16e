//! The tools of `/v1/messages`, and the blocks that load and remove them.

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::request::fields::Object;
use crate::request::tools::{MAX_TOOLS, OfferedTool, Toolbox};
use crate::request::unsupported::unless_one_of;

const HOSTED_SEARCH: &str = "tool_search_tool";
/// The prefixes of the types of tools that Anthropic's servers run. The model is not offered them.
const HOSTED: [&str; 5] = ["web_search", "web_fetch", "code_execution", "advisor", HOSTED_SEARCH];

/// Reads a tool's definition. Returns `None` for a hosted tool.
fn offer(tool: &Object) -> Result<Option<OfferedTool>, ApiError> {
    if let Some(kind) = tool.get("type") {
        if HOSTED.iter().any(|start| kind.value.as_str().is_some_and(|it| it.starts_with(start))) {
            return Ok(None);
        }
        unless_one_of(&kind, &["custom"])?;
    }
    OfferedTool::read(tool, "input_schema", "").map(Some)
}

pub fn read(body: &Object) -> Result<Toolbox, ApiError> {
    let (mut tools, mut has_hosted_search) = (Toolbox::default(), false);
    for tool in body.objects("tools", MAX_TOOLS)? {
        let is_offered = tool.flag("defer_loading")? != Some(true);
        match offer(&tool)? {
            Some(offer) => tools.add(
                OfferedTool { is_listed: is_offered, is_callable: is_offered, ..offer },
                &tool,
            )?,
            None => has_hosted_search |= tool.require("type")?.string()?.starts_with(HOSTED_SEARCH),
        }
    }
    // Without a search that can run, nothing would ever load a deferred tool.
    let can_search = tools.lists_any() && !has_hosted_search;
    tools.list(|_| !can_search);
    Ok(tools)
}

/// Makes the tool callable, and returns the text that says so.
pub fn load(name: &str, tools: &mut Toolbox) -> String {
    let Some(offer) = tools.find(name) else { return removed(name) };
    offer.is_callable = true;
    // Many short references to one large tool must not multiply its definition.
    if std::mem::replace(&mut offer.is_announced, true) {
        return format!("You can call the function {name}, as described above.");
    }
    offer.announcement()
}

fn removed(name: &str) -> String {
    format!("The function {name} cannot be called any more.")
}

/// Applies a `tool_addition` or a `tool_removal`, and returns the text that tells the model.
pub fn change(block: &Object, tools: &mut Toolbox) -> Result<String, ApiError> {
    let tool = block.require("tool")?.object()?;
    if unless_one_of(&tool.require("type")?, &["tool_reference", "tool_definition"])?
        == "tool_definition"
    {
        let definition = tool.require("definition")?.object()?;
        return offer(&definition)?
            .map_or(Ok(String::new()), |offer| tools.load(offer, &definition));
    }
    let name = tool.require("name")?.string()?;
    if block.value()["type"] == "tool_addition" {
        return Ok(load(name, tools));
    }
    tools.find(name).into_iter().for_each(|offer| offer.is_callable = false);
    Ok(removed(name))
}

pub fn add_choice(choice: &Object, tools: &mut Toolbox, chat: &mut Value) -> Result<(), ApiError> {
    chat["tool_choice"] = match choice.require("type")?.one_of(&["auto", "none", "any", "tool"])? {
        "tool" => {
            let name = choice.require("name")?.string()?;
            tools.list(|offer| offer.name == name && !offer.is_callable);
            json!({"function": {"name": name}})
        }
        "any" => "required".into(),
        mode => mode.into(),
    };
    chat["parallel_tool_calls"] =
        choice.flag("disable_parallel_tool_use")?.map(|is_off| !is_off).into();
    Ok(())
}
