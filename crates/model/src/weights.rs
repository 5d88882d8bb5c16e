//! What `--weights` and `compress --format` choose: a format for each kind of tensor.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use trackyard_kernels::WeightFormat;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Weights {
    Bf16,
    #[default]
    Q8,
    Q4,
    /// This is `Q4` with finer layouts and fewer bits for dense matrices, as `mix.rs` has them.
    #[serde(rename = "q4_mix")]
    Q4Mix,
    Astc,
    Palette,
    /// Quantized tensors keep the values that the checkpoint has, and the others become q8.
    Stored,
}

impl Weights {
    /// The choices with one format for all experts that any checkpoint can be quantized to as it loads.
    pub const PLAIN: [Self; 3] = [Self::Bf16, Self::Q8, Self::Q4];

    /// Returns whether only `compress` can make these weights.
    pub fn needs_compression(self) -> bool {
        matches!(self, Self::Astc | Self::Palette)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Q4Mix => "q4_mix",
            Self::Palette => "palette",
            Self::Stored => "stored",
            _ => self.feed_forward().name(),
        }
    }

    /// Returns the format of routed experts and dense feed-forward layers. With palettes, a
    /// compressed checkpoint then gives each of them its own bit width.
    pub fn feed_forward(self) -> WeightFormat {
        match self {
            Self::Bf16 => WeightFormat::Bf16,
            Self::Q8 | Self::Stored => WeightFormat::Q8,
            Self::Q4 | Self::Q4Mix => WeightFormat::Q4,
            Self::Astc => WeightFormat::Astc,
            Self::Palette => WeightFormat::Palette3,
        }
    }

    /// Returns the format of the matrices that every token passes through. They are a small part of
    /// a model's memory, but with few bits they would cause a large part of its error.
    pub(crate) fn sensitive(self) -> WeightFormat {
        if self == Self::Bf16 { WeightFormat::Bf16 } else { WeightFormat::Q8 }
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all =
            Self::PLAIN.into_iter().chain([Self::Q4Mix, Self::Astc, Self::Palette, Self::Stored]);
        all.find(|weights| weights.name() == name).ok_or_else(|| {
            format!(
                "unknown weight format {name:?}: use bf16, q8, q4, q4_mix, astc, palette or stored"
            )
        })
    }
}
