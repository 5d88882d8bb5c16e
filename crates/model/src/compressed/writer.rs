//! Writes the files of a compressed checkpoint, each whole or not at all.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype as Type;
use safetensors::tensor::TensorView;
use serde_json::json;
use trackyard_kernels::{Dtype, Form, Tensor};

use super::pieces::{EXPAND, FLOATS, PALETTE, PALETTE_SHAPE, SHRINK, piece_name};
use crate::disk::write_whole;
use crate::files::{checksums, index_files, index_folder};
use crate::folder::INDEX_FILE;
use crate::{Error, Result, Slice};

/// A recovery adapter: two row-major factors whose product is added to a quantized matrix.
#[derive(Default)]
pub struct Recovery {
    /// The first factor, with a row for each rank and a column for each input.
    pub shrink: Vec<f32>,
    /// The second factor, with a row for each output and a column for each rank. The gate
    /// projection's outputs come before those of the up projection.
    pub expand: Vec<f32>,
}

struct Entry {
    dtype: Type,
    shape: [usize; 2],
    bytes: Vec<u8>,
}

/// The pieces of one safetensors file, collected in memory until they are saved.
#[derive(Default)]
pub struct PieceFile(BTreeMap<String, Entry>);

impl PieceFile {
    /// Appends rows to the slice's piece. They are all of its outputs, or the next ones.
    pub fn add(&mut self, slice: &Slice, rows: Tensor) {
        let (kind, dtype, columns) = match rows.form() {
            Form::Floats(Dtype::Bf16) => (FLOATS, Type::BF16, rows.columns()),
            Form::Floats(Dtype::F16) => (FLOATS, Type::F16, rows.columns()),
            Form::Floats(Dtype::F32) => (FLOATS, Type::F32, rows.columns()),
            Form::Coded(format, palette) => {
                if format.is_palette() {
                    self.0.insert(
                        piece_name(slice, PALETTE),
                        Entry {
                            dtype: Type::I8,
                            shape: PALETTE_SHAPE,
                            bytes: bytemuck::bytes_of(&palette).into(),
                        },
                    );
                }
                (format.name(), Type::U8, format.stored_row_bytes(rows.columns()))
            }
        };
        let empty = Entry { dtype, shape: [slice.outputs(), columns], bytes: Vec::new() };
        self.0.entry(piece_name(slice, kind)).or_insert(empty).bytes.extend(rows.into_bytes());
    }

    /// Adds a recovery adapter, named after `first`, which is the gate or the down projection.
    pub fn add_recovery(&mut self, first: &Slice, Recovery { shrink, expand }: &Recovery) {
        let rank = shrink.len() / first.inputs();
        for (kind, values, columns) in [(SHRINK, shrink, first.inputs()), (EXPAND, expand, rank)] {
            let bytes = values.iter().flat_map(|&value| half::bf16::from_f32(value).to_le_bytes());
            self.0.insert(
                piece_name(first, kind),
                Entry {
                    dtype: Type::BF16,
                    shape: [values.len() / columns, columns],
                    bytes: bytes.collect(),
                },
            );
        }
    }

    pub fn join(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let digits = self.0.iter().map(|(name, entry)| checksums::of(name, &entry.bytes));
        let metadata = [(checksums::KEY.into(), digits.collect())].into();
        let views = self.0.iter().map(|(name, Entry { dtype, shape, bytes })| {
            TensorView::new(*dtype, shape.into(), bytes).map(|view| (name, view))
        });
        let views = views.collect::<std::result::Result<Vec<_>, _>>();
        let bytes = views.and_then(|views| safetensors::serialize(views, Some(metadata)));
        write_whole(path, &bytes.map_err(|cause| Error::file(path, cause))?)
    }
}

/// Checks these files of the folder against their checksums, and writes the index of their tensors.
/// Returns the value for [`crate::Compression::digest`].
pub fn write_index(folder: &Path, files: &[String]) -> Result<String> {
    let mut map = BTreeMap::new();
    for file in files {
        let index = index_files(folder, [file.clone()])?;
        for name in index.names() {
            index.find(name)?.read_whole()?;
            map.insert(name.to_owned(), file);
        }
    }
    write_whole(&folder.join(INDEX_FILE), json!({"weight_map": map}).to_string().as_bytes())?;
    index_folder(folder)?.checksums_digest()
}
