//! Fills in what a chat template leaves out of tools, calls, results and later instructions.

use serde_json::{Value, json};

use super::template::{ChatTemplate, Conversation, Message};
use crate::calls::CallFormat;

/// What a template does with a sample conversation.
#[derive(Default)]
pub struct Shown {
    tools: bool,
    /// All of it up to a call, if it shows that.
    pub call: Option<String>,
    /// DeepSeek V3's shows calls only then. Others print a null, or fail on it.
    wants_null_content: bool,
    results: bool,
    /// System messages after the first.
    later_instructions: bool,
}

fn sample_call() -> Value {
    let function =
        json!({"name": "sample_function", "arguments": r#"{"sample_key": "sample_value"}"#});
    json!({"id": "call00001", "type": "function", "function": function})
}

fn message(role: &str, content: impl Into<String>) -> Message<'_> {
    Message { role, content: Some(content.into()), ..Message::default() }
}

impl Shown {
    pub fn by(template: &ChatTemplate) -> Self {
        let parameters =
            json!({"type": "object", "properties": {"sample_key": {"type": "string"}}});
        let function = json!({"name": "sample_function", "description": "sample_purpose", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let render = |messages, sought: &str| {
            let text = template.render(Conversation {
                messages,
                tools: Some(&tools),
                ..Default::default()
            });
            text.ok().filter(|text| text.contains(sought))
        };
        let up_to_call = |is_null: bool| {
            let content = (!is_null).then(String::new);
            let call =
                Message { content, tool_calls: vec![sample_call()], ..message("assistant", "") };
            vec![message("user", "?"), call]
        };
        let calls = [false, true].map(|is_null| render(up_to_call(is_null), "sample_value"));
        let wants_null_content = matches!(calls, [None, Some(_)]);
        let (mut whole, mut result) =
            (up_to_call(wants_null_content), message("tool", "sample_result"));
        result.others.insert("tool_call_id", "call00001");
        whole.push(result);
        let instructed = [("system", "a"), ("system", "sample_rule"), ("user", "?")];
        let instructed = instructed.map(|(role, text)| message(role, text)).into();
        Self {
            later_instructions: render(instructed, "sample_rule").is_some(),
            tools: render(vec![message("user", "?")], "sample_purpose").is_some(),
            call: calls.into_iter().flatten().next(),
            wants_null_content,
            results: render(whole, "sample_result").is_some(),
        }
    }

    pub fn fill_in(&self, format: Option<&CallFormat>, conversation: &mut Conversation) {
        let messages = &mut conversation.messages;
        for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
            message.content.take_if(|text| text.is_empty() && self.wants_null_content);
            if let Some(format) = format.filter(|_| self.call.is_none()) {
                let calls = format.write(&std::mem::take(&mut message.tool_calls));
                message.content.get_or_insert_default().push_str(&calls);
            }
        }
        if !self.later_instructions {
            keep_one_instruction(messages);
        }
        if !self.results {
            results_as_user(messages);
        }
        if let Some((tools, format)) = conversation.tools.zip(format).filter(|_| !self.tools) {
            let lesson = lesson(tools, format);
            // Some templates take no system message.
            if let Some(first) = messages.first_mut() {
                let text = first.content.take().unwrap_or_default();
                let parts = if first.role == "user" { [lesson, text] } else { [text, lesson] };
                first.content = Some(parts.join("\n\n"));
            }
        }
    }
}

/// Joins the messages in a row whose role is one of these.
fn join_runs(messages: &mut Vec<Message>, roles: &[&str]) {
    messages.dedup_by(|next, first| {
        let are_joined = roles.contains(&first.role) && roles.contains(&next.role);
        if let Some(more) = next.content.as_ref().filter(|_| are_joined) {
            first.content.get_or_insert_default().extend(["\n", more]);
        }
        are_joined
    });
}

fn keep_one_instruction(messages: &mut Vec<Message>) {
    const ROLES: [&str; 2] = ["system", "developer"];
    join_runs(messages, &ROLES);
    let later = messages.iter_mut().skip(1).filter(|message| ROLES.contains(&message.role));
    later.for_each(|message| message.role = "user");
}

/// One turn for all of a turn's results, since some templates insist that roles alternate.
fn results_as_user(messages: &mut Vec<Message>) {
    join_runs(messages, &["tool"]);
    for result in messages.iter_mut().filter(|message| message.role == "tool") {
        let text = result.content.take().unwrap_or_default();
        *result = message("user", format!("<tool_response>\n{text}\n</tool_response>"));
    }
}

fn lesson(tools: &Value, format: &CallFormat) -> String {
    let functions =
        tools.as_array().into_iter().flatten().map(|tool| format!("{}\n", tool["function"]));
    let example = json!({"function": {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}});
    format!(
        "You can call these functions:\n{}To call one, write this and wait for its result:\n{}",
        functions.collect::<String>(),
        format.write(&[example]),
    )
}
