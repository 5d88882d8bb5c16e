//! Reads an adapter's LoRA factors, and cuts and stacks them as the model's own weights are.

use std::collections::BTreeMap;

use trackyard_kernels::{BLOCK, Expansion, LoraShape, LoraUpdate, LowRank, Shrink};

use super::layout::{Layout, LoraTarget, expert_layouts, target_layouts};
use super::modules::{MAX_RANK, Module, Site};
use super::{Adapter, refusal};
use crate::stored::{float_type, to_floats};
use crate::{Error, LayerId, MlpSpec, ModelSpec, Result};

/// Packs LoRA weights. It keeps the factors that it has read, since one pair of them may hold all
/// experts of a layer.
struct Packer<'a> {
    adapter: &'a Adapter,
    factors: BTreeMap<Site, [Vec<f32>; 2]>,
}

impl Packer<'_> {
    fn read(&self, module: &Module) -> Result<[Vec<f32>; 2]> {
        let [first, second] = module.tensors().map(|name| {
            let location = self.adapter.tensors.find(&name)?;
            let dtype = float_type(&location.dtype);
            let dtype = dtype.ok_or_else(|| Error::tensor(&name, "it has no floats"))?;
            to_floats(dtype, location.read_whole()?).map_err(|cause| Error::tensor(&name, cause))
        });
        Ok([first?, second?])
    }

    fn pack(&mut self, Layout { shape, segments }: &Layout) -> Result<LowRank> {
        let mut shrinks = Vec::new();
        // Segments of one module with the same inputs share a shrink. Each shrink has a key here.
        let mut shrink_keys = Vec::new();
        let mut expansions = Vec::new();
        for segment in segments {
            let (site, matrix) = (&segment.site, segment.matrix);
            let Some(module) = self.adapter.modules.get(site) else { continue };
            if !self.factors.contains_key(site) {
                self.factors.insert(site.clone(), self.read(module)?);
            }
            let &Module { rank: ranks, scale, matrices: count, .. } = module;
            let [a, b] = &self.factors[site];
            // PEFT has each matrix's ranks together in the first factor, and apart in the second.
            let weight = |is_first: bool, rank: usize, at: usize| match is_first {
                true => a[(matrix * ranks + rank) * (a.len() / (count * ranks)) + at],
                false => b[(at * ranks + rank) * count + matrix],
            };
            let [outputs, inputs] = segment.sides();
            let shrinks_by_first = module.is_flipped == segment.is_transposed;
            let key = (site, inputs);
            let shrink = shrink_keys.iter().position(|known| *known == key).unwrap_or_else(|| {
                let cells = (0..ranks).flat_map(|rank| inputs.iter().map(move |&at| (rank, at)));
                let weights = cells.map(|(rank, at)| weight(shrinks_by_first, rank, at)).collect();
                shrinks.push(Shrink { weights, scale });
                shrinks.len() - 1
            });
            shrink_keys.resize(shrinks.len(), key);
            let cells = outputs.iter().flat_map(|&at| (0..ranks).map(move |rank| (rank, at)));
            let weights = cells.map(|(rank, at)| weight(!shrinks_by_first, rank, at)).collect();
            expansions.push(Expansion { shrink, first_output: segment.first_output, weights });
        }
        LowRank::new(*shape, &shrinks, &expansions).map_err(|e| refusal(&self.adapter.source, e))
    }

    fn pack_halves(&mut self, halves: &[Layout; 2]) -> Result<LoraUpdate> {
        Ok([self.pack(&halves[0])?, self.pack(&halves[1])?])
    }
}

impl Adapter {
    /// Returns an upper bound on the bytes of any adapter's LoRA weights for this expert.
    pub fn most_bytes(mlp: &MlpSpec) -> usize {
        let shapes = LoraShape::of_mlp(mlp.shape().width, mlp.shape().inner);
        shapes
            .iter()
            .map(|LoraShape { outputs, inputs }| 5 * MAX_RANK * (outputs + inputs + 2 * BLOCK))
            .sum()
    }

    /// Reads the LoRA weights of a target: one entry, or one for each head. This call blocks.
    pub fn lora_weights(&self, target: &LoraTarget) -> Result<Vec<LoraUpdate>> {
        let mut packer = Packer { adapter: self, factors: BTreeMap::new() };
        target_layouts(target).iter().map(|halves| packer.pack_halves(halves)).collect()
    }

    /// Reads the LoRA weights of each of these experts of a layer. This call blocks.
    pub fn parts(
        &self,
        spec: &ModelSpec,
        layer: LayerId,
        experts: &[usize],
    ) -> Result<Vec<LoraUpdate>> {
        let mut packer = Packer { adapter: self, factors: BTreeMap::new() };
        let part = |&expert: &usize| match spec.shard(layer, expert) {
            Some(mlp) => packer.pack_halves(&expert_layouts(mlp, layer.layer, expert)),
            None => Ok(LoraUpdate::default()),
        };
        experts.iter().map(part).collect()
    }
}
