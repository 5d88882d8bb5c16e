//! Weights on the GPU, which packs them itself. `weights.cuh` has the layout.

use std::sync::Arc;

use super::buffer::Buffer;
use super::compile::{Program, source};
use super::driver::Address;
use super::product::Products;
use super::queue::Queue;
use super::{Cuda, mirrored};
use crate::error::check_shape;
use crate::format::BLOCK;
use crate::tensor::Source;
use crate::{Dtype, Error, Result, WeightFormat};

pub(super) const PANEL_ROWS: usize = 16;
/// The most of a checkpoint that is on the GPU at a time, unless one panel is larger.
const SLAB_BYTES: usize = 16 << 20;

pub(super) fn program() -> Program<1> {
    let (source, constants) = (source!("pack.cu"), Vec::new());
    Program { source, kernels: ["pack"], threads: 256, shared_bytes: 0, constants }
}

mirrored! {
    struct MatrixView { weights: Address, panels: u32, blocks: u32, bits: u32, unused: u32 }
    struct SourceRow { offset_bytes: u32, dtype: u32 }
    struct Pack { source: Address, rows: Address, out: Address, unfit: Address, columns: u32, bits: u32 }
}

pub(super) fn bits(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Bf16 => 16,
        WeightFormat::Q8 => 8,
        WeightFormat::Q4 => 4,
    }
}

pub(super) fn panel_bytes(format: WeightFormat, columns: usize) -> usize {
    format.matrix_bytes(BLOCK, columns) / (BLOCK / PANEL_ROWS)
}

/// What packing reuses from matrix to matrix.
#[derive(Default)]
pub(super) struct Slab {
    source: Buffer,
    rows: Buffer,
    unfit: Buffer,
}

pub struct Matrix {
    pub(super) format: WeightFormat,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) products: Arc<Products>,
    weights: Buffer,
}

/// The rows' bytes, and where each row of their panels is in them.
fn gather(sources: &[Source]) -> (Vec<u8>, Vec<SourceRow>) {
    let mut bytes = Vec::new();
    let mut rows = vec![SourceRow::default(); sources.len().next_multiple_of(PANEL_ROWS)];
    for (row, source) in rows.iter_mut().zip(sources) {
        let Some((tensor, index)) = source else { continue };
        let dtype = match tensor.dtype {
            Dtype::Bf16 => 1,
            Dtype::F16 => 2,
            Dtype::F32 => 3,
        };
        *row = SourceRow { offset_bytes: bytes.len() as u32, dtype };
        bytes.extend_from_slice(tensor.row_bytes(*index));
        bytes.resize(bytes.len().next_multiple_of(size_of::<f32>()), 0);
    }
    (bytes, rows)
}

impl Matrix {
    /// Every source must have `columns` columns.
    pub(super) fn pack(
        cuda: &Cuda,
        sources: &[Source],
        columns: usize,
        format: WeightFormat,
    ) -> Result<Self> {
        let (queue, panel_bytes) = (&cuda.queue, panel_bytes(format, columns));
        let products = cuda.products(format)?;
        let weights = Buffer::new(queue, sources.len().div_ceil(PANEL_ROWS) * panel_bytes)?;
        let slab_panels = (SLAB_BYTES / (PANEL_ROWS * columns.max(1) * size_of::<f32>())).max(1);
        let mut slab = super::lock(&cuda.slab);
        let mut unfit = [0; 4];
        slab.unfit.write(queue, &unfit)?;
        for (index, sources) in sources.chunks(slab_panels * PANEL_ROWS).enumerate() {
            let (bytes, rows) = gather(sources);
            let pack = Pack {
                source: slab.source.write(queue, &bytes)?,
                rows: slab.rows.write(queue, bytemuck::cast_slice(&rows))?,
                out: weights.address + (index * slab_panels * panel_bytes) as u64,
                unfit: slab.unfit.address,
                columns: columns as u32,
                bits: bits(format) as u32,
            };
            queue.launch(cuda.kernels.pack, [rows.len() / PANEL_ROWS, 1], &pack);
        }
        queue.download([(slab.unfit.address, &mut unfit[..])])?;
        if unfit != [0; 4] {
            return Err(Error::NonFinite(format.name()));
        }
        Ok(Self { format, rows: sources.len(), columns, products, weights })
    }

    pub(super) fn import(
        cuda: &Cuda,
        (rows, columns): (usize, usize),
        format: WeightFormat,
        packed: &[u8],
    ) -> Result<Self> {
        let bytes = rows.div_ceil(PANEL_ROWS) * panel_bytes(format, columns);
        check_shape("import_mlp", "bytes", bytes, packed.len())?;
        let mut weights = Buffer::new(&cuda.queue, bytes)?;
        weights.write(&cuda.queue, packed)?;
        Ok(Self { format, rows, columns, products: cuda.products(format)?, weights })
    }

    pub(super) fn export(&self, queue: &Queue, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + self.panels() * panel_bytes(self.format, self.columns), 0);
        queue.download([(self.weights.address, &mut out[start..])])
    }

    pub(super) fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS)
    }

    pub(super) fn view(&self) -> MatrixView {
        MatrixView {
            weights: self.weights.address,
            panels: self.panels() as u32,
            blocks: self.columns.div_ceil(BLOCK) as u32,
            bits: bits(self.format) as u32,
            unused: 0,
        }
    }
}
