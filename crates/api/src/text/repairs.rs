//! Changes to a conversation that let a chat template show all of it.
//!
//! Each repair looks only at a turn and its neighbours, so a longer conversation starts as the
//! shorter one did, and its prefix stays cached.

use std::mem::take;

use serde_json::{Value, json};

use super::escape::broken;
use super::template::{Conversation, Message};
use crate::calls::CallFormat;
use crate::output::THINK_TAGS;

const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];

/// One change to a conversation. Repairs are applied in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    DeveloperAsSystem,
    /// A result that follows no call becomes a user's turn.
    StrayResultsAsUser,
    /// The reasoning before a call goes in front of the text beside it.
    ReasoningAsText,
    /// A turn with several calls becomes a turn for each, followed by its result.
    OneCallPerTurn,
    TextAsOwnTurn,
    CallsAsText,
    ResultsAsUser,
    JoinInstructions,
    /// A later instruction joins the result before it, or else becomes a user's turn.
    LaterInstructionsAsUser,
    InstructionsAsUser,
    DropEmptyAnswers,
    /// An empty answer goes between a result and a user's turn.
    AnswerAfterResults,
    /// An empty question opens a conversation that the user has not opened.
    UserFirst,
    /// An empty question opens the conversation, unless the assistant opens with a greeting and the
    /// user replies.
    UserSomewhere,
    /// Turns in a row with the same role become one.
    Alternate,
    EmptyDescriptions,
    DefaultsAsText,
    SchemasAsObjects,
    /// Schemas lose the `"required": true` of JSON Schema's third draft.
    RequiredAsLists,
    /// The first message describes the tools and the form of a call.
    TeachTools,
}

impl Repair {
    pub fn apply(self, conversation: &mut Conversation, format: &CallFormat) {
        let Conversation { messages, tools, .. } = conversation;
        let functions = tools.iter_mut().flatten().map(|tool| &mut tool["function"]);
        match self {
            Self::DeveloperAsSystem => {
                messages.iter_mut().filter(|it| it.instructs()).for_each(|it| it.role = "system")
            }
            Self::StrayResultsAsUser => stray_results_as_user(messages),
            Self::ReasoningAsText => messages.iter_mut().for_each(reasoning_as_text),
            Self::OneCallPerTurn => one_call_per_turn(messages),
            Self::TextAsOwnTurn => {
                *messages = messages.drain(..).flat_map(text_as_own_turn).collect()
            }
            Self::CallsAsText => messages.iter_mut().for_each(|it| calls_as_text(it, format)),
            Self::ResultsAsUser => {
                messages.iter_mut().filter(|it| it.role == "tool").for_each(wrap_result);
                join_runs(messages, "\n", |first, next| {
                    first.role == "tool" && next.role == "tool"
                });
                as_user(messages, |it| it.role == "tool");
            }
            Self::JoinInstructions => {
                join_runs(messages, "\n", |first, next| first.instructs() && next.instructs());
            }
            Self::LaterInstructionsAsUser => {
                // A user's turn would make many templates drop the reasoning before the calls.
                join_runs(messages, "\n\n", |first, next| first.role == "tool" && next.instructs());
                let head = instructions(messages);
                as_user(&mut messages[head..], Message::instructs);
            }
            Self::InstructionsAsUser => as_user(messages, Message::instructs),
            Self::DropEmptyAnswers => messages.retain(|it| !it.is_empty_answer()),
            Self::AnswerAfterResults => answer_after_results(messages),
            Self::UserFirst => user_first(messages),
            Self::UserSomewhere if is_greeting(messages) => {}
            Self::UserSomewhere => user_first(messages),
            Self::Alternate => join_runs(messages, "\n\n", |first, next| {
                first.role == next.role && first.role != "tool" && first.tool_calls.is_empty()
            }),
            Self::EmptyDescriptions => functions.for_each(|function| {
                function["description"] = function["description"].as_str().unwrap_or("").into();
            }),
            Self::DefaultsAsText => functions.flat_map(properties).for_each(default_as_text),
            Self::SchemasAsObjects => {
                let booleans = functions.flat_map(properties).filter(|it| it.is_boolean());
                booleans
                    .for_each(|it| *it = if *it == true { json!({}) } else { json!({"not": {}}) });
            }
            Self::RequiredAsLists => functions.for_each(drop_required_flags),
            Self::TeachTools => tools.iter().for_each(|tools| teach(messages, tools, format)),
        }
    }
}

/// Sorts tool results into the order of their calls. Most templates show no ids, so only its place
/// ties a result to its call.
pub fn sort_results(messages: &mut [Message]) {
    for run in messages.chunk_by_mut(|_, next| next.role == "tool") {
        let Some((turn, results)) = run.split_first_mut() else { continue };
        if results.iter().all(|result| call_index_of(result, &turn.tool_calls).is_some()) {
            results.sort_by_cached_key(|result| call_index_of(result, &turn.tool_calls));
        }
    }
}

/// Returns the index of the only call that has the result's id.
fn call_index_of(result: &Message, calls: &[Value]) -> Option<usize> {
    let id = result.extra_fields.get("tool_call_id")?;
    let mut places = (0..calls.len()).filter(|&index| calls[index]["id"] == **id);
    places.next().filter(|_| places.next().is_none())
}

/// Returns the number of system and developer messages at the start.
fn instructions(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.instructs()).count()
}

