//! Checkpoints as `trackyard compress` writes them. `docs/compression.md` has the format.
//!
//! The config is the original one, with a [`Compression`] added. So a family makes the same slices
//! of the same tensors as ever, and each is found as a piece that is named after it.

pub(crate) mod pieces;
mod writer;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trackyard_kernels::WeightFormat;

pub use self::writer::{PieceFile, Recovery, write_index};
use crate::{MlpSpec, ModelSpec, Weights};

const KEY: &str = "trackyard_compression";
const VERSION: u64 = 1;
pub const MAX_RECOVERY_RANK: usize = 256;

/// The section that `compress` adds to a config.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compression {
    version: u64,
    pub format: Weights,
    pub recovery_rank: usize,
    /// The palettes' bit widths, one string for each feed-forward layer. A SwiGLU block has two
    /// digits there: the bits of its gate and up projections, and those of its down projection.
    pub widths: Vec<String>,
    /// The digest of all checksums, by which the config identifies its files' contents.
    pub digest: String,
}

impl Compression {
    /// The file that describes a compression while it is unfinished.
    pub const JOB_FILE: &str = "compression.unfinished.json";

    pub fn new(format: Weights, recovery_rank: usize) -> Self {
        Self { version: VERSION, format, recovery_rank, widths: Vec::new(), digest: String::new() }
    }

    pub(crate) fn of(config: &Value) -> Result<Option<Self>, String> {
        let Some(section) = config.get(KEY) else { return Ok(None) };
        if section["version"] != VERSION {
            let found = &section["version"];
            return Err(format!(
                "it is compressed in version {found}, and this release reads {VERSION}"
            ));
        }
        serde_path_to_error::deserialize(section)
            .map(Some)
            .map_err(|cause| format!("{KEY}: {cause}"))
    }

    /// Returns the original config, since some families refuse keys that they do not know.
    pub(crate) fn removed_from(config: &Value) -> Value {
        let entries = config.as_object().into_iter().flatten().filter(|(key, _)| *key != KEY);
        entries.map(|(key, value)| (key, value.clone())).collect()
    }

    /// Returns the text of a `config.json` with this section added.
    pub fn added_to(&self, config: &str) -> serde_json::Result<String> {
        let mut config: serde_json::Map<_, _> =
            serde_json::from_str(config.trim_start_matches('\u{feff}'))?;
        config.insert(KEY.into(), serde_json::to_value(self)?);
        serde_json::to_string_pretty(&config)
    }

    fn formats(&self, layer: usize, index: usize, mlp: &MlpSpec) -> Option<[WeightFormat; 3]> {
        let palette = |half: usize| {
            let digit = self.widths.get(layer)?.as_bytes().get(2 * index + half)?;
            WeightFormat::PALETTES.get(usize::from(digit.checked_sub(b'2')?)).copied()
        };
        match self.format {
            Weights::Bf16 => None,
            Weights::Q8 | Weights::Q4 if mlp.formats[0] == WeightFormat::Mxfp4 => Some(mlp.formats),
            Weights::Palette => Some([palette(0)?, palette(0)?, palette(1)?]),
            weights => Some([weights.feed_forward(); 3]),
        }
    }

    /// Gives a spec the compression's formats. The spec must be in `q8`, or in this format.
    pub fn apply(&self, spec: &mut ModelSpec) -> Result<(), String> {
        if self.recovery_rank > MAX_RECOVERY_RANK {
            return Err(format!("{KEY}: recovery_rank is over {MAX_RECOVERY_RANK}"));
        }
        spec.weights = self.format;
        spec.is_compressed = true;
        spec.change_feed_forwards(|layer, index, mlp| {
            let missing = || format!("{KEY}: it gives feed-forward layer {layer} no format");
            mlp.formats = self.formats(layer, index, mlp).ok_or_else(missing)?;
            mlp.recovery_rank = self.recovery_rank;
            Ok(())
        })
    }
}
