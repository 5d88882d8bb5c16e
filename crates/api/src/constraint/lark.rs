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
    /// The names of the rules and terminals that are defined once for each body.
    shared: HashMap<(&'static str, String), String>,
    /// The rule for any value with delimited strings, once a tool has needed it.
    pub any_delimited: Option<String>,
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

/// Returns a regex for any text without the marker. With a complement in its place, llguidance
/// would search through every count of a bounded string to learn that the marker has ended it.
fn lacking(marker: &str) -> String {
    let mut codes = marker.chars().map(|it| format!(r"\x{{{:X}}}", u32::from(it)));
    let first = codes.next().unwrap_or_default();
    let others = format!("[^{first}]*");
    let unfinished = codes.rev().fold(None, |rest: Option<String>, code| {
        let further = rest.map_or(String::new(), |rest| format!("|{code}{rest}"));
        Some(format!("([^{first}{code}]{others}{further})?"))
    });
    unfinished.map_or(others.clone(), |rest| format!("{others}({first}{rest})*"))
}

impl<'a> Lark<'a> {
    pub fn new(model: &'a TextModel) -> Self {
        Self {
            model,
            text: String::new(),
            rules: 0,
            given: Vec::new(),
            names: HashMap::new(),
            shared: HashMap::new(),
            any_delimited: None,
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

    /// Returns the name for a rule that refers to itself, which [`Self::define_rule`] must define.
    pub fn declare_rule(&mut self) -> String {
        self.rules += 1;
        format!("r{}", self.rules - 1)
    }

    pub fn define_rule(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    fn define_once(&mut self, prefix: &'static str, body: &str) -> String {
        let key = (prefix, body.to_owned());
        if let Some(name) = self.shared.get(&key) {
            return name.clone();
        }
        let name = self.define(prefix, "", body);
        self.shared.insert(key, name.clone());
        name
    }

    /// Returns the name of a rule with this body, and defines the rule only the first time.
    pub fn shared_rule(&mut self, body: &str) -> String {
        self.define_once("r", body)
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

    /// Splits `text` at its first special token, into the text before, the id and the text after.
    pub fn split_at_special<'t>(&self, text: &'t str) -> Option<(&'t str, u32, &'t str)> {
        let markers = self.model.markers.iter();
        let found = markers.filter_map(|(marker, id)| Some((text.find(marker)?, marker, *id)));
        found.min().map(|(at, marker, id)| (&text[..at], id, &text[at + marker.len()..]))
    }

    /// Returns the expression for `text`, with special tokens where the model has them.
    pub fn literal(&self, text: &str) -> String {
        match self.split_at_special(text) {
            _ if text.is_empty() => String::new(),
            Some((before, id, after)) => {
                format!("{} <[{id}]> {}", self.literal(before), self.literal(after))
            }
            None => quoted(text),
        }
    }

    /// Returns the expression for `terminal` and then a marker with its special tokens, if the
    /// marker has any.
    fn before_special(&mut self, terminal: &str, marker: &str) -> Option<String> {
        let (before, id, after) = self.split_at_special(marker)?;
        // The lexer never steps back, so free text would take the start of the marker.
        let start = match before {
            "" => terminal.into(),
            _ => self.define_once("T", &format!("{terminal} {}", quoted(before))),
        };
        Some(format!("{start} <[{id}]> {}", self.literal(after)))
    }

    /// Returns the expression for text that `terminal` matches, through the first of the markers. A
    /// marker may be spelt out or have special tokens.
    pub fn through(&mut self, terminal: &str, markers: &[&str]) -> String {
        let spelt = either(markers.iter().map(|marker| quoted(marker)));
        let spelt = self.define("r", "[lazy]", &format!("{terminal} {spelt}"));
        let special = markers.iter().filter_map(|marker| self.before_special(terminal, marker));
        either(special.chain([spelt]))
    }

    /// Returns the expression for text that matches `terminal` and lacks the marker, and then the
    /// marker. The marker's first character must not occur in it again.
    pub fn closed(&mut self, terminal: &str, marker: &str) -> String {
        let spelt = quoted(marker);
        let text = self.define_once("T", &format!("({terminal}) & /{}/", lacking(marker)));
        let spelt = self.define_once("T", &format!("{text} {spelt}"));
        either(self.before_special(&text, marker).into_iter().chain([spelt]))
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
