//! Chat templates, rendered as transformers renders them.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;

use super::tojson::tojson;

const NAME: &str = "chat_template";

/// Instructions per rendering. Real templates spend a few hundred on a message.
const FUEL: u64 = 5_000_000;

#[derive(Serialize)]
pub struct Message<'a> {
    pub role: &'a str,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<&'a str>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    knows_developer_role: bool,
}

impl ChatTemplate {
    pub fn new(
        source: &str,
        special_tokens: serde_json::Map<String, serde_json::Value>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Python cannot iterate over `None`, and templates rely on that to detect absent tools.
        environment.add_test("iterable", |value: &Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        for (name, token) in special_tokens {
            environment.add_global(name, Value::from_serialize(token));
        }
        environment.add_template_owned(NAME, without_generation_tags(source))?;
        let knows_developer_role =
            ["'developer'", "\"developer\""].iter().any(|role| source.contains(role));
        Ok(Self { environment, knows_developer_role })
    }

    pub fn render(
        &self,
        messages: Vec<Message>,
        add_generation_prompt: bool,
    ) -> Result<String, Error> {
        let messages = messages.into_iter().map(|message| match message.role {
            // OpenAI's newer name for the system role, which most models have never seen.
            "developer" if !self.knows_developer_role => Message { role: "system", ..message },
            _ => message,
        });
        self.environment.get_template(NAME)?.render(context! {
            messages => messages.collect::<Vec<_>>(),
            add_generation_prompt,
            tools => (),
            documents => (),
        })
    }
}

/// transformers' `{% generation %}` block marks text for training, and renders as its body. A
/// block of another kind in its place keeps the whitespace rules the same.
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
