//! Lists the weights of a spec by their kind. This is the one walk over all fields of a spec.

use trackyard_kernels::Filter;

use crate::{
    AttentionSpec, BodySpec, CompressorSpec, DeltaSpec, ExpertsSpec, IndexerSpec,
    LayerEmbeddingSpec, MatrixSpec, MlpSpec, Multipliers, NgramSpec, NormSpec, PartSpec, Slice,
    StreamsSpec, TableSpec,
};

/// Declares a list of weights, which holds mutable references if it is given `mut`.
macro_rules! inventory {
    ($name:ident $(, $mut:tt)?) => {
        #[derive(Default)]
        pub(crate) struct $name<'a> {
            pub matrices: Vec<&'a $($mut)? MatrixSpec>,
            /// The dense feed-forwards and shared experts.
            pub mlps: Vec<&'a $($mut)? MlpSpec>,
            pub norms: Vec<&'a $($mut)? NormSpec>,
            pub vectors: Vec<&'a $($mut)? Slice>,
            pub tables: Vec<&'a $($mut)? TableSpec>,
        }

        impl<'a> $name<'a> {
            /// Adds a part's weights, except those of an [`ExpertsSpec`], which it only names.
            pub fn add_part(&mut self, part: &'a $($mut)? PartSpec) {
                let PartSpec { streams, pre_norm, body, update_norm, post_norm, .. } = part;
                self.norms.extend([pre_norm, update_norm, post_norm].into_iter().flatten());
                self.vectors.extend(&$($mut)? part.state_scale);
                if let Some(streams) = streams {
                    self.add_streams(streams);
                }
                match body {
                    BodySpec::Attention(spec) => self.add_attention(spec),
                    BodySpec::Delta(spec) => self.add_delta(spec),
                    BodySpec::Ngram(spec) => self.add_ngram(spec),
                    BodySpec::LayerEmbedding(spec) => self.add_layer_embedding(spec),
                    BodySpec::Join(spec) => {
                        self.matrices.extend([&$($mut)? spec.embedding, &$($mut)? spec.state]);
                        self.norms.extend([&$($mut)? spec.embedding_norm, &$($mut)? spec.state_norm]);
                    }
                    BodySpec::Dense(mlp) => self.mlps.push(mlp),
                    BodySpec::Experts(_) => {}
                }
            }

            /// Adds all that a track holds of an expert layer, and returns the routed experts.
            pub fn add_experts(&mut self, spec: &'a $($mut)? ExpertsSpec) -> &'a $($mut)? [MlpSpec] {
                let ExpertsSpec { gate, gate_norm, sums_norm, experts, shared, .. } = spec;
                if let Some(shared) = shared {
                    self.matrices.extend(&$($mut)? shared.gate);
                    self.mlps.push(&$($mut)? shared.mlp);
                    self.norms.extend(&$($mut)? shared.input_norm);
                    self.norms.extend(&$($mut)? shared.output_norm);
                }
                self.matrices.push(gate);
                self.norms.extend([gate_norm, sums_norm].into_iter().flatten());
                self.vectors.extend(&$($mut)? spec.choice_bias);
                self.vectors.extend(&$($mut)? spec.weight_scales);
                self.vectors.extend(&$($mut)? spec.chosen_by_token);
                experts
            }

            pub fn add_streams(&mut self, spec: &'a $($mut)? StreamsSpec) {
                match spec {
                    StreamsSpec::Mean => {}
                    StreamsSpec::Balanced { norm, logits, biases, scales, .. } => {
                        self.norms.push(norm);
                        self.matrices.push(logits);
                        self.vectors.extend([biases, scales]);
                    }
                    StreamsSpec::Gated { norm, bottleneck, gate, write } => {
                        self.norms.push(norm);
                        self.matrices.extend([bottleneck, gate].into_iter().chain(write));
                    }
                }
            }

            fn add_attention(&mut self, spec: &'a $($mut)? AttentionSpec) {
                let AttentionSpec { qkv, output, gate, query_norm, key_norm, value_norm, .. } = spec;
                self.matrices.extend([qkv, output].into_iter().chain(gate));
                self.norms.extend([query_norm, key_norm, value_norm].into_iter().flatten());
                self.vectors.extend(&$($mut)? spec.sinks);
                if let Some(latent) = &$($mut)? spec.latent {
                    self.matrices.push(&$($mut)? latent.value_queries);
                    self.matrices.extend(&$($mut)? latent.rope_queries);
                    self.matrices.extend(&$($mut)? latent.absorb);
                    self.matrices.push(&$($mut)? latent.expand);
                    if let Some((matrix, norm)) = &$($mut)? latent.query_bottleneck {
                        self.matrices.push(matrix);
                        self.norms.push(norm);
                    }
                    self.norms.push(&$($mut)? latent.norm);
                }
                let Some(sparse) = &$($mut)? spec.sparse else { return };
                if let Some(summaries) = &$($mut)? sparse.summaries {
                    self.add_compressor(summaries);
                }
                if let Some(indexer) = &$($mut)? sparse.indexer {
                    let IndexerSpec { keys, queries, query_norm, head_weights } = indexer;
                    self.add_compressor(keys);
                    self.matrices.extend([queries].into_iter().chain(head_weights));
                    self.norms.extend(query_norm);
                }
            }

            fn add_compressor(&mut self, spec: &'a $($mut)? CompressorSpec) {
                let CompressorSpec { input, layer_norm, logits, filter, norm, .. } = spec;
                self.matrices.extend([input].into_iter().chain(logits));
                self.norms.extend(norm);
                if let Some(norm) = layer_norm {
                    self.vectors.extend(&$($mut)? norm.weight_and_bias);
                }
                if let Some(filter) = filter {
                    self.add_filter(filter);
                }
            }

            fn add_filter(&mut self, filter: &'a $($mut)? Filter<Slice>) {
                match filter {
                    Filter::Mean { .. } => {}
                    Filter::Softmax { biases, .. } => self.vectors.push(biases),
                    Filter::Convolution { weights, .. } => self.vectors.push(weights),
                }
            }

            fn add_delta(&mut self, spec: &'a $($mut)? DeltaSpec) {
                let DeltaSpec { input, gate, output, gate_bottleneck, log_rates, biases, .. } = spec;
                self.matrices.extend([input, gate, output].into_iter().chain(gate_bottleneck));
                if let Some(factors) = &$($mut)? spec.decay {
                    self.matrices.extend(factors);
                }
                self.norms.push(&$($mut)? spec.norm);
                self.vectors.extend(&$($mut)? spec.convolution);
                self.vectors.extend([log_rates, biases]);
            }

            fn add_ngram(&mut self, spec: &'a $($mut)? NgramSpec) {
                let NgramSpec { table, key, value, key_norm, query_norm, value_norm, .. } = spec;
                self.tables.push(table);
                self.matrices.extend([key, value]);
                self.norms.extend([key_norm, query_norm, value_norm]);
                self.add_filter(&$($mut)? spec.convolution);
                if let Multipliers::Stored(slice) = &$($mut)? spec.hash.multipliers {
                    self.vectors.push(slice);
                }
            }

            fn add_layer_embedding(&mut self, spec: &'a $($mut)? LayerEmbeddingSpec) {
                let LayerEmbeddingSpec { table, projection, projection_norm, gate, output, .. } = spec;
                self.tables.push(table);
                self.matrices.extend([projection, gate, output]);
                self.norms.push(projection_norm);
            }
        }
    };
}

inventory!(Inventory);
inventory!(InventoryMut, mut);
