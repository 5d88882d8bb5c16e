//! The syntax of a turn's tool calls, of which each model family has its own.

use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Map, Value};

use super::delimited::write_delimited;
use super::families::{ALL, GRANITE, MISTRAL, QWEN};

/// A family's syntax for tool calls: `opener lead NAME middle ARGUMENTS end (next NAME middle
/// ARGUMENTS end)* close`.
#[derive(PartialEq)]
pub struct CallFormat {
    /// The text that identifies the format, in a call that the template has written or else in the
    /// template's source.
    pub(super) signature: &'static str,
    /// The texts that can open a turn's calls. Prompts teach the first one.
    pub openers: &'static [&'static str],
    /// Whether calls count only at the start of an answer, since the opener can be ordinary text.
    pub only_at_start: bool,
    pub lead: &'static str,
    /// The end of `lead` and of `next`, with which the model may open a call too.
    pub shortcut: Option<&'static str>,
    /// Whether a colon and the call's number follow its name.
    pub is_numbered: bool,
    pub middle: &'static str,
    pub arguments: Arguments,
    pub end: &'static str,
    /// The text after `end`, which a model that has taken the shortcut may leave out.
    pub trailer: &'static str,
    /// The text between two calls. It is `None` for a format with one call in a turn.
    pub next: Option<&'static str>,
    pub close: &'static str,
}

/// The notation of a call's arguments.
#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    Json,
    Tagged(Tags),
    /// An object with bare keys, whose strings stand between two of this delimiter.
    Delimited(&'static str),
}

/// The syntax of one argument in a format with tags: `key NAME value VALUE close after`.
#[derive(Clone, Copy, PartialEq)]
pub struct Tags {
    pub key: &'static str,
    pub value: &'static str,
    /// The text in place of `value` before JSON, in a format that says which values are strings.
    pub json_value: Option<&'static str>,
    pub close: &'static str,
    pub after: &'static str,
    /// The text that may stand in place of no arguments.
    pub blank: Option<&'static str>,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Arguments {
    /// Writes arguments that are given as an object, or as the text of one.
    fn write(self, given: &Value) -> String {
        let object = || serde_json::from_str::<Map<_, _>>(&text(given)).unwrap_or_default();
        match self {
            Self::Json => text(given),
            Self::Delimited(delimiter) => write_delimited(&object().into(), delimiter),
            Self::Tagged(Tags { key, value, json_value, close, after, .. }) => {
                let write = |(name, member): (String, Value)| {
                    let value = json_value.filter(|_| !member.is_string()).unwrap_or(value);
                    format!("{key}{name}{value}{}{close}{after}", text(&member))
                };
                object().into_iter().map(write).collect()
            }
        }
    }
}

const MISTRAL_ID_BYTES: usize = 9;

impl CallFormat {
    /// Detects the format from `sample`, a call as the template writes it, or else from the words
    /// that the template mentions. Returns `None` for an unknown format.
    pub fn detect(sample: Option<&str>, mentions: impl Fn(&str) -> bool) -> Option<&'static Self> {
        match sample {
            Some(sample) => ALL.into_iter().find(|format| sample.contains(format.signature)),
            None => Some(if mentions(GRANITE.signature) { &GRANITE } else { &QWEN }),
        }
    }

    pub fn has_literal(&self, text: &str) -> bool {
        let tags = match self.arguments {
            Arguments::Json => Vec::new(),
            Arguments::Tagged(tags) => vec![tags.key, tags.value, tags.close],
            Arguments::Delimited(delimiter) => vec![delimiter],
        };
        let own = [self.lead, self.middle, self.end, self.trailer, self.close]
            .into_iter()
            .chain(self.next);
        self.openers.iter().copied().chain(own).chain(tags).any(|literal| literal.contains(text))
    }

    /// Creates a call's id. Kimi reads its own form back, and Mistral's templates insist on nine
    /// letters and digits.
    pub fn new_id(&self, name: &str, number: usize) -> String {
        let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
        match self {
            _ if self.is_numbered => format!("functions.{name}:{number}"),
            _ if self.openers == MISTRAL.openers => random(MISTRAL_ID_BYTES),
            _ => format!("call_{}", random(24)),
        }
    }

    /// Returns the id to show in place of one that another model has made, if the template would
    /// refuse it. `call` has the function's name and the call's number in the conversation, and is
    /// `None` for a result that follows no call.
    pub fn own_id(&self, id: &str, call: Option<(&str, usize)>) -> Option<String> {
        // Kimi's templates show the function's name only as a part of the id.
        if let Some((name, number)) = call.filter(|_| self.is_numbered) {
            let is_own = id.starts_with(&format!("functions.{name}:"));
            return (!is_own).then(|| self.new_id(name, number));
        }
        let digest = || blake3::hash(id.as_bytes()).to_hex()[..MISTRAL_ID_BYTES].into();
        (self.openers == MISTRAL.openers && id.len() != MISTRAL_ID_BYTES).then(digest)
    }

    /// Returns every text that can start the calls of a turn.
    pub fn triggers(&self) -> Vec<&'static str> {
        self.openers.iter().copied().chain(self.shortcut).collect()
    }

    /// Writes calls in this format. `calls` have OpenAI's shape, with their arguments as text or as
    /// an object.
    pub fn write(&self, calls: &[Value]) -> String {
        let write = |(number, call): (usize, &Value)| {
            let (name, given) = (text(&call["function"]["name"]), &call["function"]["arguments"]);
            let number = if self.is_numbered { format!(":{number}") } else { String::new() };
            let arguments = self.arguments.write(given);
            format!("{name}{number}{}{arguments}{}{}", self.middle, self.end, self.trailer)
        };
        let all: Vec<_> = calls.iter().enumerate().map(write).collect();
        let (opener, next) = (self.openers.first().unwrap_or(&""), self.next.unwrap_or_default());
        format!("{opener}{}{}{}", self.lead, all.join(next), self.close)
    }
}
