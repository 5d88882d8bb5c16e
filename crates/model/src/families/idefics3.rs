//! Idefics3 and SmolVLM: a SigLIP encoder before a language model of any other family.

use serde::Deserialize;
use serde_json::{Value, json};
use trackyard_kernels::{AttentionShape, WeightFormat};

use super::input::FamilyInput;
use super::tamm;
use crate::config::{check_divides, check_size, only, parse, positive};
use crate::{EncoderLayerSpec, EncoderSpec, MatrixSpec, ModelSpec, Slice};

const CHANNELS: usize = 3;
const REGISTER_WINDOW_VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    image_token_id: u32,
    scale_factor: usize,
    vision_config: Vision,
}

#[derive(Deserialize)]
#[serde(default)]
struct Vision {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    image_size: usize,
    patch_size: usize,
    layer_norm_eps: f32,
    register_window: Option<RegisterWindow>,
}

/// The settings of windowed attention with register tokens, which are Trackyard's own addition.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RegisterWindow {
    version: u64,
    window_size: usize,
    num_registers: usize,
    global_layers: Vec<usize>,
}

/// The defaults are those of transformers.
impl Default for Config {
    fn default() -> Self {
        Self { image_token_id: 128_257, scale_factor: 2, vision_config: Vision::default() }
    }
}

impl Default for Vision {
    fn default() -> Self {
        Self {
            hidden_size: 1152,
            intermediate_size: 3072,
            num_hidden_layers: 12,
            num_attention_heads: 16,
            image_size: 224,
            patch_size: 32,
            layer_norm_eps: 1e-6,
            register_window: None,
        }
    }
}

impl Config {
    fn check(&self, text: &ModelSpec) -> Result<(), String> {
        let vision = &self.vision_config;
        check_size("hidden_size", vision.hidden_size, 1 << 13)?;
        check_size("intermediate_size", vision.intermediate_size, 1 << 16)?;
        check_size("num_hidden_layers", vision.num_hidden_layers, 1 << 8)?;
        check_size("image_size", vision.image_size, 1 << 12)?;
        check_size("patch_size", vision.patch_size, 1 << 7)?;
        check_size("scale_factor", self.scale_factor, 16)?;
        let heads = vision.num_attention_heads;
        check_divides("num_attention_heads", heads, "hidden_size", vision.hidden_size)?;
        check_divides("patch_size", vision.patch_size, "image_size", vision.image_size)?;
        let (side_name, side) = ("the patches of a side", vision.image_size / vision.patch_size);
        check_size(side_name, side, 1 << 8)?;
        check_divides("scale_factor", self.scale_factor, side_name, side)?;
        if self.image_token_id as usize >= text.vocab_size {
            return Err(format!("image_token_id {} is no token", self.image_token_id));
        }
        let Some(windows) = &vision.register_window else { return Ok(()) };
        if windows.version != REGISTER_WINDOW_VERSION {
            let (found, known) = (windows.version, REGISTER_WINDOW_VERSION);
            return Err(format!("register_window has version {found}; this release reads {known}"));
        }
        check_size("num_registers", windows.num_registers, 64)?;
        check_divides("window_size", windows.window_size, side_name, side)?;
        check_divides("the side of a page", 4, "window_size", windows.window_size)?;
        match windows.global_layers.iter().find(|&&layer| layer >= vision.num_hidden_layers) {
            Some(layer) => Err(format!("global_layers has {layer}, which is no layer")),
            None => Ok(()),
        }
    }
}

