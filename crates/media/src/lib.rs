//! Turns images and PDFs into tiles for an image encoder, or into text.
//!
//! [`read`] runs a [`Job`] in a child process with limits, and returns the file's [`Content`] or a
//! [`Refusal`]. [`Tiling`] says how images are scaled and cut. Start reading at `job.rs`.
//!
//! Every complaint in this crate is the rest of a sentence that starts with the file.

mod content;
mod format;
mod job;
mod pdf;
mod picture;
mod process;
mod refusal;
mod tiling;

pub use self::content::{Content, Picture};
pub use self::format::media_type;
pub use self::job::Job;
pub use self::process::{READER_COMMAND, read, serve_one};
pub use self::refusal::Refusal;
pub use self::tiling::{Filter, TileRequest, Tiling, plain_preview};

pub const MAX_FILE_BYTES: usize = 20 << 20;
/// The media type of a PDF.
pub const PDF: &str = "application/pdf";
/// The most pages of a PDF or a TIFF.
const MAX_PAGES: usize = 500;
