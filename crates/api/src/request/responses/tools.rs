//! The tools of `/v1/responses`. The model sees each as a function with one flat name.

use serde_json::{Value, json};

use crate::calls::is_name_character;
use crate::constraint::{CustomInput, INPUT, MAX_INPUT_GRAMMAR_BYTES};
use crate::error::ApiError;
use crate::request::fields::Object;
use crate::request::origins::{CallKind, Origin, Origins};
use crate::request::tools::{MAX_TOOLS, OfferedTool, Toolbox};
use crate::request::unsupported::{self, unless_one_of};

/// The function that stands for a search for tools, which the client runs.
pub const SEARCH: &str = "tool_search";
/// The prefixes of the types of tools that OpenAI's servers run. The model is not offered them.
const HOSTED: [&str; 6] =
    ["web_search", "file_search", "code_interpreter", "image_generation", "mcp", SEARCH];

/// A request's tools as flat functions, with the origin of each.
#[derive(Default)]
pub struct Catalog {
    pub tools: Toolbox,
    pub origins: Origins,
    grammar_bytes: usize,
}

fn prefix(namespace: Option<&str>) -> String {
    let named = namespace.filter(|it| !it.is_empty());
    named.map_or(String::new(), |it| format!("{}__", it.strip_suffix("__").unwrap_or(it)))
}

/// Returns the function's name for a call or a choice, which has a `name` and perhaps a
/// `namespace`.
pub fn flat_name(named: &Object) -> Result<String, ApiError> {
    Ok(prefix(named.string("namespace")?) + named.require("name")?.string()?)
}

fn add_to_description(offer: &mut OfferedTool, text: &str) {
    let description = &mut offer.definition["function"]["description"];
    let parts = [description.as_str().unwrap_or_default(), text];
    *description = parts.join("\n\n").trim_start().into();
}

impl Catalog {
    pub fn read(body: &Object) -> Result<Self, ApiError> {
        let mut catalog = Self::default();
        for tool in body.objects("tools", MAX_TOOLS)? {
            catalog.each_function(&tool, |tools, mut offer, function| {
                let is_deferred = function.flag("defer_loading")? == Some(true);
                (offer.is_listed, offer.is_callable) = (!is_deferred, !is_deferred);
                tools.add(offer, function)
            })?;
        }
        // Without a search, nothing would ever load a deferred tool.
        let can_search = catalog.origins.values().any(|it| it.kind == CallKind::Search);
        catalog.tools.list(|_| !can_search);
        Ok(catalog)
    }

    /// Makes the `tools` of an input item callable, and returns the text that introduces them.
    pub fn load(&mut self, item: &Object) -> Result<String, ApiError> {
        let mut announcements = Vec::new();
        for tool in item.objects("tools", MAX_TOOLS)? {
            self.each_function(&tool, |tools, offer, function| {
                tools.load(offer, function).map(|text| announcements.push(text))
            })?;
        }
        Ok(if announcements.is_empty() { "No tools.".into() } else { announcements.join("\n") })
    }

    fn each_function(
        &mut self,
        tool: &Object,
        mut take: impl FnMut(&mut Toolbox, OfferedTool, &Object) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let kind = tool.require("type")?;
        match kind.string()? {
            "namespace" => {
                let namespace = tool.require("name")?.string()?;
                let mut about = tool.string("description")?;
                if !namespace.chars().all(is_name_character) {
                    return Err(tool.require("name")?.must_be("of letters, digits, _, - and ."));
                }
                for function in tool.objects("tools", MAX_TOOLS)? {
                    let mut offer = self.function(&function, Some(namespace))?;
                    // The description may be a server's whole manual, so only the first function
                    // repeats it.
                    if let Some(about) = about.take().filter(|text| !text.is_empty()) {
                        let prefix = prefix(Some(namespace));
                        add_to_description(
                            &mut offer,
                            &format!("About all {prefix} functions: {about}"),
                        );
                    }
                    take(&mut self.tools, offer, &function)?;
                }
                Ok(())
            }
            SEARCH if tool.string("execution")? == Some("client") => {
                let parameters =
                    tool.object("parameters")?.map_or(json!({}), |it| it.value().clone());
                let description = tool.string("description")?.unwrap_or("Finds more tools.");
                let function =
                    json!({"name": SEARCH, "description": description, "parameters": parameters});
                let origin =
                    Origin { kind: CallKind::Search, name: SEARCH.into(), namespace: None };
                self.origins.insert(SEARCH.into(), origin);
                take(
                    &mut self.tools,
                    OfferedTool::new(function, format!("{}.parameters", tool.path())),
                    tool,
                )
            }
            hosted if HOSTED.iter().any(|start| hosted.starts_with(start)) => Ok(()),
            "function" | "custom" => {
                let offer = self.function(tool, None)?;
                take(&mut self.tools, offer, tool)
            }
            _ => Err(unsupported::error(
                &kind,
                r#""function", "custom", "namespace" or a hosted tool"#,
            )),
        }
    }

