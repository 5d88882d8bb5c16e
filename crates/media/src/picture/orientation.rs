//! Finds an image's orientation wherever Pillow does, since transformers loads images with it.
//! The `image` crate reads only a 16-bit EXIF value, and only in some of these places.

use std::io::Cursor;

use exif::{In, Tag};
use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};

#[derive(Default)]
struct Metadata {
    exif: Option<Vec<u8>>,
    xmp: Option<Vec<u8>>,
}

/// Reads a PNG's metadata, which may follow its pixels, and may be in text chunks.
fn png_metadata(file: &[u8]) -> Option<Metadata> {
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().ok()?;
    // Damage to the pixels is reported when they are decoded.
    reader.finish().ok();
    let info = reader.info();
    let text = |keyword: &str| {
        let plain = info.uncompressed_latin1_text.iter().find(|it| it.keyword == keyword);
        let packed = info.compressed_latin1_text.iter().find(|it| it.keyword == keyword);
        let unicode = info.utf8_text.iter().find(|it| it.keyword == keyword);
        plain
            .map(|it| it.text.clone())
            .or_else(|| packed?.get_text().ok())
            .or_else(|| unicode?.get_text().ok())
    };
    // ImageMagick writes three lines of heading, and then hexadecimal digits.
    let profile = || {
        let digits: String = text("Raw profile type exif")?.lines().skip(3).collect();
        hex::decode(digits).ok()
    };
    let exif = info.exif_metadata.as_deref().map(Vec::from).or_else(profile);
    Some(Metadata { exif, xmp: text("XML:com.adobe.xmp").map(String::into_bytes) })
}

fn in_exif(block: &[u8]) -> Option<u32> {
    let block = block.strip_prefix(b"Exif\0\0").unwrap_or(block);
    // Cameras often write a broken field, which must not hide the others.
    let exif = exif::Reader::new().continue_on_error(true).read_raw(block.into());
    let exif = exif.or_else(|error| error.distill_partial_result(drop)).ok()?;
    // A width is displayed as a plain number, in whichever numeric type it is stored.
    let value = &exif.get_field(Tag::Orientation, In::PRIMARY)?.value;
    value.display_as(Tag::ImageWidth).to_string().split(',').next()?.parse().ok()
}

fn in_xmp(packet: &[u8]) -> Option<u32> {
    String::from_utf8_lossy(packet).split("tiff:Orientation").skip(1).find_map(|rest| {
        rest.strip_prefix("=\"").or(rest.strip_prefix('>'))?.chars().next()?.to_digit(10)
    })
}

pub(super) fn of(file: &[u8], format: ImageFormat, decoder: &mut impl ImageDecoder) -> Orientation {
    let xmp = decoder.xmp_metadata().ok().flatten();
    let Metadata { exif, xmp } = match format {
        ImageFormat::Png => png_metadata(file).unwrap_or_default(),
        ImageFormat::Jpeg => {
            Metadata { exif: exif::get_exif_attr_from_jpeg(&mut &*file).ok(), xmp }
        }
        ImageFormat::WebP => Metadata { exif: decoder.exif_metadata().ok().flatten(), xmp },
        ImageFormat::Tiff => Metadata { exif: Some(file.into()), xmp },
        _ => Metadata::default(),
    };
    let value = exif.and_then(|it| in_exif(&it)).or_else(|| in_xmp(&xmp?));
    let orientation = value.and_then(|it| Orientation::from_exif(it.try_into().ok()?));
    orientation.unwrap_or(Orientation::NoTransforms)
}
