//! The type of each tensor, in a form that is small enough for a cluster's record of the model.

use std::collections::BTreeMap;

use super::keys::MAX_LAYERS;
use crate::ggml::GgmlType;

/// A bound on the tensors of one layer and those outside the layers. Real models have about 30.
const MAX_KINDS: usize = 256;
const ABSENT: &str = "-";

/// Tensors' types by name and layer. All layers share a name, like `blk.*.attn_v.weight`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct TensorTypes(BTreeMap<String, Vec<Option<GgmlType>>>);

/// Splits `blk.7.attn_v.weight` into 7 and `attn_v.weight`.
pub(super) fn split_layer(tensor: &str) -> Option<(usize, &str)> {
    let (layer, rest) = tensor.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

fn key_and_layer(tensor: &str) -> (String, usize) {
    split_layer(tensor).map_or((tensor.into(), 0), |(layer, rest)| (format!("blk.*.{rest}"), layer))
}

impl TensorTypes {
    /// Collects tensors' names and the names of their types. It leaves out layers from `layers` on.
    pub fn new<'a>(
        tensors: impl Iterator<Item = (&'a str, &'a str)>,
        layers: usize,
    ) -> Result<Self, String> {
        let mut all = Self::default();
        for (tensor, dtype) in tensors {
            let (key, layer) = key_and_layer(tensor);
            if layer >= layers {
                continue;
            }
            let found = GgmlType::from_name(dtype);
            let found = found.ok_or_else(|| format!("{tensor} has the unknown type {dtype}"))?;
            let types = all.0.entry(key).or_default();
            types.resize(types.len().max(layer + 1), None);
            types[layer] = Some(found);
            if all.0.len() > MAX_KINDS {
                return Err(format!("it has more than {MAX_KINDS} kinds of tensors"));
            }
        }
        Ok(all)
    }

    pub fn get(&self, tensor: &str) -> Option<GgmlType> {
        let (key, layer) = key_and_layer(tensor);
        *self.0.get(&key)?.get(layer)?
    }

    pub fn any_is_quantized(&self) -> bool {
        self.0.values().flatten().flatten().any(|it| it.is_quantized())
    }

    /// Writes each name's types as runs of layers, like `-*3 Q6_K Q4_K*2`.
    pub fn to_runs(&self) -> BTreeMap<String, String> {
        let run =
            |run: &[Option<GgmlType>]| match (run[0].map_or(ABSENT, GgmlType::name), run.len()) {
                (name, 1) => name.into(),
                (name, count) => format!("{name}*{count}"),
            };
        let runs =
            |types: &[_]| types.chunk_by(PartialEq::eq).map(run).collect::<Vec<_>>().join(" ");
        self.0.iter().map(|(key, types)| (key.clone(), runs(types))).collect()
    }

    pub fn from_runs(runs: BTreeMap<String, String>) -> Result<Self, String> {
        if runs.len() > MAX_KINDS {
            return Err(format!("it has more than {MAX_KINDS} kinds of tensors"));
        }
        let parse = |(key, runs): (String, String)| {
            let mut types = Vec::new();
            for run in runs.split(' ') {
                let (name, count) = run.split_once('*').unwrap_or((run, "1"));
                let found = GgmlType::from_name(name);
                if found.is_none() && name != ABSENT {
                    return Err(format!("{key} has the type {name}, which is not supported"));
                }
                let count = count.parse().ok().filter(|count| *count <= MAX_LAYERS - types.len());
                let count = count.ok_or_else(|| format!("{key} has a wrong count of layers"))?;
                types.extend(std::iter::repeat_n(found, count));
            }
            Ok((key, types))
        };
        runs.into_iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}
