//! Writes the files of a compressed checkpoint, each whole or not at all.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype as Type;
use safetensors::tensor::TensorView;
use serde_json::json;
use trackyard_kernels::{Dtype, Form, Tensor};

use super::checksums;
use super::pieces::{EXPAND, FLOATS, PALETTE, Recovery, SHRINK, name};
use crate::file::write_whole;
use crate::tensors::{INDEX_FILE, Tensors};
use crate::{Error, Result, Slice};

#[derive(Default)]
pub struct PieceFile(BTreeMap<String, (Type, [usize; 2], Vec<u8>)>);

impl PieceFile {
    /// `rows` are all the slice's outputs, or the next of them.
    pub fn add(&mut self, slice: &Slice, rows: Tensor) {
        let (kind, dtype, columns) = match rows.form() {
            Form::Floats(Dtype::Bf16) => (FLOATS, Type::BF16, rows.columns()),
            Form::Floats(Dtype::F16) => (FLOATS, Type::F16, rows.columns()),
            Form::Floats(Dtype::F32) => (FLOATS, Type::F32, rows.columns()),
            Form::Coded(format, palette) => {
                if format.is_palette() {
                    self.0.insert(
                        name(slice, PALETTE),
                        (Type::I8, [2, 16], bytemuck::bytes_of(&palette).into()),
                    );
                }
                (format.name(), Type::U8, format.stored_row_bytes(rows.columns()))
            }
        };
        let entry = self.0.entry(name(slice, kind));
        entry
            .or_insert((dtype, [slice.outputs(), columns], Vec::new()))
            .2
            .extend(rows.into_bytes());
    }

    /// `first` is the gate projection or the down one.
    pub fn add_recovery(&mut self, first: &Slice, Recovery { shrink, expand }: &Recovery) {
        let rank = shrink.len() / first.inputs();
        for (kind, values, columns) in [(SHRINK, shrink, first.inputs()), (EXPAND, expand, rank)] {
            let bytes = values.iter().flat_map(|&value| half::bf16::from_f32(value).to_le_bytes());
            self.0.insert(
                name(first, kind),
                (Type::BF16, [values.len() / columns, columns], bytes.collect()),
            );
        }
    }

    pub fn join(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let digits = self.0.iter().map(|(name, (.., bytes))| checksums::of(name, bytes));
        let metadata = [(checksums::KEY.into(), digits.collect())].into();
        let views = self.0.iter().map(|(name, (dtype, shape, bytes))| {
            TensorView::new(*dtype, shape.into(), bytes).map(|view| (name, view))
        });
        let views = views.collect::<std::result::Result<Vec<_>, _>>();
        let bytes = views.and_then(|views| safetensors::serialize(views, Some(metadata)));
        write_whole(path, &bytes.map_err(|cause| Error::file(path, cause))?)
    }
}

/// Checks these files of the folder and lists their tensors. Returns the config's digest.
pub fn write_index(folder: &Path, files: &[String]) -> Result<String> {
    let mut map = BTreeMap::new();
    for file in files {
        let tensors = Tensors::named(folder, [file.clone()])?;
        for name in tensors.names() {
            let location = tensors.find(name)?;
            location.read(0, location.bytes())?;
            map.insert(name.to_owned(), file);
        }
    }
    write_whole(&folder.join(INDEX_FILE), json!({"weight_map": map}).to_string().as_bytes())?;
    Tensors::in_folder(folder)?.digest()
}
