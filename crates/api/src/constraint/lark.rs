//! Writes a grammar in llguidance's form of Lark.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Value, json};
use trackyard_generation::Grammar;
use trackyard_grammar::{Job, MAX_GRAMMAR_BYTES, regex_to_lark};

use super::schema::{SchemaError, adjusted};
use super::trial::Trial;
use crate::error::ApiError;
use crate::text::TextModel;

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// The white space allowed between two parts of JSON: a space, or a new line and its indent. A
/// model that may write any amount can go on until its tokens run out.
pub const JSON_SPACE: &str = r" |\n[ \t]{0,24}";

/// A grammar that is being written.
pub struct Lark<'a> {
    model: &'a TextModel,
    text: String,
    rules: usize,
    /// The parameter and the range in `text` of each rule that the client wrote.
    given: Vec<(String, Range<usize>)>,
    /// The names of the client's rules by their bodies, since tools often have the same parameters.
    names: HashMap<String, String>,
    /// The number of classes so far in those regexes of custom tools that ignore case.
    pub folded_classes: usize,
    /// The bytes that all classes in custom tools' regexes have expanded to.
    pub class_bytes: usize,
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn either(alternatives: impl IntoIterator<Item = String>) -> String {
    format!("({})", alternatives.into_iter().collect::<Vec<_>>().join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(model: &'a TextModel) -> Self {
        Self {
            model,
            text: String::new(),
            rules: 0,
            given: Vec::new(),
            names: HashMap::new(),
            folded_classes: 0,
            class_bytes: 0,
        }
    }

    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        let name = format!("{prefix}{}", self.rules);
        self.rules += 1;
        self.text += &format!("{name}{options}: {body}\n");
        name
    }

    /// Defines a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("r", "", body)
    }

    /// Defines a terminal, and returns its name.
    pub fn terminal(&mut self, body: &str) -> String {
        self.define("T", "", body)
    }

    /// Fails if the grammar is too large, or would be with `more_bytes`.
    pub fn check_size(&self, param: &str, more_bytes: usize) -> Result<(), ApiError> {
        match self.text.len() + more_bytes <= MAX_GRAMMAR_BYTES {
            true => Ok(()),
            false => Err(ApiError::unenforceable(
                param,
                format!("its grammar has over {MAX_GRAMMAR_BYTES} bytes"),
            )),
        }
    }

    fn client_rule(&mut self, param: &str, body: String) -> Result<String, ApiError> {
        if let Some(name) = self.names.get(&body) {
            return Ok(name.clone());
        }
        self.check_size(param, body.len())?;
        let name = self.rule(&body);
        self.given.push((param.into(), self.text.len() - body.len() - 1..self.text.len()));
        self.names.insert(body, name.clone());
        Ok(name)
    }

    pub fn regex(&mut self, param: &str, regex: &str) -> Result<String, ApiError> {
        if (regex.len() - regex.trim_end_matches('\\').len()) % 2 == 1 {
            return Err(ApiError::unenforceable(param, "it ends in a backslash"));
        }
        self.client_rule(param, format!("/{}/", regex_to_lark(regex, "")))
    }

    pub fn choice(&mut self, texts: &[&str]) -> String {
        self.terminal(&either(texts.iter().map(|text| quoted(text))))
    }

    /// Embeds a whole grammar, whose names stay its own, as one rule.
    pub fn nested(&mut self, param: &str, grammar: &str) -> Result<String, ApiError> {
        self.client_rule(param, format!("%lark {{\n{grammar}}}"))
    }

    pub fn json(&mut self, param: &str, schema: &Value) -> Result<String, ApiError> {
        self.json_at(param, schema, |error| error)
    }

    /// Defines a rule for a JSON schema. `locate` gives an error the path that it has in the
    /// client's schema.
    pub fn json_at(
        &mut self,
        param: &str,
        schema: &Value,
        locate: impl FnOnce(SchemaError) -> SchemaError,
    ) -> Result<String, ApiError> {
        // Adjusting a schema can make it many times as large.
        self.check_size(param, schema.to_string().len())?;
        let mut schema =
            adjusted(schema).map_err(|error| ApiError::unenforceable(param, locate(error)))?;
        if !schema.is_object() {
            return Err(ApiError::unenforceable(param, "nothing fits it"));
        }
        // These options replace a client's own, which could ask to skip keywords.
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
        self.client_rule(param, format!("%json {schema}"))
    }

    /// Returns the expression for `text`, with special tokens where the model has them.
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

    /// Returns the expression for text that `terminal` matches, through the first of the markers. A
    /// marker may be spelt out or be a special token.
    pub fn through(&mut self, terminal: &str, markers: &[&str]) -> String {
        let spelt = either(markers.iter().map(|marker| quoted(marker)));
        let spelt = self.define("r", "[lazy]", &format!("{terminal} {spelt}"));
        let special = self.model.markers.iter().filter(|(text, _)| markers.contains(&&**text));
        either(special.map(|(_, id)| format!("{terminal} <[{id}]>")).chain([spelt]))
    }

    /// Completes the grammar with its start rule. The grammar may go to a track only once its trial
    /// has passed.
    pub fn finish(mut self, start: &str, param: &str) -> Result<(Grammar, Trial), ApiError> {
        self.text += &format!("start: {start}");
        self.check_size(param, 0)?;
        let (part_params, parts) = self.given.into_iter().unzip();
        let grammar = Grammar { lark: self.text.clone(), spellings: self.model.spellings_digest() };
        let job = Job { lark: self.text, parts };
        Ok((
            grammar,
            Trial {
                job,
                param: param.into(),
                part_params,
                own_names: &[],
                scope: Default::default(),
            },
        ))
    }
}
