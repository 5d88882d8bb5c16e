//! Gemma's notation for values, which is JSON with bare keys, and with strings that stand between
//! two delimiters and have no escapes.

use serde_json::Value;

use super::json::escaped;
use super::parts::undecided;

/// Returns whether a key can be written without delimiters.
pub fn is_bare_key(key: &str) -> bool {
    !key.is_empty() && !key.contains(|it: char| it.is_whitespace() || "\"<:,[]{}".contains(it))
}

/// Writes a value in this notation.
pub fn write_delimited(value: &Value, delimiter: &str) -> String {
    let string = |text: &str| format!("{delimiter}{text}{delimiter}");
    let member = |(key, member): (&String, &Value)| {
        let key = if is_bare_key(key) { key.clone() } else { string(key) };
        format!("{key}:{}", write_delimited(member, delimiter))
    };
    match value {
        Value::String(text) => string(text),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|it| write_delimited(it, delimiter)).collect();
            format!("[{}]", items.join(","))
        }
        Value::Object(members) => {
            format!("{{{}}}", members.iter().map(member).collect::<Vec<_>>().join(","))
        }
        plain => plain.to_string(),
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Outside,
    BeforeKey,
    BareKey,
    Delimited,
    JsonString,
    JsonEscape,
}

/// Turns one object into JSON as it arrives. Any part of the object may be JSON already.
#[derive(Clone, Default)]
pub struct DelimitedReader {
    place: Place,
    open_brackets: Vec<char>,
}

impl DelimitedReader {
    /// Consumes the start of `held`. Returns that as JSON, and whether the object has ended.
    pub fn read(&mut self, held: &mut String, delimiter: &str) -> (String, bool) {
        let (mut json, mut rest, mut has_ended) = (String::new(), held.as_str(), false);
        let unread = held.len() - undecided(held, &[delimiter]);
        while let Some(character) = rest.chars().next().filter(|_| !has_ended) {
            let is_in_json = matches!(self.place, Place::JsonString | Place::JsonEscape);
            if let Some(after) = rest.strip_prefix(delimiter).filter(|_| !is_in_json) {
                let closes = self.place == Place::Delimited;
                self.place = if closes { Place::Outside } else { Place::Delimited };
                json.push('"');
                rest = after;
            } else if rest.len() <= unread && !is_in_json {
                break;
            } else {
                self.push(character, &mut json);
                rest = &rest[character.len_utf8()..];
                has_ended = character == '}' && self.open_brackets.is_empty();
            }
        }
        held.drain(..held.len() - rest.len());
        (json, has_ended)
    }

    fn push(&mut self, character: char, json: &mut String) {
        let before = self.place;
        self.place = match (before, character) {
            (Place::Delimited, _) => Place::Delimited,
            (Place::BareKey, ':') | (Place::JsonString, '"') => Place::Outside,
            (Place::BareKey, _) => Place::BareKey,
            (Place::JsonString, '\\') => Place::JsonEscape,
            (Place::JsonString | Place::JsonEscape, _) | (_, '"') => Place::JsonString,
            (_, '{' | '[') => {
                self.open_brackets.push(character);
                if character == '{' { Place::BeforeKey } else { Place::Outside }
            }
            (_, '}' | ']') => {
                self.open_brackets.pop();
                Place::Outside
            }
            (_, ',') if self.open_brackets.last() == Some(&'{') => Place::BeforeKey,
            (Place::BeforeKey, _) if !character.is_ascii_whitespace() => Place::BareKey,
            _ => before,
        };
        if (before == Place::BareKey) != (self.place == Place::BareKey) {
            json.push('"');
        }
        match self.place {
            Place::BareKey | Place::Delimited => *json += &escaped(&character.to_string()),
            _ => json.push(character),
        }
    }
}
