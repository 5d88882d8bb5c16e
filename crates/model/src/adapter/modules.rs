//! Which of a model's weights each module of an adapter belongs to.
//!
//! Experts and gates are matched by their role, not their name. transformers names and fuses them
//! differently in memory than in a checkpoint, and differently from one version to the next.

use std::collections::BTreeMap;

use super::config::Config;
use crate::files::TensorIndex;
use crate::stored::float_type;
use crate::{ExpertsSpec, LayerId, ModelSpec, Slice};

pub(super) const MAX_RANK: usize = 256;
const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const PROJECTIONS: [[&str; 2]; 3] = [["gate_proj", "w1"], ["up_proj", "w3"], ["down_proj", "w2"]];
const ROOTS: [&str; 3] = ["base_model", "model", "language_model"];
const GATES: [&str; 3] = ["gate", "router", "router.layer"];
const FUSED: [&str; 4] = ["experts", "experts.base_layer", "input_linear", "output_linear"];

/// The weights of the model that a module changes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Site {
    /// An ordinary matrix, by its name from the layer's number on, or else within the model.
    Linear(String),
    /// The gate of the layer with this index.
    Gate(usize),
    /// One expert's gate (0), up (1) or down (2) projection.
    Expert { layer: usize, expert: usize, projection: usize },
    /// All of a layer's gate and up projections, or else all its down projections.
    Fused { layer: usize, is_down: bool },
}

/// A pair of LoRA factors, `lora_A` and `lora_B`.
pub(super) struct Module {
    name: String,
    pub rank: usize,
    pub scale: f32,
    /// The number of matrices that the factors cover, which is more than one for fused experts.
    pub matrices: usize,
    /// Whether `lora_A` is on the side of the outputs, instead of the inputs.
    pub is_flipped: bool,
}

impl Module {
    pub fn tensors(&self) -> [String; 2] {
        SUFFIXES.map(|suffix| format!("{}{suffix}", self.name))
    }
}

impl Site {
    /// Parses the name of a module or a tensor. It ignores the model's prefix before `layers.`, and
    /// a final `.weight`.
    fn named(name: &str) -> Option<Self> {
        let name = Some(name.trim_end_matches(".weight")).filter(|it| !it.contains("visual."))?;
        let Some((_, own)) = name.split_once("layers.") else {
            let words = name.split('.').skip_while(|word| ROOTS.contains(word));
            return Some(Self::Linear(words.collect::<Vec<_>>().join(".")));
        };
        let (layer, rest) = own.split_once('.')?;
        let (layer, (block, rest)) =
            (layer.parse().ok()?, rest.split_once('.').unwrap_or((rest, "")));
        let expert = rest.strip_prefix("experts.").and_then(|rest| rest.split_once('.'));
        Some(match expert {
            _ if !["mlp", "block_sparse_moe"].contains(&block) => Self::Linear(own.into()),
            _ if GATES.contains(&rest) => Self::Gate(layer),
            _ if FUSED.contains(&rest) => Self::Fused { layer, is_down: false },
            Some((expert, projection)) => {
                let projection = PROJECTIONS.iter().position(|it| it.contains(&projection))?;
                Self::Expert { layer, expert: expert.parse().ok()?, projection }
            }
            None => Self::Linear(own.into()),
        })
    }

    pub fn of(slice: &Slice) -> Option<Self> {
        Self::named(&slice.tensor)
    }

    pub fn is_routed(&self) -> bool {
        matches!(self, Self::Expert { .. } | Self::Fused { .. })
    }
}

/// Returns the numbers of outputs and inputs of every matrix that tracks hold.
fn track_shapes(spec: &ModelSpec) -> BTreeMap<Site, [usize; 2]> {
    let tracks = 0..spec.tracks();
    let matrices = tracks.clone().flat_map(|track| spec.matrices(track)).flat_map(|it| &it.parts);
    let mlps = tracks.flat_map(|track| spec.dense_mlps(track)).flat_map(|mlp| mlp.parts());
    let shape = |slice: &Slice| Some((Site::of(slice)?, slice.shape[..].try_into().ok()?));
    let mut shapes: BTreeMap<_, _> = matrices.chain(mlps).filter_map(shape).collect();
    // No adapter is applied to the embedding or to the logits.
    let vocabulary = spec.output.iter().chain([&spec.embedding]).flat_map(|it| &it.parts);
    for site in vocabulary.filter_map(Site::of) {
        shapes.remove(&site);
    }
    shapes
}

