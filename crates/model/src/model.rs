//! Loads a model's weights onto a device, and keeps digests of the bytes that they came from.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use trackyard_kernels::{BLOCK, Device, Tensor};

use crate::digest::HashingReader;
use crate::sources::{RandomSource, TensorSource, read_slices, with_skew_bias};
use crate::stored::whole_numbers::{DIGITS, from_digits};
use crate::{
    Digest, Error, LayerId, MatrixSpec, MlpSpec, ModelSpec, NormSpec, Result, Slice, Table,
    TableSpec,
};

/// The most weights of a matrix that are read at a time, as one band of rows. A track's digest
/// covers each band by itself, so another size would change the digests that clusters recorded.
const BAND_WEIGHTS: usize = 16 << 20;

/// A spec, and a source that holds every tensor that the spec names in the right shape.
pub struct Model {
    pub spec: ModelSpec,
    source: Arc<dyn TensorSource>,
    track_reads: Mutex<HashingReader>,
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
        Self::random_with_skew(spec, 0.0)
    }

    /// Returns a random model whose gates favour some experts. A `skew` of 1 is about Granite's.
    pub fn random_with_skew(mut spec: ModelSpec, skew: f32) -> Self {
        if skew > 0.0 {
            let gates = spec.experts.values_mut().flat_map(|layer| &mut layer.gate.parts);
            gates.for_each(|gate| *gate = with_skew_bias(gate));
        }
        Self::unchecked(spec, Box::new(RandomSource { skew }))
    }

    fn unchecked(spec: ModelSpec, source: Box<dyn TensorSource>) -> Self {
        Self { spec, source: source.into(), track_reads: Mutex::default() }
    }

    /// Returns the checkpoint's layer for multi-token prediction, or an error if it has only a part
    /// of one. What is read of it counts towards no digest of this model.
    pub fn prediction_layer(&self) -> Result<Option<Self>> {
        let Some(spec) = self.spec.prediction.as_deref().cloned() else { return Ok(None) };
        for (slice, _) in spec.slices() {
            self.source.locate(&[slice])?;
        }
        Ok(Some(Self { spec, source: self.source.clone(), track_reads: Mutex::default() }))
    }

    /// Reads one tensor for each slice, without its bias. These reads count towards no digest.
    pub fn read_weights(&self, slices: &[&Slice]) -> Result<Vec<Tensor>> {
        read_slices(&*self.source, slices, &mut HashingReader::off())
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

    /// Loads slices with equally many rows as one vector, in which they lie side by side.
    pub fn load_joined<D: Device>(&self, device: &D, slices: &[Slice]) -> Result<D::Vector> {
        let parts = slices.iter().map(|it| self.load_floats(it)).collect::<Result<Vec<_>>>()?;
        let rows = (0..slices[0].outputs()).flat_map(|row| {
            parts
                .iter()
                .zip(slices)
                .flat_map(move |(all, it)| &all[row * it.inputs()..][..it.inputs()])
        });
        let values: Vec<_> = rows.copied().collect();
        naming(
            slices,
            Tensor::from_floats(&values, values.len()).and_then(|it| device.load_vector(&it)),
        )
    }

    /// Loads a slice into the host's memory.
    pub fn load_floats(&self, slice: &Slice) -> Result<Vec<f32>> {
        naming([slice], self.read_for_track([slice])?[0].to_floats())
    }

    /// Loads a slice of whole numbers into the host's memory, and checks their range.
    pub fn load_numbers(&self, slice: &Slice) -> Result<Vec<u64>> {
        let numbers: Vec<_> = self.load_floats(slice)?.chunks(DIGITS).map(from_digits).collect();
        let limit = slice.number_limit.unwrap_or(0);
        if numbers.iter().any(|&number| number >= limit) {
            let cause = format!("it has a number that is negative, or not below {limit}");
            return Err(Error::tensor(&slice.tensor, cause));
        }
        Ok(numbers)
    }

    /// Returns a reader of a table's rows. They count towards no digest, since few are ever read.
    pub fn open_table(&self, spec: &TableSpec) -> Table {
        Table { source: self.source.clone(), spec: spec.clone() }
    }

    /// Returns the files that hold tables.
    pub(crate) fn table_files(&self) -> Result<BTreeSet<PathBuf>> {
        let mut paths = BTreeSet::new();
        for first_row in self.spec.tables().map(|slice| slice.with_outputs(0..1)) {
            for located in self.source.locate(&[&first_row])? {
                paths.extend(located.extents().iter().map(|it| it.location.file.path.clone()));
            }
        }
        Ok(paths)
    }

    pub fn load_norm<D: Device>(&self, device: &D, norm: &NormSpec) -> Result<D::Vector> {
        let stored = self.read_for_track(&norm.weight)?.pop();
        let load = || {
            let mut weight = stored.map_or(Ok(vec![1.0; norm.width]), |it| it.to_floats())?;
            weight.iter_mut().for_each(|weight| *weight = (*weight + norm.offset) * norm.factor);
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
        let mut reader = HashingReader::default();
        let loaded = self.read_mlp(device, self.shard(layer, expert)?, &mut reader)?;
        Ok((loaded, reader.digest()))
    }

    /// Loads a routed expert that no other node will hold, and that therefore needs no digest.
    pub fn load_own_shard<D: Device>(
        &self,
        device: &D,
        layer: LayerId,
        expert: usize,
    ) -> Result<D::Mlp> {
        self.read_mlp(device, self.shard(layer, expert)?, &mut HashingReader::off())
    }

    fn shard(&self, layer: LayerId, expert: usize) -> Result<&MlpSpec> {
        let missing = || Error::missing(&format!("expert {expert} of {layer}"));
        self.spec.shard(layer, expert).ok_or_else(missing)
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
