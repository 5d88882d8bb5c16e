//! Tells a file's format by its first bytes.

use image::ImageFormat;

use crate::{MAX_FILE_BYTES, PDF, pdf};

const READ: &str = "PNG, JPEG, WebP, GIF, TIFF, BMP, HEIC or PDF file";
/// The bytes that are searched for brands, of which writers list only a handful.
const MAX_BRAND_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    /// A format of the `image` crate.
    Image(ImageFormat),
    Heic,
    Pdf,
}

/// Returns whether the file is an ISO media file, as HEIC and AVIF are, that lists one of the
/// brands.
fn has_brand(file: &[u8], brands: [&[u8; 4]; 2]) -> bool {
    let (words, _) = file[..file.len().min(MAX_BRAND_BYTES)].as_chunks::<4>();
    let [box_bytes, [b'f', b't', b'y', b'p'], ..] = words else { return false };
    let listed = words.iter().take(u32::from_be_bytes(*box_bytes) as usize / 4);
    listed.skip(2).any(|word| brands.contains(&word))
}

impl Format {
    pub fn of(file: &[u8]) -> Result<Self, String> {
        match image::guess_format(file) {
            _ if file.len() > MAX_FILE_BYTES => {
                Err(format!("has more than {} MiB", MAX_FILE_BYTES >> 20))
            }
            Ok(format) if format.reading_enabled() => Ok(Self::Image(format)),
            _ if has_brand(file, [b"avif", b"avis"]) => {
                Err(format!("is an AVIF image, which this server cannot read; send a {READ}"))
            }
            _ if has_brand(file, [b"heic", b"heix"]) => Ok(Self::Heic),
            _ if pdf::is_pdf(file) => Ok(Self::Pdf),
            _ => Err(format!("is no {READ}")),
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Image(format) => format.to_mime_type(),
            Self::Heic => "image/heic",
            Self::Pdf => PDF,
        }
    }
}

/// Tells a file's type by its first bytes, since names and declared types are often wrong.
pub fn media_type(file: &[u8]) -> Result<&'static str, String> {
    Format::of(file).map(Format::media_type)
}
