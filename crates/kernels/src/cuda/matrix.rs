//! Weights on the GPU. `weights.cuh` has the layout.

use std::sync::Arc;

use super::arrange::arrange;
use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::queue::Queue;
use super::tiles::{ProductKernels, format_id};
use crate::error::check_shape;
use crate::format::{BLOCK, PANEL_ROWS};
use crate::tensor::{Source, TensorRow, bias_of, check_forms};
use crate::{Dtype, Error, Form, MatrixShape, Result, WeightFormat};

/// The most bytes of a checkpoint that are on the GPU at a time, unless one panel is larger.
const PACK_CHUNK_BYTES: usize = 16 << 20;

mirrored! {
    struct MatrixView { weights: Address, panels: u32, blocks: u32, bits: u32, has_bias: u32 }
    struct SourceRow { offset_bytes: u32, dtype: u32 }
    struct Pack {
        source: Address,
        rows: Address,
        out: Address,
        unfit: Address,
        columns: u32,
        bits: u32,
    }
}

pub struct Matrix {
    pub(super) shape: MatrixShape,
    pub(super) products: Arc<ProductKernels>,
    weights: Buffer,
}

/// Returns the rows' bytes, and where each row of their panels is in them. Returns `None` if any
/// row is in `format` already. Rows of other formats are dequantized.
fn gather(sources: &[Source], format: WeightFormat) -> Option<(Vec<u8>, Vec<SourceRow>)> {
    let mut bytes = Vec::new();
    let mut rows = vec![SourceRow::default(); sources.len().next_multiple_of(PANEL_ROWS)];
    for (row, source) in rows.iter_mut().zip(sources) {
        let Some(TensorRow { tensor, row: index }) = *source else { continue };
        let dtype = match tensor.form() {
            Form::Floats(Dtype::Bf16) => 1,
            Form::Floats(Dtype::F16) => 2,
            form if form.is_coded_as(format) => return None,
            Form::Floats(Dtype::F32) | Form::Coded(..) => 3,
        };
        *row = SourceRow { offset_bytes: bytes.len() as u32, dtype };
        if let Form::Coded(..) = tensor.form() {
            let mut floats = vec![0.0_f32; tensor.columns()];
            tensor.read_row(index, &mut floats);
            bytes.extend_from_slice(bytemuck::cast_slice(&floats));
        } else {
            bytes.extend_from_slice(tensor.row_bytes(index));
        }
        bytes.resize(bytes.len().next_multiple_of(size_of::<f32>()), 0);
    }
    Some((bytes, rows))
}

/// Returns the bytes of a matrix's panels.
fn weight_bytes(shape: MatrixShape) -> usize {
    shape.rows.div_ceil(PANEL_ROWS) * shape.format.panel_bytes(shape.columns)
}

/// Returns the bytes of a matrix's panels and of the biases that follow them.
fn total_bytes(shape: MatrixShape) -> usize {
    let biases = if shape.has_bias { shape.rows.next_multiple_of(PANEL_ROWS) } else { 0 };
    weight_bytes(shape) + biases * size_of::<f32>()
}

impl Matrix {
    pub(super) fn new(cuda: &Cuda, shape: MatrixShape) -> Result<Self> {
        let products = cuda.products(shape.format)?;
        Ok(Self { shape, products, weights: Buffer::new(&cuda.queue, total_bytes(shape))? })
    }

    /// Packs `sources` from row `first` on, which must start a panel. Every source must have the
    /// matrix's columns.
    pub(super) fn write(&mut self, cuda: &Cuda, first: usize, sources: &[Source]) -> Result<()> {
        let queue = &cuda.queue;
        let MatrixShape { columns, format, has_bias, .. } = self.shape;
        check_forms(sources, format)?;
        if has_bias {
            let mut biases: Vec<_> = sources.iter().map(bias_of).collect();
            biases.resize(biases.len().next_multiple_of(PANEL_ROWS), 0.0);
            let offset = weight_bytes(self.shape) + first * size_of::<f32>();
            queue.upload(self.weights.address + offset as u64, bytemuck::cast_slice(&biases))?;
        }
        let chunk_panels =
            (PACK_CHUNK_BYTES / (PANEL_ROWS * columns.max(1) * size_of::<f32>())).max(1);
        let mut buffers = cuda.pack_buffers();
        let mut unfit = [0; 4];
        buffers.unfit.write(queue, &unfit)?;
        let first_panels = (first / PANEL_ROWS..).step_by(chunk_panels);
        for (panel, sources) in first_panels.zip(sources.chunks(chunk_panels * PANEL_ROWS)) {
            let out = self.weights.address + (panel * format.panel_bytes(columns)) as u64;
            let Some((bytes, rows)) = gather(sources, format).filter(|_| !format.has_row_scales())
            else {
                queue.upload(out, bytemuck::cast_slice(&arrange(self.shape, sources)?))?;
                continue;
            };
            let pack = Pack {
                source: buffers.source.write(queue, &bytes)?,
                rows: buffers.rows.write(queue, bytemuck::cast_slice(&rows))?,
                out,
                unfit: buffers.unfit.address,
                columns: columns as u32,
                bits: format_id(format) as u32,
            };
            queue.launch(cuda.kernels.pack, [rows.len() / PANEL_ROWS, 1], &pack);
        }
        queue.download([(buffers.unfit.address, &mut unfit[..])])?;
        (unfit == [0; 4]).then_some(()).ok_or(Error::NonFinite(format.name()))
    }

    pub(super) fn import(cuda: &Cuda, shape: MatrixShape, packed: &[u8]) -> Result<Self> {
        check_shape("import_mlp", "bytes", total_bytes(shape), packed.len())?;
        let mut matrix = Self::new(cuda, shape)?;
        matrix.weights.write(&cuda.queue, packed).map(|_| matrix)
    }

    pub(super) fn export(&self, queue: &Queue, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + total_bytes(self.shape), 0);
        queue.download([(self.weights.address, &mut out[start..])])
    }

    pub(super) fn view(&self) -> MatrixView {
        MatrixView {
            weights: self.weights.address,
            panels: self.shape.rows.div_ceil(PANEL_ROWS) as u32,
            blocks: self.shape.columns.div_ceil(BLOCK) as u32,
            bits: format_id(self.shape.format) as u32,
            has_bias: self.shape.has_bias.into(),
        }
    }
}
