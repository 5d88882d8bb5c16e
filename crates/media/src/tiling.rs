//! Scales an image and cuts it into tiles, to the pixel as Idefics3's processor does.

use bytes::Bytes;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::codecs::jpeg::JpegEncoder;
use image::{ExtendedColorType, RgbImage};
use serde::{Deserialize, Serialize};

use crate::Refusal;

/// The limit that Idefics3's processor puts on a scaled image's edge.
const MAX_EDGE: u32 = 4096;
/// A JPEG of this quality keeps small print legible.
const PREVIEW_QUALITY: u8 = 90;

/// The size of an image, in pixels.
pub(crate) type Size = (u32, u32);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tiling {
    /// The length of a tile's side, in pixels.
    pub side: u32,
    /// The length that every image's longer edge is first scaled to, up or down.
    pub longest_edge: Option<u32>,
    /// Whether an image is cut into tiles, besides the one tile that shows all of it.
    pub splits: bool,
    pub filter: Filter,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TileRequest {
    pub tiling: Tiling,
    /// The most tiles that the file may make.
    pub room: usize,
    pub with_previews: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Picture {
    /// The number of columns of the tiles, which come row by row. The last tile is in no row, and
    /// has the whole image.
    pub columns: usize,
    pub tiles: Vec<Bytes>,
    /// The pixels that the tiles were cut from, as one JPEG file that a guard can be shown.
    pub preview: Option<Bytes>,
}

fn preview(image: &RgbImage) -> Result<Bytes, String> {
    let mut file = Vec::new();
    JpegEncoder::new_with_quality(&mut file, PREVIEW_QUALITY)
        .encode(image, image.width(), image.height(), ExtendedColorType::Rgb8)
        .map_err(|cause| format!("cannot be shown to the guard: {cause}"))?;
    Ok(file.into())
}

/// Returns the preview of a small image of one colour.
pub fn plain_preview(colour: [u8; 3]) -> Result<Bytes, String> {
    preview(&RgbImage::from_pixel(224, 224, colour.into()))
}

/// Gives the longer edge a new length, and the shorter what `round` makes of its share.
fn with_longest((width, height): Size, edge: u32, round: impl Fn(u32) -> u32) -> Size {
    let ratio = f64::from(width) / f64::from(height);
    match width >= height {
        true => (edge, round((f64::from(edge) / ratio) as u32).max(1)),
        false => (round((f64::from(edge) * ratio) as u32).max(1), edge),
    }
}

impl Tiling {
    pub(crate) fn scaled(self, size: Size) -> Size {
        let Some(edge) = self.longest_edge else { return size };
        let size = with_longest(size, edge, |other| other.next_multiple_of(2));
        if edge > MAX_EDGE { with_longest(size, MAX_EDGE, |other| other) } else { size }
    }

    /// Returns the scaled size, stretched to a whole number of tiles.
    fn stretched(self, size: Size) -> Size {
        let (scaled, whole) = (self.scaled(size), |it: u32| it.max(1).next_multiple_of(self.side));
        match self.splits {
            true => with_longest(scaled, whole(scaled.0.max(scaled.1)), whole),
            false => (self.side, self.side),
        }
    }

    fn count(self, size: Size) -> usize {
        let (width, height) = self.stretched(size);
        let parts = (width / self.side) as usize * (height / self.side) as usize;
        parts + usize::from(parts > 1)
    }

    /// Scales across and then down, as Pillow does. The library alone would round in the other
    /// order.
    fn resize(self, image: RgbImage, (width, height): Size) -> Result<RgbImage, String> {
        let filter = match self.filter {
            Filter::Lanczos => FilterType::Lanczos3,
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let pass = |from: RgbImage, (width, height): Size| {
            if from.dimensions() == (width, height) {
                return Ok(from);
            }
            let mut to = RgbImage::new(width, height);
            let source = TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from)?;
            let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut to)?;
            Resizer::new().resize_typed(&source, &mut target, &options)?;
            Ok::<_, Box<dyn std::error::Error>>(to)
        };
        let sizes = [(width, image.height()), (width, height)];
        sizes.into_iter().try_fold(image, pass).map_err(|it| format!("cannot be scaled: {it}"))
    }
}

impl TileRequest {
    pub(crate) fn check_room(self, sizes: impl IntoIterator<Item = Size>) -> Result<(), Refusal> {
        let tiles = sizes.into_iter().map(|size| self.tiling.count(size)).sum();
        if tiles <= self.room { Ok(()) } else { Err(Refusal::NoRoom(tiles)) }
    }

    /// Cuts an image into tiles. `size` is that of the original, of which `image` may be a scaled
    /// copy.
    pub(crate) fn cut(self, image: RgbImage, size: Size) -> Result<Picture, Refusal> {
        let tiling = self.tiling;
        let image = tiling.resize(image, tiling.scaled(size))?;
        let image = tiling.resize(image, tiling.stretched(size))?;
        let preview = self.with_previews.then(|| preview(&image)).transpose()?;
        let (side, columns) = (tiling.side as usize, (image.width() / tiling.side) as usize);
        let mut tiles = Vec::new();
        if tiling.count(size) > 1 {
            for band in image.chunks(3 * side * side * columns) {
                let lines = |column| band.chunks(3 * side).skip(column).step_by(columns);
                let tile = |column| lines(column).collect::<Vec<_>>().concat().into();
                tiles.extend((0..columns).map(tile));
            }
        }
        tiles.push(tiling.resize(image, (tiling.side, tiling.side))?.into_raw().into());
        Ok(Picture { columns, tiles, preview })
    }
}
