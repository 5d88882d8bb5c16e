//! Turns images and PDFs into tiles for an encoder, or into text.
//!
//! Every complaint here is the rest of a sentence that starts with the file.

mod pdf;
mod picture;
mod process;
mod text_layer;
mod tiling;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::process::{READER_COMMAND, read, serve_one};
pub use self::tiling::{Filter, Picture, Tiling};

pub const MAX_FILE_BYTES: usize = 20 << 20;
pub const PDF: &str = "application/pdf";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Wanted {
    Tiles { tiling: Tiling, room: usize },
    Text { room_bytes: usize },
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub file: Bytes,
    pub wanted: Wanted,
}

#[derive(Serialize, Deserialize)]
pub enum Content {
    /// One, or one for each page.
    Pictures(Vec<Picture>),
    Text(String),
}

#[derive(Serialize, Deserialize)]
pub enum Refusal {
    Complaint(String),
    /// It would make so many tiles.
    NoRoom(usize),
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(complaint: T) -> Self {
        Self::Complaint(complaint.into())
    }
}

/// By its first bytes, since names and declared types are often wrong.
pub fn media_type(file: &[u8]) -> Result<&'static str, String> {
    if file.len() > MAX_FILE_BYTES {
        return Err(format!("has more than {} MiB", MAX_FILE_BYTES >> 20));
    }
    let found = picture::media_type(file).or_else(|| pdf::is_pdf(file).then_some(PDF));
    found.ok_or_else(|| "is no PNG, JPEG, WebP, GIF or PDF file".into())
}

fn check_room(tiles: usize, room: usize) -> Result<(), Refusal> {
    if tiles <= room { Ok(()) } else { Err(Refusal::NoRoom(tiles)) }
}

impl Job {
    fn run(self) -> Result<Content, Refusal> {
        match (media_type(&self.file)?, self.wanted) {
            (PDF, Wanted::Text { room_bytes }) => {
                text_layer::of(&pdf::open(&self.file)?, room_bytes).map(Content::Text)
            }
            (PDF, Wanted::Tiles { tiling, room }) => {
                pdf::render(&pdf::open(&self.file)?, tiling, room).map(Content::Pictures)
            }
            (_, Wanted::Text { .. }) => Err("is an image, but this model reads only text".into()),
            (_, Wanted::Tiles { tiling, room }) => {
                Ok(Content::Pictures(vec![picture::read(&self.file, tiling, room)?]))
            }
        }
    }
}
