//! Decodes a JPEG strictly. The `image` crate would fill what is damaged or missing with grey.

use image::{DynamicImage, GrayImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::tiling::Size;

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

/// Reads the headers, and leaves the decoder set to give the colour space that `colours` chooses.
fn open(
    file: &[u8],
    colours: fn(ColorSpace) -> ColorSpace,
) -> Result<(Decoder<'_>, Size), DecodeErrors> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    // Only the scans are read strictly, since stray bytes between headers cost no pixel.
    let mut decoder =
        JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
    decoder.decode_headers()?;
    let colours = colours(decoder.input_colorspace().unwrap_or(ColorSpace::RGB));
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(colours));
    let (width, height) = decoder.dimensions().unwrap_or_default();
    Ok((decoder, Size { width: width as u32, height: height as u32 }))
}

pub(super) fn decode(file: &[u8]) -> Result<DynamicImage, DecodeErrors> {
    let grey_or_rgb = |stored| if stored == ColorSpace::Luma { stored } else { ColorSpace::RGB };
    let (mut decoder, Size { width, height }) = open(file, grey_or_rgb)?;
    let pixels = decoder.decode()?;
    let image = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => GrayImage::from_raw(width, height, pixels).map(Into::into),
        _ => RgbImage::from_raw(width, height, pixels).map(Into::into),
    };
    image.ok_or(DecodeErrors::FormatStatic("pixels are missing"))
}

/// Checks a JPEG within a PDF. Some scanners write a height that they do not know yet into the
/// JPEG and the true one into the PDF, and the scans of such a file cannot be checked.
pub(crate) fn is_whole(file: &[u8], true_height: u32) -> bool {
    open(file, |stored| stored)
        .is_ok_and(|(mut decoder, size)| size.height > true_height || decoder.decode().is_ok())
}
