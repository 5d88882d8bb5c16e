//! Turns any conversation into a prompt, with a chat template and the repairs that it needs.

use std::collections::BTreeSet;

use serde_json::Value;

use super::probes::needed_repairs;
use super::repairs::{Repair, sort_results};
use super::template::{ChatTemplate, Conversation};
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
        for message in &mut conversation.messages {
            for call in &mut message.tool_calls {
                let id = self.format.own_id(call["id"].as_str().unwrap_or_default());
                id.into_iter().for_each(|id| call["id"] = Value::from(id));
            }
            let id = message.extra_fields.get("tool_call_id").and_then(|id| self.format.own_id(id));
            message.extra_fields.extend(id.map(|id| ("tool_call_id", id)));
        }
        self.template.render(conversation)
    }
}