    fn function(
        &mut self,
        tool: &Object,
        namespace: Option<&str>,
    ) -> Result<OfferedTool, ApiError> {
        let mut offer = OfferedTool::read(tool, "parameters", &prefix(namespace))?;
        let kind = match unless_one_of(&tool.require("type")?, &["function", "custom"])? {
            "custom" => self.take_input(tool, &mut offer).map(|()| CallKind::Custom)?,
            _ => CallKind::Function,
        };
        let name = tool.require("name")?.string()?.into();
        let namespace = namespace.map(String::from);
        self.origins.insert(offer.name.clone(), Origin { kind, name, namespace });
        Ok(offer)
    }

    /// Reads a custom tool's format. The tool's text is its function's only argument, since that is
    /// all that models know.
    fn take_input(&mut self, tool: &Object, offer: &mut OfferedTool) -> Result<(), ApiError> {
        let mut input = CustomInput::Text;
        let mut about = "The tool's whole input, as plain text.".to_owned();
        if let Some(format) = tool.object("format")?
            && format.require("type")?.one_of(&["text", "grammar"])? == "grammar"
        {
            let syntax = format.require("syntax")?.one_of(&["lark", "regex"])?;
            let field = format.require("definition")?;
            let definition = field.string()?;
            self.grammar_bytes += definition.len();
            if self.grammar_bytes > MAX_INPUT_GRAMMAR_BYTES {
                let complaint =
                    format!("is over the limit of {MAX_INPUT_GRAMMAR_BYTES} bytes for all tools");
                return Err(ApiError::invalid(&field.path, complaint));
            }
            about += &format!(" It must match this {syntax} grammar:\n{definition}");
            input = if syntax == "lark" { CustomInput::Lark } else { CustomInput::Regex }(
                definition.into(),
            );
            offer.param = field.path;
        }
        let properties = json!({INPUT: {"type": "string", "description": about}});
        offer.definition["function"]["parameters"] =
            json!({"type": "object", "properties": properties, "required": [INPUT]});
        offer.input = Some(input);
        Ok(())
    }

    /// Applies the body's `tool_choice`, and returns it as a chat's.
    pub fn choose(&mut self, body: &Object) -> Result<Value, ApiError> {
        let choice = match body.get("tool_choice") {
            Some(choice) if choice.value.is_object() => choice.object()?,
            mode => {
                return Ok(mode
                    .map(|it| it.one_of(&["auto", "none", "required"]))
                    .transpose()?
                    .into());
            }
        };
        if unless_one_of(&choice.require("type")?, &["function", "custom", "allowed_tools"])?
            != "allowed_tools"
        {
            let name = flat_name(&choice)?;
            self.tools.list(|offer| offer.name == name && !offer.is_callable);
            return Ok(json!({"function": {"name": name}}));
        }
        let allowed = choice.objects("tools", MAX_TOOLS)?;
        for (flat, Origin { name, namespace, kind }) in &self.origins {
            let is_allowed =
                allowed.iter().map(Object::value).any(|it| match it["type"].as_str() {
                    Some("namespace") => it["name"].as_str() == namespace.as_deref(),
                    Some(SEARCH) => *kind == CallKind::Search,
                    _ => it["name"] == **name && it["namespace"].as_str() == namespace.as_deref(),
                });
            self.tools.find(flat).into_iter().for_each(|offer| offer.is_callable &= is_allowed);
        }
        Ok(choice.one_of("mode", &["auto", "required"])?.into())
    }
}
