//! The memory that an adapter takes once it is loaded, from the shapes of its tensors alone.

use std::ops::Range;

use trackyard_kernels::{BLOCK, LoraShape};

use super::Adapter;
use super::layout::{Layout, LoraTarget, expert_layouts, target_layouts};
use crate::{MlpSpec, ModelSpec};

/// The bytes of a block of weights in bf16.
const BLOCK_BYTES: usize = 2 * BLOCK;

impl Adapter {
    /// Returns the size that `LowRank::new` gives a layout, by following its packing.
    fn packed_bytes(&self, layout: Layout) -> u64 {
        let Layout { shape: LoraShape { outputs, inputs }, segments } = layout;
        let mut shrinks = Vec::<(_, Range<usize>)>::new();
        let mut ranks = 0;
        let mut spans = vec![None::<Range<usize>>; outputs.div_ceil(BLOCK)];
        for segment in &segments {
            let Some(module) = self.modules.get(&segment.site) else { continue };
            let [own_outputs, own_inputs] = segment.sides();
            let key = (&segment.site, own_inputs);
            let known = shrinks.iter().find(|(known, _)| *known == key).map(|it| it.1.clone());
            let own = known.unwrap_or_else(|| {
                ranks += module.rank;
                shrinks.push((key, ranks - module.rank..ranks));
                ranks - module.rank..ranks
            });
            let end = (segment.first_output + own_outputs.len()).div_ceil(BLOCK);
            for span in spans.iter_mut().take(end).skip(segment.first_output / BLOCK) {
                let other = span.take().unwrap_or(own.clone());
                *span = Some(own.start.min(other.start)..own.end.max(other.end));
            }
        }
        let table = (size_of::<u32>() * (3 + ranks + 3 * spans.len())).div_ceil(BLOCK_BYTES);
        let expanding: usize = spans.iter().flatten().map(Range::len).sum();
        let blocks = table + ranks * inputs.div_ceil(BLOCK) + expanding;
        if ranks == 0 { 0 } else { (blocks * BLOCK_BYTES) as u64 }
    }

    fn target_bytes(&self, target: &LoraTarget) -> u64 {
        target_layouts(target).into_iter().flatten().map(|it| self.packed_bytes(it)).sum()
    }

    /// Returns the bytes of LoRA weights that these tracks hold, without those of routed experts.
    pub fn track_bytes(&self, spec: &ModelSpec, tracks: Range<usize>) -> u64 {
        let matrices = tracks.clone().flat_map(|track| spec.matrices(track));
        let mlps = tracks.flat_map(|track| spec.dense_mlps(track));
        let targets = (matrices.map(|it| LoraTarget::Matrix(it.clone())))
            .chain(mlps.map(|it| LoraTarget::Mlp(it.clone().into())));
        targets.map(|target| self.target_bytes(&target)).sum()
    }

    /// Returns each shard of these tracks, with the bytes of its LoRA weights. This takes seconds
    /// for a large model.
    pub fn part_bytes<'a>(
        &'a self,
        spec: &'a ModelSpec,
        tracks: Range<usize>,
    ) -> impl Iterator<Item = (&'a MlpSpec, u64)> {
        let has_experts = self.has_experts();
        let shards =
            spec.shards().filter(move |(id, ..)| has_experts && tracks.contains(&id.track));
        shards.map(|(id, expert, mlp)| {
            let layouts = expert_layouts(mlp, id.layer, expert);
            (mlp, layouts.into_iter().map(|layout| self.packed_bytes(layout)).sum())
        })
    }

    /// Returns the bytes of all routed experts' LoRA weights, and the most bytes that one expert's
    /// take for each MiB of its shard.
    pub fn part_sizes(&self, spec: &ModelSpec) -> (u64, u64) {
        self.part_bytes(spec, 0..spec.tracks()).fold((0, 0), |(total, most), (mlp, bytes)| {
            (total + bytes, most.max((bytes << 20).div_ceil(mlp.bytes())))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use trackyard_kernels::LoraUpdate;

    use super::*;

    fn packed(weights: Vec<LoraUpdate>) -> u64 {
        weights.iter().flatten().map(|half| size_of_val(half.words()) as u64).sum()
    }

    #[tokio::test]
    async fn sizes_are_those_of_the_packed_weights() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        for name in ["granite", "llama", "deepseek_v3", "gpt_oss", "mixtral-apart", "qwen3_next"] {
            let folder = fixtures.join("adapters").join(name);
            let reference = std::fs::read(folder.with_extension("json")).unwrap();
            let reference: serde_json::Value = serde_json::from_slice(&reference).unwrap();
            let config = fixtures.join(reference["base"].as_str().unwrap()).join("config.json");
            let spec = Arc::new(ModelSpec::read(&config, None).unwrap());
            let adapter = Adapter::find(folder.to_str().unwrap(), "/", spec.clone()).await.unwrap();
            let targets = (spec.matrices(0).map(|it| LoraTarget::Matrix(it.clone())))
                .chain(spec.dense_mlps(0).map(|it| LoraTarget::Mlp(it.clone().into())));
            let own: u64 = targets.map(|it| packed(adapter.lora_weights(&it).unwrap())).sum();
            let part = |(layer, expert, _)| packed(adapter.parts(&spec, layer, &[expert]).unwrap());
            let parts: u64 = spec.shards().map(part).sum();
            assert!(own + parts > 0, "{name}");
            assert_eq!(adapter.track_bytes(&spec, 0..1), own, "{name}");
            assert_eq!(adapter.part_sizes(&spec).0, parts, "{name}");
        }
    }
}
