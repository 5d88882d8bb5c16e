//! Decodes one file, by its format.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::content::Content;
use crate::format::Format;
use crate::refusal::{Refusal, check_text_size};
use crate::tiling::TileRequest;
use crate::{pdf, picture};

/// A file to decode, and what is wanted of it.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub file: Bytes,
    /// How to tile the file's images, or `None` if only text is wanted.
    pub tiles: Option<TileRequest>,
    /// The most text that the file may give.
    pub max_text_bytes: usize,
}

impl Job {
    pub(crate) fn run(self) -> Result<Content, Refusal> {
        let (file, mut content) = (&self.file, Content::default());
        match (Format::of(file)?, self.tiles) {
            (Format::Pdf, None) => {
                content.text = pdf::text(&pdf::open(file)?, self.max_text_bytes)?
            }
            (Format::Pdf, Some(request)) => content = pdf::render(&pdf::open(file)?, request)?,
            (_, None) => return Err(Refusal::NoText("is an image".into())),
            (Format::Heic, Some(request)) => content.pictures = picture::heic(file, request)?,
            (Format::Image(format), Some(request)) => {
                content.pictures = picture::read(file, format, request)?;
            }
        }
        check_text_size(&content.text, self.max_text_bytes)?;
        Ok(content)
    }
}
