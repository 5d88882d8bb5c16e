//! The tools of a request in any API, and the fields that say which may be called.

use serde_json::{Value, json};

use super::fields::Object;
use super::unsupported;
use crate::calls::is_name_character;
use crate::constraint::{CustomInput, Tool, Tools};
use crate::error::ApiError;
use crate::text::TextModel;

pub const MAX_TOOLS: usize = 1024;
/// The limit on a tool's name, which fits a namespace and a name of 128 bytes each.
const MAX_NAME_BYTES: usize = 258;

/// One tool, as a function that the model can call.
pub struct OfferedTool {
    pub name: String,
    /// The tool's definition, in the shape of OpenAI's chat.
    pub definition: Value,
    /// The parameter to blame for the tool's schema or grammar.
    pub param: String,
    /// The input of a custom tool, which takes one text instead of arguments.
    pub input: Option<CustomInput>,
    /// Whether the template lists the tool. A tool that joins a conversation later is described in
    /// that place instead, so that the prompt before it stays cached.
    pub is_listed: bool,
    pub is_callable: bool,
    /// Whether a reference to its name has put its definition into the conversation.
    pub is_announced: bool,
}

/// Returns the function's name and its object, from a chat's tool, call or choice.
pub fn function<'a>(object: &Object<'a>) -> Result<(&'a str, Object<'a>), ApiError> {
    if object.string("type")?.is_some_and(|kind| kind != "function") {
        return Err(unsupported::error(&object.require("type")?, r#""function""#));
    }
    let function = object.require("function")?.object()?;
    Ok((function.require("name")?.string()?, function))
}

impl OfferedTool {
    /// Reads a tool from an object with a name, a description and a schema. `prefix` goes before
    /// the name.
    pub fn read(function: &Object, schema_name: &str, prefix: &str) -> Result<Self, ApiError> {
        let field = function.require("name")?;
        let name = format!("{prefix}{}", field.string()?);
        if !(prefix.len() + 1..=MAX_NAME_BYTES).contains(&name.len())
            || !name.chars().all(is_name_character)
        {
            return Err(
                field.must_be(format!("of 1 to {MAX_NAME_BYTES} letters, digits, _, - and ."))
            );
        }
        let mut members = json!({
            "name": name,
            "description": function.string("description")?,
            "parameters": function.object(schema_name)?.map(|schema| schema.value()),
            "strict": function.flag("strict")?,
        });
        // A template would print a null.
        members.as_object_mut().into_iter().for_each(|all| all.retain(|_, it| !it.is_null()));
        Ok(Self::new(members, format!("{}.{schema_name}", function.path())))
    }

    pub fn new(function: Value, param: String) -> Self {
        let name = function["name"].as_str().unwrap_or_default().into();
        let definition = json!({"type": "function", "function": function});
        Self {
            name,
            definition,
            param,
            input: None,
            is_listed: true,
            is_callable: true,
            is_announced: false,
        }
    }

    /// Returns the text that introduces the tool in the middle of a conversation.
    pub fn announcement(&self) -> String {
        format!("You can now call this function too:\n{}", self.definition["function"])
    }
}

/// All tools of one request.
#[derive(Default)]
pub struct Toolbox(Vec<OfferedTool>);

impl Toolbox {
    pub fn of_chat(body: &Object) -> Result<Self, ApiError> {
        let mut tools = Self::default();
        for object in body.objects("tools", MAX_TOOLS)? {
            let (_, function) = function(&object)?;
            // The template gets the tool as it was sent, as in transformers.
            let definition = object.value().clone();
            tools.add(
                OfferedTool { definition, ..OfferedTool::read(&function, "parameters", "")? },
                &function,
            )?;
        }
        Ok(tools)
    }

    /// Adds a tool whose name must be new. Errors name the path of `origin`.
    pub fn add(&mut self, offer: OfferedTool, origin: &Object) -> Result<(), ApiError> {
        if self.find(&offer.name).is_some() {
            return Err(ApiError::invalid(&format!("{}.name", origin.path()), "must be unique"));
        }
        if self.0.len() == MAX_TOOLS {
            let complaint = format!("is over the limit of {MAX_TOOLS} tools");
            return Err(ApiError::invalid(origin.path(), complaint));
        }
        self.0.push(offer);
        Ok(())
    }

    /// Makes a tool callable from the middle of a conversation on, and returns its announcement.
    pub fn load(&mut self, offer: OfferedTool, origin: &Object) -> Result<String, ApiError> {
        let announcement = offer.announcement();
        match self.find(&offer.name) {
            Some(known) if known.is_listed => known.is_callable = true,
            Some(known) => *known = OfferedTool { is_listed: false, ..offer },
            None => self.add(OfferedTool { is_listed: false, ..offer }, origin)?,
        }
        Ok(announcement)
    }

    pub fn find(&mut self, name: &str) -> Option<&mut OfferedTool> {
        self.0.iter_mut().find(|offer| offer.name == name)
    }

    /// Offers the deferred tools that `is_meant` selects from the start of the conversation.
    pub fn list(&mut self, is_meant: impl Fn(&OfferedTool) -> bool) {
        for offer in self.0.iter_mut().filter(|offer| is_meant(offer)) {
            (offer.is_listed, offer.is_callable) = (true, true);
        }
    }

    pub fn lists_any(&self) -> bool {
        self.0.iter().any(|offer| offer.is_listed)
    }

    /// Returns the template's `tools`. Only a template that has some teaches the form of a call.
    pub fn listed(&self, model: &TextModel) -> Option<Vec<Value>> {
        let lists_any = self.lists_any();
        let listed = self.0.iter().filter(|it| it.is_listed || it.is_callable && !lists_any);
        let listed: Vec<_> = listed.map(|it| model.foreign_text.json(&it.definition)).collect();
        (!listed.is_empty()).then_some(listed)
    }

    /// Applies a chat's `tool_choice`. Returns `None` if there are no tools.
    pub fn choose(&self, body: &Object) -> Result<Option<Tools<'_>>, ApiError> {
        let mut callable: Vec<_> = self.0.iter().filter(|offer| offer.is_callable).collect();
        let mut is_parallel = body.flag("parallel_tool_calls")?.unwrap_or(true);
        let mode = match body.get("tool_choice") {
            Some(named) if named.value.is_object() => {
                let (name, _) = function(&named.object()?)?;
                callable.retain(|offer| offer.name == name);
                is_parallel = false;
                "required"
            }
            Some(mode) => mode.one_of(&["auto", "none", "required"])?,
            None => "auto",
        };
        let is_required = mode == "required";
        if is_required && callable.is_empty() {
            let complaint = "needs a function that `tools` does not have, or that cannot run here";
            return Err(ApiError::invalid("tool_choice", complaint));
        }
        let callable = callable.into_iter().filter(|_| mode != "none").map(|offer| {
            let function = &offer.definition["function"];
            Tool {
                name: &offer.name,
                parameters: function.get("parameters").filter(|schema| !schema.is_null()),
                input: offer.input.as_ref(),
                param: &offer.param,
                is_enforced: is_required || function["strict"] == true,
            }
        });
        let messages = body.value()["messages"].as_array().into_iter().flatten();
        let earlier_calls =
            messages.filter_map(|it| it["tool_calls"].as_array()).map(Vec::len).sum();
        let tools = Tools { callable: callable.collect(), is_required, is_parallel, earlier_calls };
        Ok((!self.0.is_empty()).then_some(tools))
    }
}