/// Matches an adapter's tensors to the model's weights, and checks their shapes and ranks.
pub(super) fn find(
    tensors: &TensorIndex,
    config: &Config,
    spec: &ModelSpec,
) -> Result<BTreeMap<Site, Module>, String> {
    let mut modules = BTreeMap::new();
    let track_shapes = track_shapes(spec);
    let experts = |layer| spec.experts.get(&LayerId { track: 0, layer });
    for tensor in tensors.names() {
        let name = SUFFIXES.iter().find_map(|suffix| tensor.strip_suffix(suffix));
        let name = name.ok_or_else(|| format!("{tensor} is no lora_A or lora_B of a layer"))?;
        let [first, second] = SUFFIXES.map(|suffix| {
            let found = tensors.find(&format!("{name}{suffix}")).map_err(|e| e.to_string())?;
            let shape =
                found.shape[..].try_into().ok().filter(|_| float_type(&found.dtype).is_some());
            shape.ok_or_else(|| format!("{name}{suffix} is no matrix of floats"))
        });
        let ([ranks, inputs], [outputs, second_ranks]): ([usize; 2], [usize; 2]) =
            (first?, second?);
        let mut label = name.trim_start_matches("base_model.model.").to_owned();
        let unknown = format!("{label} is no attention or feed-forward matrix of this model");
        let mut site = Site::named(name).ok_or(&unknown)?;
        let (mut count, mut is_flipped) = (1, false);
        let expected = match &mut site {
            &mut Site::Expert { layer, expert, projection } => {
                let mlp = experts(layer).and_then(|spec| spec.experts.get(expert));
                let slice = mlp.ok_or(unknown)?.parts()[projection];
                [slice.outputs(), slice.inputs()]
            }
            Site::Fused { layer, is_down } => {
                let ExpertsSpec { experts, .. } = experts(*layer).ok_or(unknown)?;
                let (shape, alternates) = (experts[0].shape(), experts[0].gate.alternates());
                // Only gpt-oss has alternating outputs, and only it has its inputs first.
                (count, is_flipped) = (experts.len(), config.has_inputs_first() && !alternates);
                let mut shapes = [[2 * shape.inner, shape.width], [shape.width, shape.inner]];
                shapes.iter_mut().filter(|_| is_flipped).for_each(|shape| shape.reverse());
                *is_down = [outputs, inputs] == shapes[1];
                label = label.trim_end_matches(".base_layer").into();
                label += match label.ends_with("experts") {
                    true => [".gate_up_proj", ".down_proj"][usize::from(*is_down)],
                    false => ".weight",
                };
                shapes[usize::from(*is_down)]
            }
            site => *track_shapes.get(site).ok_or(unknown)?,
        };
        if [outputs, inputs] != expected {
            let shape = [outputs, inputs];
            return Err(format!("it is for another model: {label} is {shape:?}, not {expected:?}"));
        }
        let rank = ranks / count;
        if ranks != second_ranks || ranks % count != 0 || !(1..=MAX_RANK).contains(&rank) {
            return Err(format!("{label} must have one rank, from 1 to {MAX_RANK}"));
        }
        // A gate is a parameter or a module, depending on the version of transformers.
        let scale = match site {
            Site::Gate(_) => config.scale(&[&label, &format!("{label}.weight")], rank)?,
            _ => config.scale(&[&label], rank)?,
        };
        let module = Module { name: name.into(), rank, scale, matrices: count, is_flipped };
        if modules.insert(site, module).is_some_and(|other| other.name != name) {
            return Err(format!("it has {label} twice"));
        }
    }
    if modules.is_empty() { Err("it has no tensors".into()) } else { Ok(modules) }
}
