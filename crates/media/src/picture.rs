//! Image files, as a viewer would show them.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};

use crate::{Picture, Refusal, Tiling, check_room};

const MAX_PIXELS: u64 = 1 << 26;
/// JPEG's own limit. A scaled copy of anything longer and thinner could be far larger than it.
const MAX_EDGE: u32 = 65_535;

pub(crate) fn media_type(file: &[u8]) -> Option<&'static str> {
    image::guess_format(file).ok().filter(ImageFormat::reading_enabled).map(|it| it.to_mime_type())
}

/// The decoder would fill the rest in with grey.
fn is_cut_off_jpeg(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let Some(mut rest) = file.strip_prefix(&[0xff, 0xd8]) else { return false };
    // Segments may hold a thumbnail, with an end of its own.
    while let &[0xff, kind @ ..=0xfe, high, low, ..] = rest
        && kind != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == END)
}

fn on_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u16::from);
        [red, green, blue].map(|it| 255 - (((255 - it) * alpha + 127) / 255) as u8).into()
    })
}

/// Of an animation, the first frame.
pub(crate) fn read(file: &[u8], tiling: Tiling, room: usize) -> Result<Picture, Refusal> {
    let damaged = |cause: ImageError| format!("is a damaged image: {cause}");
    let format = image::guess_format(file).map_err(damaged)?;
    let reader = ImageReader::with_format(Cursor::new(file), format);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_EDGE {
        let limits = format!("1 to {MAX_PIXELS}, with at most {MAX_EDGE} on a side");
        return Err(format!("has {width}×{height} pixels, but may have {limits}").into());
    }
    check_room(tiling.count((width, height)), room)?;
    if is_cut_off_jpeg(file) {
        return Err("is a damaged image: it is cut off".into());
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image =
        DynamicImage::from(on_white(DynamicImage::from_decoder(decoder).map_err(damaged)?));
    image.apply_orientation(orientation);
    let image = image.into_rgb8();
    let size = image.dimensions();
    tiling.cut(image, size)
}
