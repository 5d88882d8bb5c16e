//! Turns any conversation into a prompt, with a chat template and the repairs that it needs.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::probes::needed_repairs;
use super::repairs::{Repair, sort_results};
use super::template::{ChatTemplate, Conversation, Message};
use crate::calls::{CallFormat, UNKNOWN};

pub struct ChatRenderer {
    pub template: ChatTemplate,
    format: &'static CallFormat,
    repairs: BTreeSet<Repair>,
}

impl ChatRenderer {
    /// Finds the repairs that a template needs. `format` is `None` if the template writes calls in
    /// a way that is not known.
    pub fn new(template: ChatTemplate, format: Option<&'static CallFormat>) -> Self {
        let format = format.unwrap_or(&UNKNOWN);
        Self { repairs: needed_repairs(&template, format), template, format }
    }

    pub fn render(&self, mut conversation: Conversation) -> Result<String, minijinja::Error> {
        sort_results(&mut conversation.messages);
        self.repairs.iter().for_each(|repair| repair.apply(&mut conversation, self.format));
        self.rename_calls(&mut conversation.messages);
        self.template.render(conversation)
    }

    /// Gives calls and their results ids of the form that the model knows.
    fn rename_calls(&self, messages: &mut [Message]) {
        let (mut renamed, mut number) = (HashMap::new(), 0);
        for message in messages {
            for call in &mut message.tool_calls {
                let [id, name] = [&call["id"], &call["function"]["name"]]
                    .map(|it| it.as_str().unwrap_or_default());
                if let Some(own) = self.format.own_id(id, Some((name, number))) {
                    renamed.insert(id.to_owned(), own.clone());
                    call["id"] = Value::from(own);
                }
                number += 1;
            }
            let id = message.extra_fields.get("tool_call_id");
            let id =
                id.and_then(|id| renamed.get(id).cloned().or_else(|| self.format.own_id(id, None)));
            message.extra_fields.extend(id.map(|id| ("tool_call_id", id)));
        }
    }
}
