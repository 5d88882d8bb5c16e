//! A config's RoPE settings, in both the older and the newer spelling.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{Rope, RopeScaling};

use crate::config::{parse, positive};

/// The contents of `rope_parameters` or `rope_scaling`, with related settings from the top level.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: f32,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    original_max_position_embeddings: u32,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    // One checkpoint has `attn_factor`. transformers ignores it, and we follow transformers.
    #[serde(rename = "attn_factor")]
    _attn_factor: Option<Value>,
    // The M-RoPE settings tell an image's three coordinates apart, which in text are equal.
    #[serde(rename = "mrope_section")]
    _section: Option<Value>,
    #[serde(rename = "mrope_interleaved")]
    _interleaved: Option<Value>,
}

fn required(name: &str, value: Option<f32>) -> Result<f32, String> {
    positive(name, value.ok_or_else(|| format!("this rope_type needs {name}"))?)
}

/// Treats zero as absent, as transformers does.
fn given(value: Option<f32>) -> Option<f32> {
    value.filter(|value| *value != 0.0)
}

impl RopeConfig {
    pub fn read(config: &Value) -> Result<Self, String> {
        let mut spellings =
            ["rope_scaling", "rope_parameters"].iter().filter_map(|name| config[name].as_object());
        let mut fields = spellings.find(|fields| !fields.is_empty()).cloned().unwrap_or_default();
        let original = "original_max_position_embeddings";
        fields.extend(config.get(original).map(|value| (original.into(), value.clone())));
        for (name, beside) in [
            ("rope_theta", "rope_theta"),
            ("partial_rotary_factor", "partial_rotary_factor"),
            (original, "max_position_embeddings"),
        ] {
            fields.entry(name).or_insert_with(|| config[beside].clone());
        }
        parse(&fields.into()).map_err(|cause| format!("rope_parameters: {cause}"))
    }

    /// Reads the settings of one kind of layer, in a model with this context.
    pub fn of(settings: Value, context: usize) -> Result<Self, String> {
        Self::read(&json!({"rope_parameters": settings, "max_position_embeddings": context}))
    }

    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    /// Returns the context that YaRN stretches the original one to.
    pub fn stretched_context(&self) -> usize {
        let factor = self.factor.filter(|_| self.kind() == "yarn").unwrap_or(0.0);
        (f64::from(factor) * f64::from(self.original_max_position_embeddings)) as usize
    }

    fn magnitude_scale(&self, mscale: f32) -> f32 {
        1.0 + 0.1 * mscale * libm::logf(self.factor.unwrap_or(1.0).max(1.0))
    }

    /// Returns YaRN's factor on the whole of a score in latent attention.
    pub fn score_scale(&self) -> f32 {
        let mscale = self.mscale_all_dim.filter(|_| self.kind() != "default");
        let magnitude = self.magnitude_scale(mscale.unwrap_or(0.0));
        magnitude * magnitude
    }

    /// Returns the rotary pairs between which YaRN blends from original to scaled frequencies.
    fn ramp(&self, width: usize) -> [f32; 2] {
        let pair_with_rotations = |rotations: f32| {
            let wavelength =
                f64::from(self.original_max_position_embeddings) / f64::from(rotations);
            width as f64 * libm::log(wavelength / TAU) / (2.0 * libm::log(self.rope_theta.into()))
        };
        let mut low = pair_with_rotations(given(self.beta_fast).unwrap_or(32.0));
        let mut high = pair_with_rotations(given(self.beta_slow).unwrap_or(1.0));
        if self.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0) as f32, high.min(width as f64 - 1.0) as f32);
        [low, if low == high { high + 0.001 } else { high }]
    }

    pub fn rope(&self, head_width: usize) -> Result<Rope, String> {
        let rotated = (head_width as f64 * self.partial_rotary_factor.unwrap_or(1.0)) as usize;
        let width = if self.kind() == "proportional" { head_width } else { rotated };
        if width % 2 == 1 || !(2..=head_width).contains(&width) {
            return Err(format!(
                "head_dim × partial_rotary_factor must be even and fit a head, but is {width}"
            ));
        }
        let mut rope = Rope::new(positive("rope_theta", self.rope_theta)?, width);
        let factor = required("factor", self.factor);
        rope.scaling = match self.kind() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: factor? },
            "proportional" => RopeScaling::Proportional {
                factor: positive("factor", self.factor.unwrap_or(1.0))?,
                rotated_pairs: rotated / 2,
            },
            "llama3" => RopeScaling::Llama3 {
                factor: factor?,
                context: self.original_max_position_embeddings as f32,
                rotations: [
                    required("low_freq_factor", self.low_freq_factor)?,
                    required("high_freq_factor", self.high_freq_factor)?,
                ],
            },
            "yarn" => {
                let amplitude = match (given(self.mscale), given(self.mscale_all_dim)) {
                    (Some(rotary), Some(all)) => {
                        self.magnitude_scale(rotary) / self.magnitude_scale(all)
                    }
                    _ => self.magnitude_scale(1.0),
                };
                rope.amplitude =
                    positive("attention_factor", self.attention_factor.unwrap_or(amplitude))?;
                RopeScaling::Yarn { factor: factor?, ramp: self.ramp(width) }
            }
            other => return Err(format!("rope_type {other:?} is not supported")),
        };
        Ok(rope)
    }
}
