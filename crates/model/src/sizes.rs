//! What a model reads from its checkpoint, and the memory that this takes.

use std::ops::Range;

use trackyard_kernels::WeightFormat;

use crate::inventory::Inventory;
use crate::{BodySpec, EncoderSpec, MatrixSpec, MlpSpec, ModelSpec, Slice};

impl MatrixSpec {
    fn bytes(&self) -> u64 {
        self.segments().iter().map(|segment| segment.shape().bytes() as u64).sum()
    }
}

impl MlpSpec {
    /// Returns the memory that the block takes once it is loaded.
    pub fn bytes(&self) -> u64 {
        self.shape().bytes() as u64
    }
}

impl ModelSpec {
    /// Returns the memory that the routed experts of these tracks take.
    pub fn expert_bytes(&self, tracks: Range<usize>) -> u64 {
        self.shards()
            .filter(|(id, ..)| tracks.contains(&id.track))
            .map(|(.., mlp)| mlp.bytes())
            .sum()
    }

    /// Returns the memory that these tracks' matrices take, without routed experts. The embedding,
    /// the output matrix and the image encoder count towards track 0.
    pub fn track_bytes(&self, tracks: Range<usize>) -> u64 {
        let bytes = |track| {
            let dense = self.dense_mlps(track).map(MlpSpec::bytes);
            let encoder = if track == 0 { self.encoder_bytes() } else { 0 };
            self.matrices(track).map(MatrixSpec::bytes).chain(dense).sum::<u64>() + encoder
        };
        tracks.map(bytes).sum()
    }

    /// Returns the memory of the embedding and the output matrix.
    pub fn vocabulary_bytes(&self) -> u64 {
        [&self.embedding].into_iter().chain(&self.output).map(MatrixSpec::bytes).sum()
    }

    pub fn encoder_bytes(&self) -> u64 {
        self.encoder.as_ref().map_or(0, EncoderSpec::bytes)
    }

    /// Returns the weight bytes that one token reads, with each expert at its layer's mean size.
    pub fn bytes_per_token(&self) -> u64 {
        let chosen = self.experts.values().map(|spec| {
            let all: u64 = spec.experts.iter().map(MlpSpec::bytes).sum();
            all * spec.gating.top_k as u64 / spec.experts.len() as u64
        });
        let only_looked_up = self.output.as_ref().map_or(0, |_| self.embedding.bytes());
        self.track_bytes(0..self.tracks()) - self.encoder_bytes() - only_looked_up
            + chosen.sum::<u64>()
    }

    /// Returns whether a token chooses at most a sixteenth of a layer's experts.
    pub fn has_many_experts(&self) -> bool {
        self.experts.values().any(|layer| 16 * layer.gating.top_k <= layer.experts.len())
    }

    fn weights(&self, track: usize) -> Inventory<'_> {
        let mut all = Inventory::default();
        for part in self.parts(track) {
            all.add_part(part);
            if let BodySpec::Experts(layer) = &part.body {
                all.add_experts(&self.experts[layer]);
            }
        }
        if track == 0 {
            self.merge.iter().for_each(|merge| all.add_streams(merge));
            all.matrices.extend([&self.embedding].into_iter().chain(&self.output));
        }
        all
    }

    pub fn matrices(&self, track: usize) -> impl Iterator<Item = &MatrixSpec> {
        self.weights(track).matrices.into_iter()
    }

    /// Returns a track's dense feed-forwards and shared experts.
    pub fn dense_mlps(&self, track: usize) -> impl Iterator<Item = &MlpSpec> {
        self.weights(track).mlps.into_iter()
    }

    /// Returns the parts of the tables whose rows stay in their files.
    pub fn tables(&self) -> impl Iterator<Item = &Slice> {
        self.weights(0).tables.into_iter().flat_map(|table| &table.parts)
    }

    /// Returns every slice that the model reads, with its format in memory unless it is a vector
    /// or a table.
    pub fn slices(&self) -> impl Iterator<Item = (&Slice, Option<WeightFormat>)> {
        let tracks = 0..self.tracks();
        let shares = self.blocks.iter().flat_map(|block| &block.tracks);
        let parts = || tracks.clone().map(|track| self.weights(track));
        let norms = shares.flat_map(|share| share.entry_norm.iter().chain(&share.exit_norm));
        let norms = norms.chain(parts().flat_map(|weights| weights.norms)).chain(&self.final_norm);
        let vectors =
            norms.flat_map(|norm| &norm.weight).chain(parts().flat_map(|weights| weights.vectors));
        let matrices = tracks.clone().flat_map(|track| self.matrices(track));
        let matrices = matrices.flat_map(|it| {
            it.parts.iter().map(|part| (part, part.kept_format.unwrap_or(it.format)))
        });
        let mlps = tracks
            .flat_map(|track| self.dense_mlps(track))
            .chain(self.shards().map(|(.., mlp)| mlp))
            .flat_map(|mlp| mlp.parts().into_iter().zip(mlp.formats));
        let matrices = matrices.chain(mlps).map(|(slice, format)| (slice, Some(format)));
        let all = vectors.chain(self.tables()).map(|slice| (slice, None)).chain(matrices);
        all.chain(self.encoder.iter().flat_map(EncoderSpec::slices)).flat_map(|(slice, format)| {
            [(slice, format)].into_iter().chain(slice.bias().map(|bias| (bias, None)))
        })
    }
}
