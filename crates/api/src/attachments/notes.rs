//! What an attachment puts into a prompt: tiles, a document's text, or a note on why it is missing.

use super::Reading;

const MAX_NAME_CHARACTERS: usize = 255;
const MAX_CAUSE_CHARACTERS: usize = 200;

pub fn document_text(name: Option<&str>, text: &str) -> String {
    let name: String = name.unwrap_or("document").chars().take(MAX_NAME_CHARACTERS).collect();
    format!("[{name}]\n{text}")
}

impl Reading {
    /// Creates a note that tells the model why it cannot see an attachment. A refusal would fail
    /// every later turn of the conversation too. `complaint` reads as the end of a sentence about
    /// the attachment.
    pub fn note(complaint: &str) -> Self {
        let cause: String = complaint.chars().take(MAX_CAUSE_CHARACTERS).collect();
        Self {
            text: format!("[An attachment is left out here: it {cause}.]"),
            is_note: true,
            ..Self::default()
        }
    }
}
