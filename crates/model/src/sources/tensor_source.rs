//! The trait that separates a model from the container that stores its tensors.

use trackyard_kernels::{LoraUpdate, Tensor};

use super::located::Located;
use crate::digest::HashingReader;
use crate::{Error, MlpSpec, ModelSpec, Result, Slice};

/// A container of tensors. It translates the names and layouts that families use into its own.
pub(crate) trait TensorSource: Send + Sync {
    /// Returns whether the source has a tensor, so that a family can choose among spellings.
    fn has(&self, tensor: &str) -> bool;

    /// Finds the stored tensors that hold these slices, without their biases, and checks their
    /// types and shapes. It reads no weights. The results cover the slices in their order.
    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>>;

    /// Refuses a spec that does not account for what the source stores. The spec must not have
    /// been split for a track group yet.
    ///
    /// A config with too few layers, or without a bias or a recovery adapter, still finds every
    /// tensor that it names. Only the tensors that are left over show that it is another model's.
    fn refuse_leftovers(&self, spec: &ModelSpec) -> Result<()>;

    /// Reads the recovery adapter of a feed-forward whose `recovery_rank` is not zero.
    fn read_recovery(&self, mlp: &MlpSpec, _reader: &mut HashingReader) -> Result<LoraUpdate> {
        Err(Error::tensor(&mlp.gate.tensor, "the checkpoint has no recovery adapter for it"))
    }
}

/// Reads one tensor for each slice, without its bias. All byte ranges are asked for in one batch,
/// so that neighbours in a file on the hub take one request.
pub(crate) fn read_slices(
    source: &dyn TensorSource,
    slices: &[&Slice],
    reader: &mut HashingReader,
) -> Result<Vec<Tensor>> {
    read_located(&source.locate(slices)?, reader)
}

/// Reads as [`read_slices`] does, but not what lies between two slices of one tensor.
pub(crate) fn read_apart(
    source: &dyn TensorSource,
    slices: &[Slice],
    reader: &mut HashingReader,
) -> Result<Vec<Tensor>> {
    let mut located = Vec::new();
    for slice in slices {
        located.extend(source.locate(&[slice])?);
    }
    read_located(&located, reader)
}

fn read_located(located: &[Located], reader: &mut HashingReader) -> Result<Vec<Tensor>> {
    let extents: Vec<_> = located.iter().flat_map(Located::extents).collect();
    let mut bytes = reader.read(&extents)?;
    let mut tensors = Vec::new();
    for located in located {
        tensors.extend(located.decode(&mut bytes)?);
    }
    Ok(tensors)
}