fn encoder(input: FamilyInput, text: &ModelSpec) -> Result<EncoderSpec, String> {
    let (config, settings): (Config, _) = (parse(input.config)?, &input.config["vision_config"]);
    only(settings, "hidden_act", &[json!("gelu_pytorch_tanh")])?;
    only(settings, "num_channels", &[json!(CHANNELS)])?;
    config.check(text)?;
    let (vision, format) = (&config.vision_config, input.formats.attention);
    let Vision { hidden_size: width, intermediate_size: inner, patch_size: patch, .. } = *vision;
    let (side, windows) = (vision.image_size / patch, vision.register_window.as_ref());

    let vector = |name: &str, kind, length| {
        Slice::whole(format!("model.vision_model.{name}.{kind}"), &[length])
    };
    let weight = |name: &str, shape: &[usize]| {
        Slice::flattened(format!("model.vision_model.{name}.weight"), shape, 1)
    };
    let linear =
        |name: &str, shape: &[usize]| weight(name, shape).with_bias(vector(name, "bias", shape[0]));
    let norm = |name: &str| ["weight", "bias"].map(|kind| vector(name, kind, width));
    let layer = |index| {
        let within = |name: &str| format!("encoder.layers.{index}.{name}");
        let attention = |name| linear(&within(&format!("self_attn.{name}_proj")), &[width, width]);
        let matrices = [
            ["q", "k", "v"].map(attention).into(),
            vec![attention("out")],
            vec![linear(&within("mlp.fc1"), &[inner, width])],
            vec![linear(&within("mlp.fc2"), &[width, inner])],
        ];
        EncoderLayerSpec {
            is_global: windows.is_none_or(|it| it.global_layers.contains(&index)),
            norms: ["layer_norm1", "layer_norm2"].map(|name| norm(&within(name))),
            matrices: matrices.map(|parts| MatrixSpec::stacked(parts, format)),
        }
    };
    // The embeddings stay in bf16: they are small, and quantizing would lose pixel precision.
    let exact = |slice| MatrixSpec::new(slice, WeightFormat::Bf16);
    let heads = vision.num_attention_heads;
    let connector = Slice::whole(
        "model.connector.modality_projection.proj.weight",
        &[text.width, width * config.scale_factor.pow(2)],
    );
    Ok(EncoderSpec {
        placeholder: config.image_token_id,
        patch_side: patch,
        tile_side: side,
        window_side: windows.map_or(side, |it| it.window_size),
        merged_side: config.scale_factor,
        shape: AttentionShape::new(
            heads,
            heads,
            width / heads,
            ((width / heads) as f32).sqrt().recip(),
        ),
        epsilon: positive("layer_norm_eps", vision.layer_norm_eps)?,
        patches: exact(linear("embeddings.patch_embedding", &[width, CHANNELS, patch, patch])),
        positions: exact(weight("embeddings.position_embedding", &[side * side, width])),
        registers: windows
            .map(|it| exact(weight("embeddings.registers", &[it.num_registers, width]))),
        layers: (0..vision.num_hidden_layers).map(layer).collect(),
        final_norm: norm("post_layernorm"),
        connector: MatrixSpec::new(connector, format),
    })
}

fn text(input: FamilyInput) -> Result<ModelSpec, String> {
    let mut text = input.config["text_config"].as_object().ok_or("it is missing")?.clone();
    if !text.contains_key(tamm::TYPE_KEY) {
        text.entry("model_type").or_insert("llama".into());
        for name in ["quantization_config", "tie_word_embeddings"] {
            text.extend(input.config.get(name).map(|value| (name.into(), value.clone())));
        }
    }
    let config = &Value::from(text);
    let spec =
        (input.family_of)(config)?(FamilyInput { config, root: "model.text_model", ..input })?;
    // transformers gives the text model an output layer of its own, without Granite's scale.
    Ok(ModelSpec { logit_scale: 1.0, ..spec })
}

pub(super) fn spec(input: FamilyInput) -> Result<ModelSpec, String> {
    let text = text(input).map_err(|cause| format!("text_config: {cause}"))?;
    let encoder = encoder(input, &text).map_err(|cause| format!("the image encoder: {cause}"))?;
    Ok(ModelSpec { encoder: Some(encoder), ..text })
}
