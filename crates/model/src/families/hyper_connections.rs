//! Manifold-constrained hyper-connections (mHC), as DeepSeek V4 and GLM-5.3 have them.

use serde::Deserialize;
use trackyard_kernels::{Balance, MAX_STREAMS};

use super::decoder::Decoder;
use super::layer::{Layer, LayerParts};
use crate::config::{check_size, positive};
use crate::{MatrixSpec, NormSpec, Slice, StreamsSpec};

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct HyperConnections {
    pub hc_mult: usize,
    hc_sinkhorn_iters: usize,
    hc_eps: f32,
}

impl Default for HyperConnections {
    fn default() -> Self {
        Self { hc_mult: 4, hc_sinkhorn_iters: 20, hc_eps: 1e-6 }
    }
}

impl HyperConnections {
    pub fn read(decoder: &Decoder) -> Result<Self, String> {
        let own: Self = decoder.options()?;
        check_size("hc_mult", own.hc_mult, MAX_STREAMS)?;
        check_size("hc_sinkhorn_iters", own.hc_sinkhorn_iters, 1 << 10)?;
        positive("hc_eps", own.hc_eps).map(|_| own)
    }

    /// Returns the connections whose tensors start with `prefix`. Unless they write, they only
    /// merge the streams.
    pub fn streams(&self, decoder: &Decoder, prefix: &str, writes: bool) -> StreamsSpec {
        let streams = self.hc_mult;
        let (count, kinds) = if writes { ((2 + streams) * streams, 3) } else { (streams, 1) };
        let width = streams * decoder.config.hidden_size;
        let tensor = |name: &str, shape: &[usize]| Slice::whole(format!("{prefix}_{name}"), shape);
        StreamsSpec::Balanced {
            norm: NormSpec::unweighted(width, decoder.config.rms_norm_eps),
            logits: MatrixSpec::new(tensor("fn", &[count, width]), decoder.input.formats.gate),
            biases: tensor("base", &[count]),
            scales: tensor("scale", &[kinds]),
            settings: Balance { streams, iterations: self.hc_sinkhorn_iters, epsilon: self.hc_eps },
        }
    }

    /// Connects a layer's two halves to the streams.
    pub fn connect(&self, layer: &Layer, mut halves: LayerParts) -> LayerParts {
        for (part, name) in halves.parts.iter_mut().zip(["hc_attn", "hc_ffn"]) {
            part.streams = Some(self.streams(layer.decoder, &layer.name(name), true));
        }
        halves
    }
}
