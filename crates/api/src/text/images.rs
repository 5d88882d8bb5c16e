//! How a checkpoint's processor tiles images, and writes them into a prompt.

use serde::Deserialize;
use serde_json::Value;
use trackyard_media::{Filter, Picture, Tiling};

/// What the front end must know of a model's image encoder.
#[derive(Clone, Copy)]
pub struct EncoderShape {
    pub placeholder: u32,
    pub tile_pixels: usize,
    pub tile_tokens: usize,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: u32,
}

#[derive(Deserialize)]
#[serde(default)]
struct Settings {
    do_resize: bool,
    size: Edge,
    resample: u8,
    do_image_splitting: bool,
    max_image_size: Edge,
    do_rescale: bool,
    rescale_factor: f32,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

/// The defaults are those of transformers.
impl Default for Settings {
    fn default() -> Self {
        Self {
            do_resize: true,
            size: Edge { longest_edge: 4 * 364 },
            resample: 1,
            do_image_splitting: true,
            max_image_size: Edge { longest_edge: 364 },
            do_rescale: true,
            rescale_factor: 1.0 / 255.0,
            do_normalize: true,
            image_mean: [0.5; 3],
            image_std: [0.5; 3],
        }
    }
}

pub struct ImageProcessor {
    pub shape: EncoderShape,
    /// The image placeholder token, as the tokenizer spells it.
    pub placeholder: String,
    pub tiling: Tiling,
    /// The scale and the offset that turn a byte of each colour into the encoder's input.
    pub levels: [(f32, f32); 3],
}

impl ImageProcessor {
    pub fn new(settings: Value, shape: EncoderShape, placeholder: String) -> Result<Self, String> {
        let settings = Settings::deserialize(settings).map_err(|cause| cause.to_string())?;
        let side = settings.max_image_size.longest_edge;
        if side as usize != shape.tile_pixels {
            let pixels = shape.tile_pixels;
            return Err(format!("max_image_size is {side}, but the encoder takes {pixels}"));
        }
        let filter = match settings.resample {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => return Err(format!("resample is {other}, which is not supported")),
        };
        let longest_edge = settings.do_resize.then_some(settings.size.longest_edge.max(1));
        let factor = if settings.do_rescale { settings.rescale_factor } else { 1.0 };
        let levels = std::array::from_fn(|colour| {
            let (mean, spread) = (settings.image_mean[colour], settings.image_std[colour]);
            if settings.do_normalize { (factor / spread, -mean / spread) } else { (factor, 0.0) }
        });
        let tiling = Tiling { side, longest_edge, splits: settings.do_image_splitting, filter };
        Ok(Self { shape, placeholder, tiling, levels })
    }

    pub fn tile_bytes(&self) -> usize {
        3 * self.shape.tile_pixels.pow(2)
    }

    /// Returns the text that stands for `picture` in a prompt.
    pub fn text_for(&self, picture: &Picture) -> String {
        const EDGE: &str = "<fake_token_around_image>";
        let tokens = self.placeholder.repeat(self.shape.tile_tokens);
        let parts = picture.tiles.len() - 1;
        let mut text = String::new();
        for row in 1..=parts / picture.columns {
            let tile = |column| format!("{EDGE}<row_{row}_col_{column}>{tokens}");
            text.extend((1..=picture.columns).map(tile).chain(["\n".into()]));
        }
        format!("{text}{}{EDGE}<global-img>{tokens}{EDGE}", if parts > 0 { "\n" } else { "" })
    }
}
