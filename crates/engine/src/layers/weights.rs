//! Loads the weights that layer parts are built from onto a device.

use anyhow::{Result, bail};
use trackyard_kernels::{Device, Encoding, Filter, Norm};
use trackyard_model::{LoraTarget, MatrixSpec, MlpSpec, Model, NormSpec, Slice};

/// Weights in a device's own layout.
pub(crate) struct Packed<T> {
    pub weights: T,
    /// The encoding that the input must have.
    pub encoding: Encoding,
}

pub(crate) struct Linear<D: Device> {
    /// The matrix's runs of rows with one format each. Most matrices have one.
    pub segments: Vec<Packed<D::Matrix>>,
    /// The index of these weights in [`WeightLoader::lora_targets`].
    pub lora_target: usize,
}

impl<D: Device> Linear<D> {
    /// Returns the matrix, for the operations that take only one format.
    pub fn whole(&self) -> Result<&Packed<D::Matrix>> {
        let [only] = &self.segments[..] else { bail!("this matrix must have one weight format") };
        Ok(only)
    }
}

pub(crate) struct Mlp<D: Device> {
    pub packed: Packed<D::Mlp>,
    /// The index of these weights in [`WeightLoader::lora_targets`].
    pub lora_target: usize,
}

pub(crate) struct RmsNorm<D: Device> {
    pub weight: D::Vector,
    pub norm: Norm,
    /// The number of columns that are normalised together.
    width: usize,
}

impl<D: Device> RmsNorm<D> {
    pub fn apply(&self, device: &D, rows: &D::Rows, out: &mut D::Rows) -> Result<()> {
        Ok(device.rms_norm(rows, &self.weight, self.norm, out)?)
    }

    /// Normalises each head in these columns by itself.
    pub fn apply_to_heads(
        &self,
        device: &D,
        rows: &mut D::Rows,
        columns: std::ops::Range<usize>,
    ) -> Result<()> {
        Ok(device.norm_heads(rows, columns, self.width, &self.weight, self.norm.epsilon)?)
    }
}

pub(crate) struct WeightLoader<'a, D> {
    pub device: &'a D,
    pub model: &'a Model,
    /// Everything loaded so far that an adapter may change.
    pub lora_targets: Vec<LoraTarget>,
}

impl<'a, D: Device> WeightLoader<'a, D> {
    pub fn new(device: &'a D, model: &'a Model) -> Self {
        Self { device, model, lora_targets: Vec::new() }
    }

    fn add_target(&mut self, target: LoraTarget) -> usize {
        self.lora_targets.push(target);
        self.lora_targets.len() - 1
    }

    pub fn linear(&mut self, spec: &MatrixSpec) -> Result<Linear<D>> {
        let load = |segment: &MatrixSpec| {
            let weights = self.model.load_matrix(self.device, segment)?;
            Ok(Packed { weights, encoding: segment.format.encoding() })
        };
        let segments = spec.segments().iter().map(load).collect::<Result<_>>()?;
        Ok(Linear { segments, lora_target: self.add_target(LoraTarget::Matrix(spec.clone())) })
    }

    pub fn mlp(&mut self, spec: &MlpSpec) -> Result<Mlp<D>> {
        let weights = self.model.load_mlp(self.device, spec)?;
        let packed = Packed { weights, encoding: spec.formats[0].encoding() };
        Ok(Mlp { packed, lora_target: self.add_target(LoraTarget::Mlp(spec.clone().into())) })
    }

    pub fn norm(&self, spec: &NormSpec) -> Result<RmsNorm<D>> {
        Ok(RmsNorm {
            weight: self.model.load_norm(self.device, spec)?,
            norm: spec.norm,
            width: spec.width,
        })
    }

    pub fn vector(&self, slice: &Slice) -> Result<D::Vector> {
        Ok(self.model.load_vector(self.device, slice)?)
    }

    pub fn filter(&self, spec: &Filter<Slice>) -> Result<Filter<D::Vector>> {
        spec.try_map(|slice| self.vector(slice))
    }

    pub fn optional_linear(&mut self, spec: &Option<MatrixSpec>) -> Result<Option<Linear<D>>> {
        spec.as_ref().map(|spec| self.linear(spec)).transpose()
    }

    pub fn optional_norm(&self, spec: &Option<NormSpec>) -> Result<Option<RmsNorm<D>>> {
        spec.as_ref().map(|spec| self.norm(spec)).transpose()
    }

    pub fn optional_vector(&self, slice: &Option<Slice>) -> Result<Option<D::Vector>> {
        slice.as_ref().map(|slice| self.vector(slice)).transpose()
    }
}
