//! The pictures and the text that a file is decoded to.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What a file has been decoded to.
#[derive(Default, Serialize, Deserialize)]
pub struct Content {
    /// The file's image, or an image of each page.
    pub pictures: Vec<Picture>,
    /// A PDF's text layer or, beside its pictures, the form fields that those do not show.
    pub text: String,
}

/// One image or page, as tiles of RGB bytes.
#[derive(Serialize, Deserialize)]
pub struct Picture {
    /// The number of columns of the tiles, which come row by row. The last tile is in no row, and
    /// has the whole image.
    pub columns: usize,
    pub tiles: Vec<Bytes>,
    /// The pixels that the tiles were cut from, as one JPEG file that a guard can be shown.
    pub preview: Option<Bytes>,
}
