//! One choice as a list of blocks, each of reasoning, text or a call, as agents' APIs have it.

use crate::calls::CallHeader;
use crate::output::{Delta, End};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: Kind,
    /// The block's text, which for a call is its arguments.
    pub text: String,
}

/// A change to the block with the given index.
pub enum Change {
    Opened(usize),
    Grown(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    pub end: Option<End>,
}

impl Blocks {
    fn close(&self, changes: &mut Vec<Change>) {
        changes.extend(self.all.len().checked_sub(1).map(Change::Closed));
    }

    /// Adds text to a block of `kind`. Without a kind, the text continues the last block.
    fn write(&mut self, kind: Option<Kind>, text: String, changes: &mut Vec<Change>) {
        if let Some(kind) =
            kind.filter(|kind| self.all.last().is_none_or(|last| last.kind != *kind))
        {
            self.close(changes);
            changes.push(Change::Opened(self.all.len()));
            self.all.push(Block { kind, text: String::new() });
        }
        if let Some(last) = self.all.last_mut().filter(|_| !text.is_empty()) {
            last.text.push_str(&text);
            changes.push(Change::Grown(self.all.len() - 1, text));
        }
    }

    pub fn push(&mut self, delta: Delta) -> Vec<Change> {
        let mut changes = Vec::new();
        let texts = [(Kind::Reasoning, delta.reasoning), (Kind::Text, delta.text)];
        for (kind, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            self.write(Some(kind), text, &mut changes);
        }
        for call in delta.calls {
            let kind = call.header.map(|CallHeader { id, name }| Kind::Call { id, name });
            self.write(kind, call.arguments, &mut changes);
        }
        self.end = delta.end.inspect(|_| self.close(&mut changes));
        changes
    }
}
