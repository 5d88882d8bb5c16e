//! The model to compress, and the settings to compress it with.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trackyard_model::{Checkpoint, Model, Weights};

/// The settings that decide the result's format and size.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub format: Weights,
    /// The budget of palettes, in bits per feed-forward weight with scales and recovery included.
    pub bits: f64,
    /// The rank of the LoRA that makes up for each matrix's error. Zero fits none.
    pub recovery_rank: usize,
}

/// The original model, and the text to calibrate it with.
pub struct Source<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The checkpoint's weights in `q8`, which is exact enough to calibrate with.
    pub model: Arc<Model>,
    /// The tokenizer's and the chat template's files, each with its name in the result.
    pub text_files: Vec<(PathBuf, &'static str)>,
    /// The tokens of each excerpt. The list is empty without calibration.
    pub calibration: Vec<Vec<u32>>,
}
