//! A checkpoint as its maker published it: safetensors files with the names that families use.

use std::collections::BTreeSet;

use super::located::Located;
use super::tensor_source::TensorSource;
use crate::files::TensorIndex;
use crate::stored::StoredFormats;
use crate::{Error, ModelSpec, Result, Slice};

/// A tensor that marks a layer for multi-token prediction. Such layers are numbered after the
/// model's own.
const PREDICTION_TENSOR: &str = "eh_proj.weight";

pub(crate) struct PlainSource {
    pub index: TensorIndex,
    pub formats: StoredFormats,
}

impl TensorSource for PlainSource {
    fn has(&self, tensor: &str) -> bool {
        self.index.has(tensor) || self.formats.has(&self.index, tensor)
    }

    /// Locates consecutive slices of one tensor together, so that they take one read.
    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        let locate = |run: &[&Slice]| {
            let stored = self.formats.find(&self.index, run[0])?;
            Ok(Located { stored, slices: run.iter().copied().cloned().collect() })
        };
        slices.chunk_by(|a, b| a.tensor == b.tensor).map(locate).collect()
    }

    /// Counts only weights and biases among the model's own layers. Published checkpoints also hold
    /// buffers, copies of tied matrices, scales of activations and whole other models.
    fn refuse_leftovers(&self, spec: &ModelSpec) -> Result<()> {
        let used: BTreeSet<_> = spec.slices().map(|(slice, _)| slice.tensor.as_str()).collect();
        let stacks: BTreeSet<_> = used.iter().filter_map(|name| Some(layer_of(name)?.0)).collect();
        let is_own_layer = |(stack, layer)| {
            stacks.contains(stack) && !self.has(&format!("{stack}{layer}.{PREDICTION_TENSOR}"))
        };
        let leftover = self.index.names().filter(|name| !used.contains(name)).find(|name| {
            // AutoGPTQ saves a bias of zeros for every module that has none.
            let is_real = |module| !self.index.has(&format!("{module}.g_idx"));
            let is_parameter =
                name.ends_with(".weight") || name.strip_suffix(".bias").is_some_and(is_real);
            let is_spare = || spec.spare_modules.iter().any(|module| name.starts_with(module));
            is_parameter && layer_of(name).is_some_and(is_own_layer) && !is_spare()
        });
        leftover.map_or(Ok(()), |name| Err(Error::unused(name)))
    }
}

/// Splits `model.layers.7.mlp.up_proj.weight` into `model.layers.` and `7`.
fn layer_of(name: &str) -> Option<(&str, &str)> {
    let number = name.split('.').position(|part| part.parse::<u32>().is_ok())?;
    let (stack, rest) = name.split_at(name.split('.').take(number).map(|it| it.len() + 1).sum());
    Some((stack, rest.split_once('.')?.0))
}
