use trackyard_kernels::{Device, Dtype, Tensor};

use crate::random::random_slice;
use crate::tensors::Tensors;
use crate::{Error, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Result, Slice};

/// A spec, and files that hold every tensor that it names in the right shape.
pub struct Model {
    pub spec: ModelSpec,
    /// `None` for random weights.
    tensors: Option<Tensors>,
}

fn naming<'a, T>(
    slices: impl IntoIterator<Item = &'a Slice>,
    result: trackyard_kernels::Result<T>,
) -> Result<T> {
    result.map_err(|cause| {
        let mut names: Vec<_> = slices.into_iter().map(|slice| slice.tensor.as_str()).collect();
        names.dedup();
        Error::tensor(&names.join(" or "), cause)
    })
}

impl Model {
    pub(crate) fn new(spec: ModelSpec, tensors: Tensors) -> Result<Self> {
        spec.slices().try_for_each(|slice| tensors.check(slice))?;
        Ok(Self { spec, tensors: Some(tensors) })
    }

    /// Needs no files, and has the same weights every time.
    pub fn random(spec: ModelSpec) -> Self {
        Self { spec, tensors: None }
    }

    fn read(&self, slice: &Slice) -> Result<Tensor> {
        match &self.tensors {
            Some(tensors) => tensors.read(slice),
            None => naming([slice], random_slice(slice)),
        }
    }

    pub fn load_norm<D: Device>(&self, device: &D, norm: &NormSpec) -> Result<D::Vector> {
        let weight = match &norm.weight {
            Some(slice) => Ok(self.read(slice)?),
            None => Tensor::new(Dtype::F32, 1, norm.width, 1_f32.to_le_bytes().repeat(norm.width)),
        };
        naming(&norm.weight, weight.and_then(|weight| device.load_vector(&weight)))
    }

    pub fn load_matrix<D: Device>(&self, device: &D, matrix: &MatrixSpec) -> Result<D::Matrix> {
        let parts = matrix.parts.iter().map(|part| self.read(part));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        naming(&matrix.parts, device.load_matrix(&parts, matrix.format))
    }

    pub fn load_mlp<D: Device>(&self, device: &D, mlp: &MlpSpec) -> Result<D::Mlp> {
        let [gate, up, down] = mlp.parts().map(|part| self.read(part));
        naming(mlp.parts(), device.load_mlp(&[gate?, up?, down?], mlp.format))
    }
}
