use std::ops::Range;

use trackyard_kernels::{BLOCK, Device, Dtype, Tensor};

use crate::compressed::{Piece, read_recovery};
use crate::random::{random_recovery, random_slice};
use crate::storage::Storage;
use crate::tensors::Tensors;
use crate::{Error, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Result, Slice};

/// The most weights of a matrix that are read at a time.
const BAND_WEIGHTS: usize = 16 << 20;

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

/// Of slices of one tensor, which take one read.
fn read_together(storage: &Storage, slices: &[&Slice]) -> Result<Vec<Tensor>> {
    let cover = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    let all = slices.iter().map(|slice| slice.stored_rows()).reduce(cover).unwrap_or_default();
    let (mut stored, dtype) = (storage.read(all.clone())?, storage.dtype());
    let tensor = |slice: &&Slice| {
        let (rows, row_bytes) = (slice.stored_rows(), slice.stored_columns() * dtype.bytes());
        let own = (rows.start - all.start) * row_bytes..(rows.end - all.start) * row_bytes;
        let bytes = match dtype {
            _ if slices.len() == 1 && slice.is_as_stored() => std::mem::take(&mut stored),
            Dtype::F32 => slice.arrange::<4>(&stored[own]),
            Dtype::Bf16 | Dtype::F16 => slice.arrange::<2>(&stored[own]),
        };
        naming([*slice], Tensor::new(dtype, slice.outputs(), slice.inputs(), bytes))
    };
    slices.iter().map(tensor).collect()
}

impl Model {
    pub(crate) fn new(spec: ModelSpec, tensors: Tensors) -> Result<Self> {
        for (slice, _) in spec.slices() {
            match spec.is_compressed() {
                true => Piece::of(&tensors, slice).map(drop)?,
                false => Storage::of(&tensors, slice, spec.quantization).map(drop)?,
            }
        }
        Ok(Self { spec, tensors: Some(tensors) })
    }

    /// Needs no files, and has the same weights every time.
    pub fn random(spec: ModelSpec) -> Self {
        Self { spec, tensors: None }
    }

    /// One for each slice, without its bias.
    pub fn read_weights(&self, slices: &[&Slice]) -> Result<Vec<Tensor>> {
        let Some(tensors) = &self.tensors else {
            return slices.iter().map(|&slice| naming([slice], random_slice(slice))).collect();
        };
        if self.spec.is_compressed() {
            return slices.iter().map(|slice| Piece::of(tensors, slice)?.read()).collect();
        }
        let mut read = Vec::new();
        for run in slices.chunk_by(|a, b| a.tensor == b.tensor) {
            read.extend(read_together(
                &Storage::of(tensors, run[0], self.spec.quantization)?,
                run,
            )?);
        }
        Ok(read)
    }

    /// One for each slice, with its bias.
    fn read<'a>(&self, slices: impl IntoIterator<Item = &'a Slice>) -> Result<Vec<Tensor>> {
        let slices: Vec<_> = slices.into_iter().collect();
        let biases: Vec<_> = slices.iter().filter_map(|slice| slice.bias.as_deref()).collect();
        let mut biases = biases.iter().copied().zip(self.read_weights(&biases)?);
        let join = |(slice, weights): (&&Slice, Tensor)| match slice
            .bias
            .as_ref()
            .and_then(|_| biases.next())
        {
            Some((slice, bias)) => naming([slice], weights.with_bias(&bias)),
            None => Ok(weights),
        };
        slices.iter().zip(self.read_weights(&slices)?).map(join).collect()
    }

    /// A slice's rows without their biases, a bounded number at a time.
    pub fn bands(&self, slice: &Slice) -> impl Iterator<Item = Result<Tensor>> {
        let rows = BAND_WEIGHTS.div_ceil(slice.inputs());
        (0..slice.outputs()).step_by(rows).map(move |first| {
            let band = slice.with_outputs(first..slice.outputs().min(first + rows));
            Ok(self.read_weights(&[&band])?.remove(0))
        })
    }

    pub fn load_vector<D: Device>(&self, device: &D, slice: &Slice) -> Result<D::Vector> {
        naming([slice], device.load_vector(&self.read([slice])?[0]))
    }

    pub fn load_norm<D: Device>(&self, device: &D, norm: &NormSpec) -> Result<D::Vector> {
        let stored = self.read(&norm.weight)?.pop();
        let load = || {
            let mut weight = stored.map_or(Ok(vec![1.0; norm.width]), |it| it.to_floats())?;
            weight.iter_mut().for_each(|weight| *weight += norm.offset);
            device.load_vector(&Tensor::from_floats(&weight, norm.width)?)
        };
        naming(&norm.weight, load())
    }

    pub fn load_matrix<D: Device>(&self, device: &D, spec: &MatrixSpec) -> Result<D::Matrix> {
        let shape = spec.shape();
        let mut matrix = naming(&spec.parts, device.new_matrix(shape))?;
        if spec.is_by_head {
            let firsts = (0..).step_by(shape.rows / spec.parts.len());
            for (first, head) in firsts.zip(self.read(&spec.parts)?) {
                naming(&spec.parts, device.write_rows(&mut matrix, first, &[head]))?;
            }
            return Ok(matrix);
        }
        let band_rows = (BAND_WEIGHTS / shape.columns).next_multiple_of(BLOCK);
        for first in (0..shape.rows).step_by(band_rows) {
            let band = spec.outputs(first..first + band_rows);
            naming(&band, device.write_rows(&mut matrix, first, &self.read(&band)?))?;
        }
        Ok(matrix)
    }

    pub fn load_mlp<D: Device>(&self, device: &D, mlp: &MlpSpec) -> Result<D::Mlp> {
        let mut parts = self.read(mlp.parts())?;
        let parts = std::array::from_fn(|_| parts.remove(0));
        let mut loaded = naming(mlp.parts(), device.load_mlp(&parts, mlp.formats, mlp.swiglu))?;
        if mlp.recovery_rank > 0 {
            let recovery = match &self.tensors {
                Some(tensors) => read_recovery(tensors, mlp)?,
                None => naming(mlp.parts(), random_recovery(mlp.shape()))?,
            };
            naming(mlp.parts(), device.set_recovery(&mut loaded, &recovery))?;
        }
        Ok(loaded)
    }
}
