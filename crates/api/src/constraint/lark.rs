//! Writes a grammar in llguidance's form of Lark.

use serde_json::{Value, json};
use trackyard_grammar::{MAX_GRAMMAR_BYTES, regex_to_lark};
use trackyard_wire::generation::Grammar;

use super::schema::adjust;
use crate::error::ApiError;
use crate::text::TextModel;

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// Between two parts of JSON: a space, or a new line and its indent. A model that may write any
/// amount can go on until its tokens run out.
const JSON_SPACE: &str = r" |\n[ \t]{0,24}";

pub struct Lark<'a> {
    model: &'a TextModel,
    lines: Vec<String>,
    /// What clients wrote, by parameter.
    given: Vec<(String, String)>,
    given_bytes: usize,
}

fn refusal(param: &str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(param, format!("cannot be enforced: {cause}"))
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn either(alternatives: impl IntoIterator<Item = String>) -> String {
    format!("({})", alternatives.into_iter().collect::<Vec<_>>().join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(model: &'a TextModel) -> Self {
        Self { model, lines: Vec::new(), given: Vec::new(), given_bytes: 0 }
    }

    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        let name = format!("{prefix}{}", self.lines.len());
        self.lines.push(format!("{name}{options}: {body}"));
        name
    }

    /// Both return the name.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("r", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define("T", "", body)
    }

    fn client_rule(&mut self, param: &str, body: String) -> Result<String, ApiError> {
        self.given_bytes += body.len();
        if self.given_bytes > MAX_GRAMMAR_BYTES {
            return Err(refusal(param, format!("its grammar has over {MAX_GRAMMAR_BYTES} bytes")));
        }
        let name = self.rule(&body);
        self.given.push((param.into(), body));
        Ok(name)
    }

    pub fn regex(&mut self, param: &str, regex: &str) -> Result<String, ApiError> {
        if (regex.len() - regex.trim_end_matches('\\').len()) % 2 == 1 {
            return Err(refusal(param, "it ends in a backslash"));
        }
        self.client_rule(param, format!("/{}/", regex_to_lark(regex, "")))
    }

    pub fn choice(&mut self, texts: &[&str]) -> String {
        self.terminal(&either(texts.iter().map(|text| quoted(text))))
    }

    pub fn json(&mut self, param: &str, schema: &Value) -> Result<String, ApiError> {
        let mut schema = Value::from(schema.as_object().cloned().unwrap_or_default());
        adjust(&mut schema).map_err(|keyword| refusal(param, keyword))?;
        // It replaces a client's own, which could ask to skip keywords.
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
        self.client_rule(param, format!("%json {schema}"))
    }

    /// With special tokens where the model has them.
    pub fn literal(&self, text: &str) -> String {
        let markers = self.model.markers.iter();
        let first = markers.filter_map(|(marker, id)| Some((text.find(marker)?, marker, id))).min();
        match first {
            _ if text.is_empty() => String::new(),
            Some((at, marker, id)) => {
                format!(
                    "{} <[{id}]> {}",
                    self.literal(&text[..at]),
                    self.literal(&text[at + marker.len()..])
                )
            }
            None => quoted(text),
        }
    }

    /// Text that `terminal` matches, up to the first of these markers, spelt out or as a token.
    pub fn through(&mut self, terminal: &str, markers: &[&str]) -> String {
        let spelt = either(markers.iter().map(|marker| quoted(marker)));
        let spelt = self.define("r", "[lazy]", &format!("{terminal} {spelt}"));
        let special = self.model.markers.iter().filter(|(text, _)| markers.contains(&&**text));
        either(special.map(|(_, id)| format!("{terminal} <[{id}]>")).chain([spelt]))
    }

    /// A grammar that does not compile is refused with the parameter that is at fault.
    pub fn finish(self, start: &str, param: &str) -> Result<Grammar, ApiError> {
        let compiler = self.model.compiler()?;
        let lark = format!("start: {start}\n{}", self.lines.join("\n"));
        let Err(cause) = compiler.compile(&lark) else {
            return Ok(Grammar { lark, spellings: compiler.digest });
        };
        let fault = self.given.iter().find_map(|(param, body)| {
            Some((param.as_str(), compiler.compile(&format!("start: {body}")).err()?))
        });
        let (param, cause) = fault.unwrap_or((param, cause));
        Err(refusal(param, cause))
    }
}
