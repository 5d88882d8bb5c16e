//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::json;

use super::limited::LimitedText;
use super::tojson::tojson;
use super::{python, typescript};

const NAME: &str = "chat_template";

/// The template instructions that any rendering may run. Real templates spend a few hundred on a
/// message.
const BASE_FUEL: u64 = 5_000_000;
const FUEL_PER_ENTRY: u64 = 1_000;
/// The instructions for each pair of messages. The templates of gpt-oss and Gemma look at all later
/// messages for each call, and llama.cpp's for DeepSeek V3.2 at all messages for each result.
const FUEL_PER_PAIR: u64 = 16;
const MAX_PAIR_FUEL: u64 = 80_000_000;

/// Returns whether messages of this role give instructions, and are no turn of the conversation.
pub fn is_instruction_role(role: &str) -> bool {
    ["system", "developer"].contains(&role)
}

/// One message, as a chat template sees it.
#[derive(Clone, Default, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: Option<String>,
    /// The message's calls in the shape of OpenAI's chat, with their arguments as text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<serde_json::Value>,
    #[serde(flatten)]
    pub extra_fields: BTreeMap<&'static str, String>,
}

impl Message {
    pub fn new(role: &'static str, content: impl Into<String>) -> Self {
        Self { role, content: Some(content.into()), ..Self::default() }
    }

    pub fn text(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }

    pub fn text_mut(&mut self) -> &mut String {
        self.content.get_or_insert_default()
    }

    /// Returns whether this is a system or a developer message.
    pub fn instructs(&self) -> bool {
        is_instruction_role(self.role)
    }

    pub fn is_empty_answer(&self) -> bool {
        self.role == "assistant" && self.text().is_empty() && self.tool_calls.is_empty()
    }
}

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Vec<serde_json::Value>>,
    pub add_generation_prompt: bool,
    pub variables: serde_json::Map<String, serde_json::Value>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// What stands for an image in a message's text, if the template wants a list of parts instead.
    placeholder: Option<String>,
}

impl ChatTemplate {
    pub fn new(
        source: &str,
        globals: serde_json::Map<String, serde_json::Value>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", python::str);
        environment.add_filter("upper", |value: &Value| python::str(value).to_uppercase());
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::str(value))?));
        environment.add_filter("items", |value: &Value| match value.is_undefined() {
            true => Ok(Value::from(Vec::<Value>::new())),
            false => minijinja::filters::items(value),
        });
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Python cannot iterate over `None`, and templates rely on that to detect absent tools.
        environment.add_test("iterable", |value: &Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        for (name, value) in globals {
            environment.add_global(name, Value::from_serialize(value));
        }
        environment.add_template_owned(NAME, without_generation_tags(source))?;
        Ok(Self { environment, source: source.into(), placeholder: None })
    }

    /// Finds out whether the template writes the placeholder for a part that is an image.
    pub fn for_images(self, placeholder: Option<&str>) -> Self {
        let Some(placeholder) = placeholder else { return self };
        let with_parts = Self { placeholder: Some(placeholder.into()), ..self };
        let sample = Message::new("user", placeholder);
        let text = with_parts.render(Conversation { messages: vec![sample], ..Default::default() });
        let takes_parts = text.is_ok_and(|text| text.contains(placeholder));
        Self { placeholder: takes_parts.then(|| placeholder.into()), ..with_parts }
    }

    pub fn takes_parts(&self) -> bool {
        self.placeholder.is_some()
    }

    fn as_value(&self, messages: &[Message]) -> Value {
        let Some(placeholder) = &self.placeholder else { return Value::from_serialize(messages) };
        let with_parts = |message: &Message| {
            let Some(content) = &message.content else { return Value::from_serialize(message) };
            let mut parts = Vec::new();
            for (index, text) in content.split(placeholder).enumerate() {
                parts.extend((index > 0).then(|| json!({"type": "image"})));
                let counts = !text.is_empty() || content.is_empty();
                parts.extend(counts.then(|| json!({"type": "text", "text": text})));
            }
            let mut message = json!(message);
            message["content"] = parts.into();
            Value::from_serialize(message)
        };
        messages.iter().map(with_parts).collect()
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    /// Returns whether the source has this word as a string.
    pub fn quotes(&self, word: &str) -> bool {
        ['\'', '"'].iter().any(|quote| self.mentions(&format!("{quote}{word}{quote}")))
    }

    pub fn render(&self, conversation: Conversation) -> Result<String, Error> {
        let Conversation { mut messages, mut tools, add_generation_prompt, mut variables } =
            conversation;
        if let Some(tools) = tools.as_mut().filter(|_| self.mentions(typescript::VARIABLE)) {
            tools.iter_mut().for_each(serde_json::Value::sort_all_objects);
            variables.insert(typescript::VARIABLE.into(), typescript::declarations(tools).into());
        }
        // "developer" is OpenAI's newer name for the system role, which most models have never
        // seen.
        if !self.quotes("developer") {
            let renamed = messages.iter_mut().filter(|message| message.role == "developer");
            renamed.for_each(|message| message.role = "system");
        }
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel(&messages, tools.as_deref().unwrap_or_default())));
        let template = environment.get_template(NAME)?;
        let render = |messages: &Value| {
            let variables = Value::from_serialize(&variables);
            let context =
                context! { messages, add_generation_prompt, tools, documents => (), ..variables };
            let mut text = LimitedText::default();
            let rendered = template.render_captured_to(context, &mut text).map(drop);
            text.check().and(rendered).map(|()| text.0)
        };
        // A call's arguments come as text. Most templates want them as an object, and some cannot
        // take one.
        let as_sent = self.as_value(&messages);
        let calls = messages.iter_mut().flat_map(|message| &mut message.tool_calls);
        let mut has_changed = false;
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            // The arguments of a call that was cut off do not parse.
            if let Some(text) = arguments.as_str() {
                let object: serde_json::Map<_, _> = serde_json::from_str(text).unwrap_or_default();
                (*arguments, has_changed) = (object.into(), true);
            }
        }
        match has_changed {
            true => render(&self.as_value(&messages)).or_else(|_| render(&as_sent)),
            false => render(&as_sent),
        }
    }
}

fn fuel(messages: &[Message], tools: &[serde_json::Value]) -> u64 {
    let calls: usize = messages.iter().map(|message| message.tool_calls.len()).sum();
    let entries = (messages.len() + calls + tools.len()) as u64;
    let pairs = (messages.len() as u64).pow(2);
    BASE_FUEL + FUEL_PER_ENTRY * entries + (FUEL_PER_PAIR * pairs).min(MAX_PAIR_FUEL)
}

/// Replaces transformers' `{% generation %}` block, which marks text for training, and renders as
/// its body. A block of another kind in its place keeps the whitespace rules the same.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").map(|rest| {
        let tag = rest.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+', ' ']) {
            "generation" => rest.replacen("generation", "with", 1),
            "endgeneration" => rest.replacen("endgeneration", "endwith", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(|_| {
        Error::new(ErrorKind::InvalidOperation, format!("bad date format {format:?}"))
    })?;
    Ok(text)
}
