//! Separates a model's tool calls from its text, as both arrive in pieces.
//!
//! Once a call has opened, the request's grammar dictates its form, so nothing here can fail.

use std::sync::Arc;

use super::delimited::DelimitedReader;
use super::format::{Arguments, Tags};
use super::json::{JsonScan, escaped};
use super::parts::{
    CallContext, CallDelta, CallHeader, ValueEncoding, is_name_character, undecided,
};

/// The most white space that is held back, since white space before a call is no part of the text.
const HELD_SPACE_BYTES: usize = 16;

#[derive(Clone, Copy)]
enum State {
    Start,
    Text,
    /// The parser skips to the end of this text, which a function's name follows.
    BeforeName(&'static str),
    Name,
    BeforeArguments,
    Json(JsonScan),
    Delimited(&'static str),
    /// The parser skips to the next argument, or to the call's end.
    BetweenTags(Tags),
    Key(Tags),
    Bare(Tags),
    BareOrNull(Tags),
    Either(Tags),
    Done,
}

#[derive(Clone)]
pub struct CallParser {
    call_context: Arc<CallContext>,
    /// Every text that can start the calls.
    triggers: Vec<&'static str>,
    state: State,
    held: String,
    delimited: DelimitedReader,
    /// The name of the current call's function.
    name: String,
    has_arguments: bool,
    pub calls: usize,
}

/// Removes `held` through the first of the markers, and returns the text before that marker
/// with the marker itself.
fn take_until(held: &mut String, markers: &[&'static str]) -> Option<(String, &'static str)> {
    let (at, marker) = markers.iter().filter_map(|&it| Some((held.find(it)?, it))).min()?;
    let mut before: String = held.drain(..at + marker.len()).collect();
    before.truncate(at);
    Some((before, marker))
}

impl CallParser {
    pub fn new(call_context: Arc<CallContext>) -> Self {
        let state = if call_context.only_at_start { State::Start } else { State::Text };
        Self {
            triggers: call_context.format.triggers(),
            call_context,
            state,
            held: String::new(),
            delimited: DelimitedReader::default(),
            name: String::new(),
            has_arguments: false,
            calls: 0,
        }
    }

    /// Returns the text that is certain to be no call.
    pub fn push(&mut self, piece: &str, out: &mut Vec<CallDelta>) -> String {
        let mut text = String::new();
        self.held.push_str(piece);
        while let Some(next) = self.step(&mut text, out) {
            self.state = next;
        }
        text
    }

    /// Opens a call whose name came in a header, apart from the text. Returns the text before it.
    pub fn begin(&mut self, name: String, out: &mut Vec<CallDelta>) -> String {
        self.open(name, out);
        self.state = State::Json(JsonScan::default());
        self.take(self.held.len())
    }

    /// Returns the text that was held back, without the start of an opener in which the answer was
    /// cut off.
    pub fn finish(&mut self, is_whole: bool) -> String {
        match self.state {
            State::Start | State::Text if is_whole => self.take(self.held.len()),
            State::Start | State::Text => self.take(undecided(&self.held, &self.triggers)),
            _ => String::new(),
        }
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }

    fn open(&mut self, name: String, out: &mut Vec<CallDelta>) {
        let id =
            self.call_context.format.new_id(&name, self.call_context.earlier_calls + self.calls);
        let header = Some(CallHeader { id, name: name.clone() });
        out.push(CallDelta { index: self.calls, header, arguments: String::new() });
        (self.name, self.has_arguments, self.calls) = (name, false, self.calls + 1);
    }

    fn write(&self, arguments: &str, out: &mut Vec<CallDelta>) {
        match out.last_mut() {
            Some(last) => last.arguments.push_str(arguments),
            None if arguments.is_empty() => {}
            None => out.push(CallDelta {
                index: self.calls - 1,
                header: None,
                arguments: arguments.into(),
            }),
        }
    }

    fn after_call(&self) -> State {
        let format = self.call_context.format;
        format.shortcut.or(format.next).map_or(State::Done, State::BeforeName)
    }

    fn after_trigger(&self, trigger: &str) -> State {
        let format = self.call_context.format;
        if format.shortcut == Some(trigger) { State::Name } else { State::BeforeName(format.lead) }
    }

    /// Consumes held text and returns the next state, or `None` once more text is needed.
    fn step(&mut self, text: &mut String, out: &mut Vec<CallDelta>) -> Option<State> {
        let (format, triggers) = (self.call_context.format, &self.triggers[..]);
        match self.state {
            State::Start if triggers.iter().any(|it| self.held.starts_with(it)) => {
                take_until(&mut self.held, triggers).map(|(_, trigger)| self.after_trigger(trigger))
            }
            State::Start => (undecided(&self.held, triggers) > 0).then_some(State::Text),
            State::Text => {
                let openers = if self.call_context.only_at_start { &[] } else { triggers };
                if let Some((before, trigger)) = take_until(&mut self.held, openers) {
                    text.push_str(before.trim_end());
                    return Some(self.after_trigger(trigger));
                }
                let end = undecided(&self.held, openers);
                let least = self.held.floor_char_boundary(end.saturating_sub(HELD_SPACE_BYTES));
                text.push_str(&self.take(self.held[..end].trim_end().len().max(least)));
                None
            }
            State::BeforeName(literal) => {
                take_until(&mut self.held, &[literal]).map(|_| State::Name)
            }
            State::Name => {
                let name = self.take(self.held.find(|c| !is_name_character(c))?);
                self.open(name, out);
                Some(State::BeforeArguments)
            }
            State::BeforeArguments => {
                take_until(&mut self.held, &[format.middle])?;
                Some(match format.arguments {
                    Arguments::Json => State::Json(JsonScan::default()),
                    Arguments::Tagged(tags) => State::BetweenTags(tags),
                    Arguments::Delimited(delimiter) => State::Delimited(delimiter),
                })
            }
            State::Delimited(delimiter) => {
                let (json, has_ended) = self.delimited.read(&mut self.held, delimiter);
                self.write(&json, out);
                has_ended.then(|| self.after_call())
            }
            State::Json(mut scan) => {
                let end = scan.end(&self.held);
                let json = self.take(end.unwrap_or(self.held.len()));
                self.write(&json, out);
                self.state = State::Json(scan);
                end.map(|_| match format.arguments {
                    Arguments::Tagged(tags) => State::BetweenTags(tags),
                    _ => self.after_call(),
                })
            }
            State::BetweenTags(tags) => {
                if take_until(&mut self.held, &[tags.key, format.end])?.1 == tags.key {
                    return Some(State::Key(tags));
                }
                self.write(if self.has_arguments { "}" } else { "{}" }, out);
                Some(self.after_call())
            }
            State::Key(tags) => {
                let ends = [tags.value, tags.json_value.unwrap_or(tags.value)];
                let (key, end) = take_until(&mut self.held, &ends)?;
                let before =
                    if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "{" };
                self.write(&format!("{before}\"{}\": ", escaped(&key)), out);
                let encoding = match tags.json_value {
                    Some(json) => (end == json).then_some(&ValueEncoding::Json),
                    None => self.call_context.value_encodings.get(&(self.name.clone(), key)),
                };
                Some(match encoding {
                    Some(ValueEncoding::Json) => State::Json(JsonScan::default()),
                    Some(ValueEncoding::Either) => State::Either(tags),
                    Some(ValueEncoding::BareOrNull) => State::BareOrNull(tags),
                    Some(ValueEncoding::Bare) | None => self.open_string(tags, out),
                })
            }
            State::BareOrNull(tags) => {
                let null = format!("null{}", tags.close);
                if self.held.starts_with(&null) {
                    self.write("null", out);
                    return Some(State::BetweenTags(tags));
                }
                (!null.starts_with(&self.held)).then(|| self.open_string(tags, out))
            }
            State::Bare(tags) => {
                let Some((rest, _)) = take_until(&mut self.held, &[tags.close]) else {
                    let certain = self.take(undecided(&self.held, &[tags.close]));
                    self.write(&escaped(&certain), out);
                    return None;
                };
                self.write(&(escaped(&rest) + "\""), out);
                Some(State::BetweenTags(tags))
            }
            State::Either(tags) => {
                let (text, _) = take_until(&mut self.held, &[tags.close])?;
                let value = text.parse().unwrap_or(serde_json::Value::String(text));
                self.write(&value.to_string(), out);
                Some(State::BetweenTags(tags))
            }
            State::Done => None,
        }
    }

    fn open_string(&self, tags: Tags, out: &mut Vec<CallDelta>) -> State {
        self.write("\"", out);
        State::Bare(tags)
    }
}
