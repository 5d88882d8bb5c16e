use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use trackyard_kernels::{BLOCK, Device, Dtype, Tensor};

use crate::compressed::{Piece, read_recovery};
use crate::digest::{Reader, Stored};
use crate::leftovers::refuse_leftovers;
use crate::random::{random_recovery, random_slice};
use crate::storage::Storage;
use crate::tensors::Tensors;
use crate::{Digest, Error, LayerId, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Result, Slice};

/// The most weights of a matrix that are read at a time. A track's digest covers each
/// band by itself, so another size would change the digests that clusters have recorded.
const BAND_WEIGHTS: usize = 16 << 20;

/// A spec, and files that hold every tensor that it names in the right shape.
pub struct Model {
    pub spec: ModelSpec,
    /// `None` for random weights.
    tensors: Option<Tensors>,
    track_reads: Mutex<Reader>,
    shard_digests: Mutex<BTreeMap<(LayerId, usize), Digest>>,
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

/// The stored rows that hold all these slices of one tensor.
fn rows_of(slices: &[&Slice]) -> Range<usize> {
    let cover = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    slices.iter().map(|slice| slice.stored_rows()).reduce(cover).unwrap_or_default()
}

fn decode_slices(storage: &Storage, slices: &[&Slice], stored: &mut Stored) -> Result<Vec<Tensor>> {
    let all = rows_of(slices);
    let (mut stored, dtype) = (storage.decode(all.clone(), stored), storage.dtype());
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
    /// The model as a group of so many track `nodes` runs it.
    pub(crate) fn new(spec: ModelSpec, nodes: usize, tensors: Tensors) -> Result<Self> {
        for (slice, _) in spec.slices() {
            match spec.is_compressed() {
                true => Piece::of(&tensors, slice).map(drop)?,
                false => Storage::of(&tensors, slice, spec.quantization).map(drop)?,
            }
        }
        refuse_leftovers(&spec, &tensors)?;
        Ok(Self { tensors: Some(tensors), ..Self::random(spec.for_group(nodes)?) })
    }

    /// Needs no files, and has the same weights every time.
    pub fn random(spec: ModelSpec) -> Self {
        Self { spec, tensors: None, track_reads: Mutex::default(), shard_digests: Mutex::default() }
    }

    /// One for each slice, without its bias.
    pub fn read_weights(&self, slices: &[&Slice]) -> Result<Vec<Tensor>> {
        self.read_unbiased(slices, &mut Reader::default())
    }

    fn read_unbiased(&self, slices: &[&Slice], reader: &mut Reader) -> Result<Vec<Tensor>> {
        let Some(tensors) = &self.tensors else {
            return slices.iter().map(|&slice| naming([slice], random_slice(slice))).collect();
        };
        if self.spec.is_compressed() {
            let pieces = slices.iter().map(|slice| Piece::of(tensors, slice));
            let pieces = pieces.collect::<Result<Vec<_>>>()?;
            let extents: Vec<_> = pieces.iter().flat_map(Piece::extents).collect();
            let mut stored = reader.read(&extents)?;
            return pieces.iter().map(|piece| piece.decode(&mut stored)).collect();
        }
        let runs = slices.chunk_by(|a, b| a.tensor == b.tensor);
        let runs = runs.map(|run| Ok((Storage::of(tensors, run[0], self.spec.quantization)?, run)));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let extents = runs.iter().flat_map(|(storage, run)| storage.extents(&rows_of(run)));
        let (mut stored, mut read) = (reader.read(&extents.collect::<Vec<_>>())?, Vec::new());
        for (storage, run) in runs {
            read.extend(decode_slices(&storage, run, &mut stored)?);
        }
        Ok(read)
    }

    /// One for each slice, with its bias.
    fn read<'a>(
        &self,
        slices: impl IntoIterator<Item = &'a Slice>,
        reader: &mut Reader,
    ) -> Result<Vec<Tensor>> {
        let slices: Vec<_> = slices.into_iter().collect();
        let biases: Vec<_> = slices.iter().filter_map(|slice| slice.bias.as_deref()).collect();
        let mut biases = biases.iter().copied().zip(self.read_unbiased(&biases, reader)?);
        let join = |(slice, weights): (&&Slice, Tensor)| match slice
            .bias
            .as_ref()
            .and_then(|_| biases.next())
        {
            Some((slice, bias)) => naming([slice], weights.with_bias(&bias)),
            None => Ok(weights),
        };
        slices.iter().zip(self.read_unbiased(&slices, reader)?).map(join).collect()
    }

    /// Runs `read`, and counts what it reads towards [`Model::track_digest`].
    fn for_track<T>(&self, read: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
        let mut reader = Reader::default();
        let value = read(&mut reader)?;
        self.track_reads.lock().absorb(reader);
        Ok(value)
    }

    fn read_for_track<'a>(
        &self,
        slices: impl IntoIterator<Item = &'a Slice>,
    ) -> Result<Vec<Tensor>> {
        self.for_track(|reader| self.read(slices, reader))
    }

    /// The digest of the stored bytes of all that has been loaded so far, except routed experts.
    pub fn track_digest(&self) -> Digest {
        self.track_reads.lock().digest()
    }

    /// The latest digest of each shard that has been loaded, by its layer and its index there.
    pub fn shard_digests(&self) -> BTreeMap<(LayerId, usize), Digest> {
        self.shard_digests.lock().clone()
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

    /// Loads a routed expert, and gives the digest of the stored bytes that it was made from.
    pub fn load_shard<D: Device>(
        &self,
        device: &D,
        layer: LayerId,
        expert: usize,
    ) -> Result<(D::Mlp, Digest)> {
        let missing = || Error::missing(&format!("expert {expert} of {layer}"));
        let (mlp, mut reader) =
            (self.spec.shard(layer, expert).ok_or_else(missing)?, Reader::default());
        let (loaded, digest) = (self.read_mlp(device, mlp, &mut reader)?, reader.digest());
        self.shard_digests.lock().insert((layer, expert), digest);
        Ok((loaded, digest))
    }

    fn read_mlp<D: Device>(
        &self,
        device: &D,
        mlp: &MlpSpec,
        reader: &mut Reader,
    ) -> Result<D::Mlp> {
        let mut parts = self.read(mlp.parts(), reader)?;
        let parts = std::array::from_fn(|_| parts.remove(0));
        let mut loaded = naming(mlp.parts(), device.load_mlp(&parts, mlp.formats, mlp.swiglu))?;
        if mlp.recovery_rank > 0 {
            let recovery = match &self.tensors {
                Some(tensors) => read_recovery(tensors, mlp, reader)?,
                None => naming(mlp.parts(), random_recovery(mlp.shape()))?,
            };
            naming(mlp.parts(), device.set_recovery(&mut loaded, &recovery))?;
        }
        Ok(loaded)
    }
}
