//! An encoder's weights on a device.

use anyhow::Result;
use trackyard_kernels::{Device, Encoding};
use trackyard_model::{EncoderLayerSpec, EncoderSpec, MatrixSpec, Model, Slice};

pub(super) struct Linear<D: Device> {
    pub packed: D::Matrix,
    /// Of its input.
    pub encoding: Encoding,
}

pub(super) struct Layer<D: Device> {
    pub is_global: bool,
    pub attention_norm: [D::Vector; 2],
    pub qkv: Linear<D>,
    pub output: Linear<D>,
    pub feed_forward_norm: [D::Vector; 2],
    pub up: Linear<D>,
    pub down: Linear<D>,
}

pub(super) struct Weights<D: Device> {
    pub patches: Linear<D>,
    pub positions: Linear<D>,
    pub registers: Option<Linear<D>>,
    pub layers: Vec<Layer<D>>,
    pub final_norm: [D::Vector; 2],
    pub connector: Linear<D>,
}

impl<D: Device> Weights<D> {
    pub fn load(device: &D, model: &Model, spec: &EncoderSpec) -> Result<Self> {
        let linear = |spec: &MatrixSpec| {
            let packed = model.load_matrix(device, spec)?;
            anyhow::Ok(Linear { packed, encoding: spec.format.encoding() })
        };
        let norm = |[weight, bias]: &[Slice; 2]| {
            anyhow::Ok([model.load_vector(device, weight)?, model.load_vector(device, bias)?])
        };
        let layer = |spec: &EncoderLayerSpec| {
            let [qkv, output, up, down] = &spec.matrices;
            Ok(Layer {
                is_global: spec.is_global,
                attention_norm: norm(&spec.norms[0])?,
                qkv: linear(qkv)?,
                output: linear(output)?,
                feed_forward_norm: norm(&spec.norms[1])?,
                up: linear(up)?,
                down: linear(down)?,
            })
        };
        Ok(Self {
            patches: linear(&spec.patches)?,
            positions: linear(&spec.positions)?,
            registers: spec.registers.as_ref().map(linear).transpose()?,
            layers: spec.layers.iter().map(layer).collect::<Result<_>>()?,
            final_norm: norm(&spec.final_norm)?,
            connector: linear(&spec.connector)?,
        })
    }
}
