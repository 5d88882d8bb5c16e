//! What a model reads from its checkpoint, and the memory that this takes.

use std::ops::Range;

use crate::{BodySpec, MatrixSpec, MlpSpec, ModelSpec, Slice};

impl MatrixSpec {
    fn bytes(&self) -> u64 {
        let rows = self.parts.iter().map(Slice::outputs).sum();
        self.format.matrix_bytes(rows, self.parts.first().map_or(0, Slice::inputs)) as u64
    }
}

impl MlpSpec {
    /// In memory, once loaded.
    pub fn bytes(&self) -> u64 {
        let bytes = |part: &Slice| self.format.matrix_bytes(part.outputs(), part.inputs()) as u64;
        self.parts().into_iter().map(bytes).sum()
    }
}

impl ModelSpec {
    /// The memory that the routed experts of these tracks take.
    pub fn expert_bytes(&self, tracks: Range<usize>) -> u64 {
        self.shards()
            .filter(|(id, ..)| tracks.contains(&id.track))
            .map(|(.., mlp)| mlp.bytes())
            .sum()
    }

    /// The memory that their other matrices take. The vocabulary's go with the first track.
    pub fn track_bytes(&self, tracks: Range<usize>) -> u64 {
        let bytes = |track| {
            let dense = self.dense_mlps(track).map(MlpSpec::bytes);
            self.matrices(track).map(MatrixSpec::bytes).chain(dense).sum::<u64>()
        };
        tracks.map(bytes).sum()
    }

    /// The weights that one token reads, with its experts at their layers' mean size.
    pub fn bytes_per_token(&self) -> u64 {
        let chosen = self.experts.values().map(|spec| {
            let all: u64 = spec.experts.iter().map(MlpSpec::bytes).sum();
            all * spec.top_k as u64 / spec.experts.len() as u64
        });
        let only_looked_up = self.output.as_ref().map_or(0, |_| self.embedding.bytes());
        self.track_bytes(0..self.tracks()) - only_looked_up + chosen.sum::<u64>()
    }

    pub(crate) fn matrices(&self, track: usize) -> impl Iterator<Item = &MatrixSpec> {
        let attention = self.attentions(track).flat_map(|spec| [&spec.qkv, &spec.output]);
        let gates = self.experts.iter().filter(move |(id, _)| id.track == track);
        let vocabulary =
            [&self.embedding].into_iter().chain(&self.output).filter(move |_| track == 0);
        attention.chain(gates.map(|(_, spec)| &spec.gate)).chain(vocabulary)
    }

    pub(crate) fn dense_mlps(&self, track: usize) -> impl Iterator<Item = &MlpSpec> {
        self.parts(track).filter_map(|part| match &part.body {
            BodySpec::Dense(mlp) => Some(&**mlp),
            _ => None,
        })
    }

    /// All that the model reads from its checkpoint.
    pub(crate) fn slices(&self) -> impl Iterator<Item = &Slice> {
        let (tracks, shares) =
            (0..self.tracks(), self.blocks.iter().flat_map(|block| &block.tracks));
        let norms = shares.flat_map(|share| {
            let parts = share.parts.iter().flat_map(|part| {
                let heads = part.attention().into_iter().flat_map(|a| [&a.query_norm, &a.key_norm]);
                heads.chain([&part.pre_norm, &part.update_norm, &part.post_norm])
            });
            parts.chain([&share.entry_norm, &share.exit_norm]).flatten()
        });
        let norms = norms.chain([&self.final_norm]).flat_map(|norm| &norm.weight);
        let matrices = tracks.clone().flat_map(|track| self.matrices(track)).flat_map(|m| &m.parts);
        let mlps = tracks
            .flat_map(|track| self.dense_mlps(track))
            .chain(self.shards().map(|(.., mlp)| mlp));
        norms.chain(matrices).chain(mlps.flat_map(MlpSpec::parts))
    }
}
