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
    Astc,
    Palette,
}

impl Weights {
    /// Those that any checkpoint can be rounded to as it loads.
    pub const AT_LOAD: [Self; 3] = [Self::Bf16, Self::Q8, Self::Q4];

    pub fn name(self) -> &'static str {
        if self == Self::Palette { "palette" } else { self.feed_forward().name() }
    }

    /// Of routed experts and dense feed-forward layers. A checkpoint gives each its palette's width.
    pub fn feed_forward(self) -> WeightFormat {
        match self {
            Self::Bf16 => WeightFormat::Bf16,
            Self::Q8 => WeightFormat::Q8,
            Self::Q4 => WeightFormat::Q4,
            Self::Astc => WeightFormat::Astc,
            Self::Palette => WeightFormat::Palette3,
        }
    }

    /// Of what every token meets, which is a small part of a model's memory and would be a large
    /// part of the error that few bits cause.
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
        let mut all = Self::AT_LOAD.into_iter().chain([Self::Astc, Self::Palette]);
        all.find(|weights| weights.name() == name).ok_or_else(|| {
            format!("unknown weight format {name:?}: use bf16, q8, q4, astc or palette")
        })
    }
}
