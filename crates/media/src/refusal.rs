//! The reasons why a file is refused.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// The reason why a file gives no content.
#[derive(Serialize, Deserialize)]
pub enum Refusal {
    /// The file cannot be read. The text is the rest of a sentence that starts with the file.
    Complaint(String),
    /// Text was wanted of an image or a scan. The complaint says which the file is.
    NoText(String),
    /// The file would make this many tiles, which is more than the job allows.
    TooManyTiles(usize),
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(complaint: T) -> Self {
        Self::Complaint(complaint.into())
    }
}

pub(crate) fn check_text_size(text: &str, max_text_bytes: usize) -> Result<(), Refusal> {
    let complaint =
        || format!("has more text than the {max_text_bytes} bytes that are left").into();
    if text.len() <= max_text_bytes { Ok(()) } else { Err(complaint()) }
}

pub(crate) fn damaged_image(cause: impl Display) -> Refusal {
    format!("is a damaged image: {}", cause.to_string().trim_end()).into()
}

pub(crate) fn unsupported_image(cause: impl Display) -> Refusal {
    format!("is an image of a kind that this server cannot read; send it as PNG: {cause}").into()
}
