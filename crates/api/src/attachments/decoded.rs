//! What an attachment puts into a prompt: tiles, a document's text, or a note on why it is missing.

use bytes::Bytes;
use trackyard_generation::Tile;

const MAX_NAME_CHARACTERS: usize = 255;
const MAX_CAUSE_CHARACTERS: usize = 200;

/// What an attachment puts into the prompt.
#[derive(Clone, Default)]
pub struct DecodedFile {
    /// The text that replaces the placeholder of each image or page.
    pub pictures: Vec<String>,
    pub tiles: Vec<Tile>,
    /// A JPEG of each image or page, which the guard must pass. The list is empty without a guard.
    pub previews: Vec<Bytes>,
    pub text: String,
    /// Whether the text only says why the attachment is left out.
    pub is_note: bool,
}

pub fn document_text(name: Option<&str>, text: &str) -> String {
    let name: String = name.unwrap_or("document").chars().take(MAX_NAME_CHARACTERS).collect();
    format!("[{name}]\n{text}")
}

impl DecodedFile {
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
