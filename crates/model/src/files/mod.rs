//! Weights files, and where each tensor's bytes are in them.
//!
//! Tensors are read by byte range, not mapped: a node touches only its own share, the source never
//! counts as its memory, and a file that shrinks gives an error instead of a signal.
//!
//! Only `header` knows the safetensors layout. GGUF files fill the same [`TensorIndex`].

pub(crate) mod checksums;
mod file_hashes;
mod header;
mod index;
mod location;
mod weights_file;

pub(crate) use self::file_hashes::{FileHashes, HASHED_CHUNK_BYTES, Hash, check_failed, hash};
#[cfg(test)]
pub(crate) use self::header::read_header;
pub(crate) use self::header::{index_files, index_folder, index_safetensors, safetensors_bytes};
pub(crate) use self::index::TensorIndex;
pub(crate) use self::location::{DtypeSet, Extent, Location, read_extents};
pub(crate) use self::weights_file::{WeightsFile, WeightsFiles};
