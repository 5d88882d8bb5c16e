//! Scales an image and cuts it into tiles, to the pixel as Idefics3's processor does.

use bytes::Bytes;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::codecs::jpeg::JpegEncoder;
use image::{ExtendedColorType, RgbImage};
use serde::{Deserialize, Serialize};

use crate::content::Picture;
use crate::refusal::Refusal;

/// The limit that Idefics3's processor puts on a scaled image's edge.
const MAX_EDGE: u32 = 4096;
/// A JPEG of this quality keeps small print legible.
const PREVIEW_QUALITY: u8 = 90;

/// The size of an image, in pixels.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub width: u32,
    pub height: u32,
}

/// Converts the `dimensions()` of the image libraries, which give the width first.
impl From<(u32, u32)> for Size {
    fn from(dimensions: (u32, u32)) -> Self {
        Self { width: dimensions.0, height: dimensions.1 }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

/// How a model's image processor scales an image and cuts it into tiles.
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
    pub max_tiles: usize,
    pub with_previews: bool,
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
fn with_longest(size: Size, edge: u32, round: impl Fn(u32) -> u32) -> Size {
    let Size { width, height } = size;
    let ratio = f64::from(width) / f64::from(height);
    match width >= height {
        true => Size { width: edge, height: round((f64::from(edge) / ratio) as u32).max(1) },
        false => Size { width: round((f64::from(edge) * ratio) as u32).max(1), height: edge },
    }
}

impl Tiling {
    fn tile_size(self) -> Size {
        Size { width: self.side, height: self.side }
    }

    pub(crate) fn scaled(self, size: Size) -> Size {
        let Some(edge) = self.longest_edge else { return size };
        let size = with_longest(size, edge, |other| other.next_multiple_of(2));
        if edge > MAX_EDGE { with_longest(size, MAX_EDGE, |other| other) } else { size }
    }

    /// Returns the scaled size, stretched to a whole number of tiles.
    fn stretched(self, size: Size) -> Size {
        let scaled = self.scaled(size);
        let whole = |it: u32| it.max(1).next_multiple_of(self.side);
        match self.splits {
            true => with_longest(scaled, whole(scaled.width.max(scaled.height)), whole),
            false => self.tile_size(),
        }
    }

    fn count(self, size: Size) -> usize {
        let Size { width, height } = self.stretched(size);
        let parts = (width / self.side) as usize * (height / self.side) as usize;
        parts + usize::from(parts > 1)
    }

    /// Scales across and then down, as Pillow does. The library alone would round in the other
    /// order.
    fn resize(self, image: RgbImage, size: Size) -> Result<RgbImage, String> {
        let filter = match self.filter {
            Filter::Lanczos => FilterType::Lanczos3,
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let pass = |from: RgbImage, Size { width, height }| {
            if from.dimensions() == (width, height) {
                return Ok(from);
            }
            let mut to = RgbImage::new(width, height);
            let source = TypedImageRef::<U8x3>::from_buffer(from.width(), from.height(), &from)?;
            let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut to)?;
            Resizer::new().resize_typed(&source, &mut target, &options)?;
            Ok::<_, Box<dyn std::error::Error>>(to)
        };
        let sizes = [Size { height: image.height(), ..size }, size];
        sizes.into_iter().try_fold(image, pass).map_err(|it| format!("cannot be scaled: {it}"))
    }
}

impl TileRequest {
    pub(crate) fn check_tile_count(
        self,
        sizes: impl IntoIterator<Item = Size>,
    ) -> Result<(), Refusal> {
        let tiles = sizes.into_iter().map(|size| self.tiling.count(size)).sum();
        if tiles <= self.max_tiles { Ok(()) } else { Err(Refusal::TooManyTiles(tiles)) }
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
        tiles.push(tiling.resize(image, tiling.tile_size())?.into_raw().into());
        Ok(Picture { columns, tiles, preview })
    }
}