fn as_user(messages: &mut [Message], is_meant: impl Fn(&Message) -> bool) {
    for message in messages.iter_mut().filter(|message| is_meant(message)) {
        *message = Message::new("user", take(message.text_mut()));
    }
}

fn join_runs(
    messages: &mut Vec<Message>,
    separator: &str,
    are_joined: impl Fn(&Message, &Message) -> bool,
) {
    messages.dedup_by(|next, first| {
        let is_joined = are_joined(first, next);
        if is_joined {
            let has_both = !first.text().is_empty() && !next.text().is_empty();
            first.text_mut().extend([if has_both { separator } else { "" }, next.text()]);
            first.tool_calls.append(&mut next.tool_calls);
        }
        is_joined
    });
}

fn wrap_result(result: &mut Message) {
    let [open, close] = RESULT_TAGS;
    result.content = Some(format!("{open}\n{}\n{close}", result.text()));
}

fn stray_results_as_user(messages: &mut Vec<Message>) {
    // A client may give each of the calls that it runs together a turn of its own.
    join_runs(messages, "\n\n", |first, next| {
        !first.tool_calls.is_empty() && !next.tool_calls.is_empty()
    });
    sort_results(messages);
    let mut open_calls = 0;
    for message in messages {
        match message.role {
            "tool" if open_calls > 0 => open_calls -= 1,
            "tool" => {
                wrap_result(message);
                as_user(std::slice::from_mut(message), |_| true);
            }
            _ => open_calls = message.tool_calls.len(),
        }
    }
}

fn reasoning_as_text(message: &mut Message) {
    if !message.tool_calls.is_empty()
        && !message.text().is_empty()
        && let Some(reasoning) = message.extra_fields.remove("thinking")
    {
        message.content = Some(format!("{reasoning}\n\n{}", message.text()));
    }
}

fn one_call_per_turn(messages: &mut Vec<Message>) {
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut turn) = rest.next() {
        if turn.tool_calls.len() < 2 {
            messages.push(turn);
            continue;
        }
        let calls = take(&mut turn.tool_calls);
        for (index, call) in calls.iter().enumerate() {
            turn.tool_calls.push(call.clone());
            messages.push(std::mem::replace(&mut turn, Message::new("assistant", "")));
            let is_its =
                |it: &Message| call_index_of(it, &calls).is_none_or(|place| place == index);
            messages.extend(rest.next_if(|next| next.role == "tool" && is_its(next)));
        }
    }
}

fn text_as_own_turn(mut message: Message) -> Vec<Message> {
    if message.tool_calls.is_empty() || message.text().trim().is_empty() {
        return vec![message];
    }
    let tool_calls = take(&mut message.tool_calls);
    vec![message, Message { tool_calls, ..Message::new("assistant", "") }]
}

fn calls_as_text(message: &mut Message, format: &CallFormat) {
    if !message.tool_calls.is_empty() {
        // Templates cut off what stands before this tag in an answer.
        let close = THINK_TAGS[1];
        let calls = format.write(&take(&mut message.tool_calls)).replace(close, &broken(close));
        message.text_mut().push_str(&calls);
    }
}

fn answer_after_results(messages: &mut Vec<Message>) {
    for message in take(messages) {
        if message.role == "user" && messages.last().is_some_and(|last| last.role == "tool") {
            messages.push(Message::new("assistant", ""));
        }
        messages.push(message);
    }
}

/// Returns whether a message is the user's own. Qwen's templates take a user's turn that is wrapped
/// in [`RESULT_TAGS`] for a result.
fn is_question(message: &Message) -> bool {
    let text = message.text().trim();
    message.role == "user" && !(text.starts_with(RESULT_TAGS[0]) && text.ends_with(RESULT_TAGS[1]))
}

fn is_greeting(messages: &[Message]) -> bool {
    matches!(&messages[instructions(messages)..], [first, second, ..]
        if first.role == "assistant" && first.tool_calls.is_empty() && is_question(second))
}

fn user_first(messages: &mut Vec<Message>) {
    let head = instructions(messages);
    if !messages.get(head).is_some_and(is_question) {
        messages.insert(head, Message::new("user", ""));
    }
}

fn properties(function: &mut Value) -> impl Iterator<Item = &mut Value> {
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(|all| all.values_mut())
}

fn drop_required_flags(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_required_flags),
        Value::Object(members) => members.retain(|name, member| {
            drop_required_flags(member);
            name != "required" || !member.is_boolean()
        }),
        _ => {}
    }
}

/// Turns a default into a string. gpt-oss's template joins the default of a choice to a string as
/// it is.
fn default_as_text(property: &mut Value) {
    let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
    if let Some(default) = property.get_mut("default").filter(|it| is_choice && !it.is_string()) {
        *default = default.to_string().into();
    }
}

/// Describes the tools and the format of a call in the prompt. The text joins an existing message,
/// since some templates take no system message.
fn teach(messages: &mut Vec<Message>, tools: &[Value], format: &CallFormat) {
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = json!({"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}});
    let lesson = format!(
        "You can call these functions:\n{functions}To call one, write this and wait for its result:\n{}",
        format.write(&[example]),
    );
    match messages.first_mut() {
        Some(first) if first.instructs() => first.text_mut().extend(["\n\n", &lesson]),
        Some(first) if first.role == "user" => first.text_mut().insert_str(0, &(lesson + "\n\n")),
        _ => messages.insert(0, Message::new("user", lesson)),
    }
}
