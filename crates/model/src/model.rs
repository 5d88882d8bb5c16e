//! Loads a model's weights onto a device, and keeps digests of the bytes that they came from.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use trackyard_kernels::{BLOCK, Device, Tensor};

use crate::digest::HashingReader;
use crate::sources::{RandomSource, TensorSource, read_slices};
use crate::{Digest, Error, LayerId, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Result, Slice};

/// The most weights of a matrix that are read at a time, as one band of rows. A track's digest
/// covers each band by itself, so another size would change the digests that clusters recorded.
const BAND_WEIGHTS: usize = 16 << 20;

/// A spec, and a source that holds every tensor that the spec names in the right shape.
pub struct Model {
    pub spec: ModelSpec,
    source: Box<dyn TensorSource>,
    track_reads: Mutex<HashingReader>,
    shard_digests: Mutex<BTreeMap<(LayerId, usize), Digest>>,
}

/// Adds the names of the slices' tensors to an error of the kernels.
fn naming<'a, T>(
    slices: impl IntoIterator<Item = &'a Slice>,
    result: trackyard_kernels::Result<T>,
) -> Result<T> {
    result.map_err(|cause| Error::tensors(slices, cause))
}

impl Model {
    /// Checks the source against the spec, and splits the spec for a group of `nodes` track nodes.
    pub(crate) fn new(
        spec: ModelSpec,
        nodes: usize,
        source: Box<dyn TensorSource>,
    ) -> Result<Self> {
        for (slice, _) in spec.slices() {
            source.locate(&[slice])?;
        }
        source.refuse_leftovers(&spec)?;
        Ok(Self::unchecked(spec.for_group(nodes)?, source))
    }

    /// Returns a model that needs no files, and has the same random weights every time.
    pub fn random(spec: ModelSpec) -> Self {
        Self::unchecked(spec, Box::new(RandomSource))
    }

    fn unchecked(spec: ModelSpec, source: Box<dyn TensorSource>) -> Self {
        Self { spec, source, track_reads: Mutex::default(), shard_digests: Mutex::default() }
    }

    /// Reads one tensor for each slice, without its bias. These reads count towards no digest.
    pub fn read_weights(&self, slices: &[&Slice]) -> Result<Vec<Tensor>> {
        read_slices(&*self.source, slices, &mut HashingReader::default())
    }

    /// Reads one tensor for each slice, with its bias.
    fn read<'a>(
        &self,
        slices: impl IntoIterator<Item = &'a Slice>,
        reader: &mut HashingReader,
    ) -> Result<Vec<Tensor>> {
        let slices: Vec<_> = slices.into_iter().collect();
        let biases: Vec<_> = slices.iter().filter_map(|slice| slice.bias()).collect();
        let mut biases = read_slices(&*self.source, &biases, reader)?.into_iter();
        let weights = read_slices(&*self.source, &slices, reader)?;
        let add_bias = |(slice, weights): (&&Slice, Tensor)| match slice
            .bias()
            .and_then(|bias_slice| Some((bias_slice, biases.next()?)))
        {
            Some((bias_slice, bias)) => naming([bias_slice], weights.with_bias(&bias)),
            None => Ok(weights),
        };
        slices.iter().zip(weights).map(add_bias).collect()
    }

    /// Runs `read`, and counts what it reads towards [`Model::track_digest`].
    fn for_track<T>(&self, read: impl FnOnce(&mut HashingReader) -> Result<T>) -> Result<T> {
        let mut reader = HashingReader::default();
        let value = read(&mut reader)?;
        self.track_reads.lock().merge(reader);
        Ok(value)
    }

    fn read_for_track<'a>(
        &self,
        slices: impl IntoIterator<Item = &'a Slice>,
    ) -> Result<Vec<Tensor>> {
        self.for_track(|reader| self.read(slices, reader))
    }

    /// Returns the digest of the stored bytes of everything loaded so far, except routed experts.
    pub fn track_digest(&self) -> Digest {
        self.track_reads.lock().digest()
    }

    /// Returns the latest digest of each loaded shard, by its layer and its index there.
    pub fn shard_digests(&self) -> BTreeMap<(LayerId, usize), Digest> {
        self.shard_digests.lock().clone()
    }

    /// Reads a slice's rows without their biases, a bounded number at a time.
    pub fn bands(&self, slice: &Slice) -> impl Iterator<Item = Result<Tensor>> {
        let rows = BAND_WEIGHTS.div_ceil(slice.inputs());
        (0..slice.outputs()).step_by(rows).map(move |first| {
            let band = slice.with_outputs(first..slice.outputs().min(first + rows));
            Ok(self.read_weights(&[&band])?.remove(0))
        })
    }

    pub fn load_vector<D: Device>(&self, device: &D, slice: &Slice) -> Result<D::Vector> {
        naming([slice], device.load_vector(&self.read_for_track([slice])?[0]))
    }

    pub fn load_norm<D: Device>(&self, device: &D, norm: &NormSpec) -> Result<D::Vector> {
        let stored = self.read_for_track(&norm.weight)?.pop();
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
            for (first, head) in firsts.zip(self.read_for_track(&spec.parts)?) {
                naming(&spec.parts, device.write_rows(&mut matrix, first, &[head]))?;
            }
            return Ok(matrix);
        }
        let band_rows = (BAND_WEIGHTS / shape.columns).next_multiple_of(BLOCK);
        for first in (0..shape.rows).step_by(band_rows) {
            let band = spec.outputs(first..first + band_rows);
            naming(&band, device.write_rows(&mut matrix, first, &self.read_for_track(&band)?))?;
        }
        Ok(matrix)
    }

    /// Loads a dense feed-forward or a shared expert.
    pub fn load_mlp<D: Device>(&self, device: &D, mlp: &MlpSpec) -> Result<D::Mlp> {
        self.for_track(|reader| self.read_mlp(device, mlp, reader))
    }

    /// Loads a routed expert, and returns the digest of the stored bytes that it was made from.
    pub fn load_shard<D: Device>(
        &self,
        device: &D,
        layer: LayerId,
        expert: usize,
    ) -> Result<(D::Mlp, Digest)> {
        let missing = || Error::missing(&format!("expert {expert} of {layer}"));
        let mlp = self.spec.shard(layer, expert).ok_or_else(missing)?;
        let mut reader = HashingReader::default();
        let loaded = self.read_mlp(device, mlp, &mut reader)?;
        let digest = reader.digest();
        self.shard_digests.lock().insert((layer, expert), digest);
        Ok((loaded, digest))
    }

    fn read_mlp<D: Device>(
        &self,
        device: &D,
        mlp: &MlpSpec,
        reader: &mut HashingReader,
    ) -> Result<D::Mlp> {
        let mut parts = self.read(mlp.parts(), reader)?;
        let parts = std::array::from_fn(|_| parts.remove(0));
        let mut loaded = naming(mlp.parts(), device.load_mlp(&parts, mlp.formats, mlp.swiglu))?;
        if mlp.recovery_rank > 0 {
            let recovery = self.source.read_recovery(mlp, reader)?;
            naming(mlp.parts(), device.set_recovery(&mut loaded, &recovery))?;
        }
        Ok(loaded)
    }
}
