//! Turns images and PDFs into tiles for an encoder, or into text.
//!
//! Every complaint here is the rest of a sentence that starts with the file.

mod format;
mod pdf;
mod picture;
mod process;
mod tiling;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::format::Format;
pub use self::process::{READER_COMMAND, read, serve_one};
pub use self::tiling::{Filter, Picture, TileRequest, Tiling, plain_preview};

pub const MAX_FILE_BYTES: usize = 20 << 20;
pub const PDF: &str = "application/pdf";
const MAX_PAGES: usize = 500;

/// A file to decode, and what is wanted of it.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub file: Bytes,
    /// How to tile the file's images, or `None` if only text is wanted.
    pub tiles: Option<TileRequest>,
    /// The most text that the file may give.
    pub room_bytes: usize,
}

/// What a file has been decoded to.
#[derive(Default, Serialize, Deserialize)]
pub struct Content {
    /// The file's image, or an image of each page.
    pub pictures: Vec<Picture>,
    /// A PDF's text layer or, beside its pictures, the form fields that those do not show.
    pub text: String,
}

/// The reason why a file gives no content.
#[derive(Serialize, Deserialize)]
pub enum Refusal {
    /// The file cannot be read. The text is the rest of a sentence that starts with the file.
    Complaint(String),
    /// Text was wanted of an image or a scan. The complaint says which the file is.
    NoText(String),
    /// The file would make this many tiles, which is more than the job allows.
    NoRoom(usize),
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(complaint: T) -> Self {
        Self::Complaint(complaint.into())
    }
}

/// Tells a file's type by its first bytes, since names and declared types are often wrong.
pub fn media_type(file: &[u8]) -> Result<&'static str, String> {
    Format::of(file).map(Format::media_type)
}

fn check_text_room(text: &str, room_bytes: usize) -> Result<(), Refusal> {
    let complaint = || format!("has more text than the {room_bytes} bytes that are left").into();
    if text.len() <= room_bytes { Ok(()) } else { Err(complaint()) }
}

impl Job {
    fn run(self) -> Result<Content, Refusal> {
        let (file, mut content) = (&self.file, Content::default());
        match (Format::of(file)?, self.tiles) {
            (Format::Pdf, None) => content.text = pdf::text(&pdf::open(file)?, self.room_bytes)?,
            (Format::Pdf, Some(request)) => content = pdf::render(&pdf::open(file)?, request)?,
            (_, None) => return Err(Refusal::NoText("is an image".into())),
            (Format::Heic, Some(request)) => content.pictures = picture::heic(file, request)?,
            (Format::Image(format), Some(request)) => {
                content.pictures = picture::read(file, format, request)?;
            }
        }
        check_text_room(&content.text, self.room_bytes)?;
        Ok(content)
    }
}
