//! Decodes image files as a viewer would show them.

pub(crate) mod jpeg;
mod orientation;
mod tiff_pages;

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage, RgbaImage,
};

use crate::refusal::{damaged_image, unsupported_image};
use crate::tiling::Size;
use crate::{Picture, Refusal, TileRequest};

/// The limit on an image's pixels, which admits a phone's photo of 108 megapixels.
const MAX_PIXELS: u64 = 1 << 27;
/// The limit on an image's edge, which is JPEG's own. A scaled copy of anything longer and thinner
/// could be far larger than it.
const MAX_EDGE: u32 = 65_535;

fn refusal(cause: ImageError) -> Refusal {
    match cause {
        ImageError::Unsupported(_) | ImageError::Limits(_) => unsupported_image(cause),
        _ => damaged_image(cause),
    }
}

fn checked(size: Size) -> Result<Size, Refusal> {
    let Size { width, height } = size;
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_EDGE {
        let limits = format!("1 to {MAX_PIXELS}, with at most {MAX_EDGE} on a side");
        return Err(format!("has {width}×{height} pixels, but may have {limits}").into());
    }
    Ok(size)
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

fn decoder(file: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, Refusal> {
    ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(refusal)
}

fn picture(file: &[u8], format: ImageFormat, request: TileRequest) -> Result<Picture, Refusal> {
    let mut decoder = decoder(file, format)?;
    let orientation = orientation::of(file, format, &mut decoder);
    let image = match format {
        ImageFormat::Jpeg => jpeg::decode(file).map_err(damaged_image)?,
        _ => DynamicImage::from_decoder(decoder).map_err(refusal)?,
    };
    let mut image = DynamicImage::from(on_white(image));
    image.apply_orientation(orientation);
    let size = Size { width: image.width(), height: image.height() };
    request.cut(image.into_rgb8(), size)
}

/// Reads each page of a TIFF, and the first frame of an animation.
pub(crate) fn read(
    file: &[u8],
    format: ImageFormat,
    request: TileRequest,
) -> Result<Vec<Picture>, Refusal> {
    if format != ImageFormat::Tiff {
        request.check_tile_count([checked(decoder(file, format)?.dimensions().into())?])?;
        return Ok(vec![picture(file, format, request)?]);
    }
    let pages = tiff_pages::list(file)?;
    let sizes = pages.iter().map(|page| checked(page.size));
    request.check_tile_count(sizes.collect::<Result<Vec<_>, _>>()?)?;
    pages.iter().map(|page| picture(&page.as_file(file), format, request)).collect()
}

/// Reads a HEIC file's primary image, which the library turns and crops as the file says.
pub(crate) fn heic(file: &[u8], request: TileRequest) -> Result<Vec<Picture>, Refusal> {
    let options = heifer::Options { max_threads: 1, max_pixels: MAX_PIXELS };
    let image = heifer::decode_rgba8(file, &options).map_err(|cause| match cause {
        heifer::Error::Unsupported(_) => unsupported_image(format!("HEIC: {cause}")),
        _ => damaged_image(cause),
    })?;
    let size = checked(Size { width: image.width, height: image.height })?;
    request.check_tile_count([size])?;
    let image = RgbaImage::from_raw(size.width, size.height, image.data);
    let image = image.ok_or_else(|| damaged_image("pixels are missing"))?;
    Ok(vec![request.cut(on_white(image.into()), size)?])
}
