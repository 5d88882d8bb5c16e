//! What a model reads from its checkpoint, and the memory that this takes.

use std::ops::Range;

use trackyard_kernels::{DeltaWeights, WeightFormat};

use crate::{
    BodySpec, EncoderSpec, ExpertsSpec, MatrixSpec, MlpSpec, ModelSpec, NormSpec, PartSpec, Slice,
};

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

/// The weights that a track holds for one part.
#[derive(Default)]
struct PartWeights<'a> {
    matrices: Vec<&'a MatrixSpec>,
    mlp: Option<&'a MlpSpec>,
    norms: Vec<&'a NormSpec>,
    vectors: Vec<&'a Slice>,
}

impl<'a> PartWeights<'a> {
    fn of(part: &'a PartSpec, model: &'a ModelSpec) -> Self {
        let mut all = Self::default();
        all.norms
            .extend([&part.pre_norm, &part.update_norm, &part.post_norm].into_iter().flatten());
        match &part.body {
            BodySpec::Attention(spec) => {
                all.matrices.extend([&spec.qkv, &spec.output].into_iter().chain(&spec.gate));
                all.norms.extend(spec.query_norm.iter().chain(&spec.key_norm));
                all.vectors.extend(&spec.sinks);
                if let Some(spec) = &spec.latent {
                    all.matrices.extend([
                        &spec.nope_queries,
                        &spec.rope_queries,
                        &spec.absorb,
                        &spec.expand,
                    ]);
                    all.matrices.extend(spec.query_bottleneck.iter().map(|(matrix, _)| matrix));
                    all.norms.extend(
                        spec.query_bottleneck.iter().map(|(_, norm)| norm).chain([&spec.norm]),
                    );
                }
            }
            BodySpec::Delta(spec) => {
                let DeltaWeights { convolution, log_rates, biases } = &spec.weights;
                all.matrices.extend([&spec.input, &spec.gate, &spec.output]);
                all.norms.push(&spec.norm);
                all.vectors.extend([convolution, log_rates, biases]);
            }
            BodySpec::Dense(mlp) => all.mlp = Some(mlp),
            BodySpec::Experts(layer) => {
                let ExpertsSpec { gate, choice_bias, shared, .. } = &model.experts[layer];
                all.matrices.extend(shared.iter().flat_map(|shared| &shared.gate).chain([gate]));
                all.mlp = shared.as_ref().map(|shared| &shared.mlp);
                all.vectors.extend(choice_bias);
            }
        }
        all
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

    fn weights(&self, track: usize) -> impl Iterator<Item = PartWeights<'_>> {
        self.parts(track).map(|part| PartWeights::of(part, self))
    }

    pub fn matrices(&self, track: usize) -> impl Iterator<Item = &MatrixSpec> {
        let vocabulary =
            [&self.embedding].into_iter().chain(&self.output).filter(move |_| track == 0);
        self.weights(track).flat_map(|weights| weights.matrices).chain(vocabulary)
    }

    /// Returns a track's dense feed-forwards and shared experts.
    pub fn dense_mlps(&self, track: usize) -> impl Iterator<Item = &MlpSpec> {
        self.weights(track).filter_map(|weights| weights.mlp)
    }

    /// Returns every slice that the model reads, with its format in memory unless it is a vector.
    pub fn slices(&self) -> impl Iterator<Item = (&Slice, Option<WeightFormat>)> {
        let tracks = 0..self.tracks();
        let shares = self.blocks.iter().flat_map(|block| &block.tracks);
        let parts = || tracks.clone().flat_map(|track| self.weights(track));
        let norms = shares.flat_map(|share| share.entry_norm.iter().chain(&share.exit_norm));
        let norms =
            norms.chain(parts().flat_map(|weights| weights.norms)).chain([&self.final_norm]);
        let vectors =
            norms.flat_map(|norm| &norm.weight).chain(parts().flat_map(|weights| weights.vectors));
        let matrices = tracks.clone().flat_map(|track| self.matrices(track));
        let matrices = matrices.flat_map(|it| {
            it.parts.iter().map(|part| (part, part.kept_format.unwrap_or(it.format)))
        });
        let mlps = tracks
            .flat_map(|track| self.dense_mlps(track))
            .chain(self.shards().map(|(.., mlp)| mlp))
            .flat_map(|mlp| mlp.parts().into_iter().zip([0, 0, 1].map(|half| mlp.formats[half])));
        let matrices = matrices.chain(mlps).map(|(slice, format)| (slice, Some(format)));
        let all = vectors.map(|slice| (slice, None)).chain(matrices);
        all.chain(self.encoder.iter().flat_map(EncoderSpec::slices)).flat_map(|(slice, format)| {
            [(slice, format)].into_iter().chain(slice.bias().map(|bias| (bias, None)))
        })
    }
}
