//! Learns what a chat template can show, from sample conversations.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::repairs::Repair;
use super::template::{ChatTemplate, Conversation, Message};
use crate::calls::CallFormat;

/// The samples that test for each repair. A repair is needed if the template fails its first
/// sample, and passes all of them once it is applied. Each row can rely on the rows before it.
/// [`Sample::add`] explains the letters.
const PROBES: [(Repair, &[&str]); 21] = [
    // llama.cpp's templates for DeepSeek know the developer's role, but drop it or move it.
    (Repair::DeveloperAsSystem, &["dsu"]),
    (Repair::CallsAsText, &["uc"]),
    (Repair::ResultsAsUser, &["ucr"]),
    (Repair::Alternate, &["uu"]),
    // DeepSeek V3's and R1's templates open only a conversation's first calls.
    (Repair::CallsAsText, &["ucrauc"]),
    (Repair::OneCallPerTurn, &["ucc"]),
    (Repair::TextAsOwnTurn, &["uacr", "uacra"]),
    (Repair::ReasoningAsText, &["uatcr"]),
    (Repair::JoinInstructions, &["sdu"]),
    (Repair::InstructionsAsUser, &["sucr"]),
    (Repair::LaterInstructionsAsUser, &["suasdu"]),
    (Repair::AnswerAfterResults, &["ucru"]),
    (Repair::UserFirst, &["cru"]),
    (Repair::UserSomewhere, &["cr"]),
    (Repair::StrayResultsAsUser, &["uar"]),
    (Repair::DropEmptyAnswers, &["ueu"]),
    (Repair::EmptyDescriptions, &["nu"]),
    (Repair::DefaultsAsText, &["fu"]),
    (Repair::SchemasAsObjects, &["bu"]),
    (Repair::RequiredAsLists, &["qu"]),
    (Repair::TeachTools, &["pu"]),
];

fn tool(description: Option<&str>, property: Value) -> Value {
    let parameters = json!({"type": "object", "properties": {"sample_key": property}});
    let mut function = json!({"name": "sample_function", "parameters": parameters});
    description.into_iter().for_each(|text| function["description"] = text.into());
    json!({"type": "function", "function": function})
}

fn plain_tool() -> Value {
    tool(Some("sample_purpose"), json!({"type": "string"}))
}

/// Returns a call's id. Mistral's templates insist on nine letters and digits.
fn id(number: usize) -> String {
    format!("call{number:05}")
}

fn call(number: usize, value: &str) -> Value {
    let arguments = format!(r#"{{"sample_key": "{value}"}}"#);
    let function = json!({"name": "sample_function", "arguments": arguments});
    json!({"id": id(number), "type": "function", "function": function})
}

#[derive(Default)]
struct Sample {
    conversation: Conversation,
    /// What the prompt must have, in this order.
    expected: Vec<String>,
    calls: usize,
    results: usize,
    /// Whether the prompt must describe the tool, which it may do anywhere.
    expects_purpose: bool,
}

impl Sample {
    /// Extends the sample by one letter's part. `s`, `d`, `u` and `a` are the system's, the
    /// developer's, the user's and the assistant's texts, and `e` is an empty answer. `t` and `c`
    /// add reasoning and a call to an answer, and `r` is a result. `p` expects the tool's
    /// description, and `n` leaves it out. `f` gives the tool a choice whose default is a number,
    /// `b` a property whose schema is a boolean, and `q` one whose `required` is.
    fn add(&mut self, letter: char, format: &CallFormat) {
        let Conversation { messages, tools, .. } = &mut self.conversation;
        let mark = format!("sample_{:02}", self.expected.len());
        let role = match letter {
            's' => "system",
            'd' => "developer",
            'u' => "user",
            'r' => "tool",
            _ => "assistant",
        };
        match letter {
            'p' => self.expects_purpose = true,
            'n' => *tools = Some(vec![tool(None, json!({"type": "string"}))]),
            'f' => *tools = Some(vec![tool(Some(""), json!({"enum": [1, 2], "default": 2}))]),
            'b' => *tools = Some(vec![tool(Some(""), true.into())]),
            'q' => {
                let nested = json!({"type": "object", "properties": {"a": {}}, "required": true});
                *tools = Some(vec![tool(Some(""), nested)]);
            }
            'e' => messages.push(Message::new(role, "")),
            't' | 'c' => {
                let turn = messages.pop_if(|last| last.role == role);
                let mut turn = turn.unwrap_or_else(|| Message::new(role, ""));
                if letter == 't' {
                    turn.extra_fields.insert("thinking", "hm".into());
                } else {
                    let opener = format.openers.first().filter(|_| turn.tool_calls.is_empty());
                    turn.tool_calls.push(call(self.calls, &mark));
                    self.expected.extend(opener.map(|it| it.to_string()).into_iter().chain([mark]));
                    self.calls += 1;
                }
                messages.push(turn);
            }
            _ => {
                let mut message = Message::new(role, &mark);
                message
                    .extra_fields
                    .extend((letter == 'r').then(|| ("tool_call_id", id(self.results))));
                self.results += usize::from(letter == 'r');
                messages.push(message);
                self.expected.push(mark);
            }
        }
    }
}

fn passes(
    template: &ChatTemplate,
    letters: &str,
    repairs: &BTreeSet<Repair>,
    format: &CallFormat,
) -> bool {
    let mut sample = Sample::default();
    sample.conversation.tools = Some(vec![plain_tool()]);
    sample.conversation.add_generation_prompt = true;
    letters.chars().for_each(|letter| sample.add(letter, format));
    repairs.iter().for_each(|repair| repair.apply(&mut sample.conversation, format));
    let Ok(prompt) = template.render(sample.conversation) else { return false };
    let mut marks = sample.expected.iter();
    marks.try_fold(&*prompt, |rest, mark| Some(rest.split_once(mark)?.1)).is_some()
        && (!sample.expects_purpose || prompt.contains("sample_purpose"))
}

pub fn needed_repairs(template: &ChatTemplate, format: &CallFormat) -> BTreeSet<Repair> {
    let mut repairs = BTreeSet::new();
    for (repair, samples) in PROBES {
        let more = repairs.iter().copied().chain([repair]).collect();
        if !passes(template, samples[0], &repairs, format)
            && samples.iter().all(|letters| passes(template, letters, &more, format))
        {
            repairs = more;
        }
    }
    repairs
}

/// Returns a conversation up to a call, as the template writes it, if it shows calls at all.
pub fn written_call(template: &ChatTemplate) -> Option<String> {
    // DeepSeek V3's template shows calls only beside a null. Others print that, or fail on it.
    [Some(String::new()), None].into_iter().find_map(|content| {
        let tool_calls = vec![call(1, "sample_value")];
        let turn = Message { content, tool_calls, ..Message::new("assistant", "") };
        let (messages, tools) = (vec![Message::new("user", "?"), turn], Some(vec![plain_tool()]));
        let text = template.render(Conversation { messages, tools, ..Default::default() });
        text.ok().filter(|text| text.contains("sample_value"))
    })
}
