//! A track's own weights on its device: everything but the routed experts.

use trackyard_kernels::Device;
use trackyard_model::{FeedForwardSpec, LayerSpec, Model, Result};

pub(crate) struct Weights<D: Device> {
    pub embedding: D::Matrix,
    pub layers: Vec<LayerWeights<D>>,
    pub final_norm: D::Vector,
    pub output: Option<D::Matrix>,
}

pub(crate) struct LayerWeights<D: Device> {
    pub attention_norm: D::Vector,
    pub qkv: D::Matrix,
    pub attention_output: D::Matrix,
    pub feed_forward_norm: D::Vector,
    pub feed_forward: FeedForward<D>,
}

pub(crate) enum FeedForward<D: Device> {
    Dense(D::Mlp),
    Gate(D::Matrix),
}

impl<D: Device> Weights<D> {
    pub fn load(device: &D, model: &Model) -> Result<Self> {
        let layer = |spec: &LayerSpec| {
            Ok(LayerWeights {
                attention_norm: model.load_vector(device, &spec.attention_norm)?,
                qkv: model.load_matrix(device, &spec.attention.qkv)?,
                attention_output: model.load_matrix(device, &spec.attention.output)?,
                feed_forward_norm: model.load_vector(device, &spec.feed_forward_norm)?,
                feed_forward: match &spec.feed_forward {
                    FeedForwardSpec::Dense(mlp) => FeedForward::Dense(model.load_mlp(device, mlp)?),
                    FeedForwardSpec::Experts(experts) => {
                        FeedForward::Gate(model.load_matrix(device, &experts.gate)?)
                    }
                },
            })
        };
        let spec = &model.spec;
        Ok(Self {
            embedding: model.load_matrix(device, &spec.embedding)?,
            layers: spec.layers.iter().map(layer).collect::<Result<_>>()?,
            final_norm: model.load_vector(device, &spec.final_norm)?,
            output: spec.output.as_ref().map(|m| model.load_matrix(device, m)).transpose()?,
        })
    }
}
