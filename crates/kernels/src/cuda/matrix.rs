//! Weights on the GPU. `weights.cuh` has the layout.

use std::sync::Arc;

use super::arrange::arrange;
use super::buffer::Buffer;
use super::compile::{Program, source};
use super::driver::Address;
use super::product::Products;
use super::queue::Queue;
use super::rows::Operand;
use super::{Cuda, mirrored};
use crate::error::check_shape;
use crate::format::{BLOCK, PANEL_ROWS};
use crate::tensor::{Source, bias_of, check_forms};
use crate::{Dtype, Error, Form, MatrixShape, Result, WeightFormat};

/// The most bytes of a checkpoint that are on the GPU at a time, unless one panel is larger.
const SLAB_BYTES: usize = 16 << 20;

pub(super) fn program() -> Program<1> {
    let (source, constants) = (source!("pack.cu"), Vec::new());
    Program { source, kernels: ["pack"], threads: 256, shared_bytes: 0, constants }
}

mirrored! {
    struct MatrixView { weights: Address, panels: u32, blocks: u32, bits: u32, has_bias: u32 }
    struct SourceRow { offset_bytes: u32, dtype: u32 }
    struct Pack { source: Address, rows: Address, out: Address, unfit: Address, columns: u32, bits: u32 }
}

/// Returns the number by which `weights.cuh` knows a format.
pub(super) fn bits(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Mxfp4 => 3,
        WeightFormat::Astc => 6,
        _ if format.is_palette() => 32 + format.code_bits(),
        _ => format.code_bits(),
    }
}

/// The buffers that packing reuses from matrix to matrix.
#[derive(Default)]
pub(super) struct Slab {
    source: Buffer,
    rows: Buffer,
    unfit: Buffer,
}

pub struct Matrix {
    pub(super) shape: MatrixShape,
    pub(super) products: Arc<Products>,
    weights: Buffer,
}

/// Returns the rows' bytes, and where each row of their panels is in them. Returns `None` if any
/// row is quantized already.
fn gather(sources: &[Source]) -> Option<(Vec<u8>, Vec<SourceRow>)> {
    let mut bytes = Vec::new();
    let mut rows = vec![SourceRow::default(); sources.len().next_multiple_of(PANEL_ROWS)];
    for (row, source) in rows.iter_mut().zip(sources) {
        let Some((tensor, index)) = source else { continue };
        let dtype = match tensor.form() {
            Form::Floats(Dtype::Bf16) => 1,
            Form::Floats(Dtype::F16) => 2,
            Form::Floats(Dtype::F32) => 3,
            Form::Coded(..) => return None,
        };
        *row = SourceRow { offset_bytes: bytes.len() as u32, dtype };
        bytes.extend_from_slice(tensor.row_bytes(*index));
        bytes.resize(bytes.len().next_multiple_of(size_of::<f32>()), 0);
    }
    Some((bytes, rows))
}

/// Returns the bytes of a matrix's panels.
fn bytes(shape: MatrixShape) -> [usize; 2] {
    let panels = shape.rows.div_ceil(PANEL_ROWS);
    let weights = panels * shape.format.panel_bytes(shape.columns);
    [weights, weights + usize::from(shape.has_bias) * panels * PANEL_ROWS * size_of::<f32>()]
}

impl Matrix {
    pub(super) fn new(cuda: &Cuda, shape: MatrixShape) -> Result<Self> {
        let products = cuda.products(shape.format)?;
        Ok(Self { shape, products, weights: Buffer::new(&cuda.queue, bytes(shape)[1])? })
    }

    /// Packs `sources` from row `first` on, which must start a panel. Every source must have the
    /// matrix's columns.
    pub(super) fn write(&mut self, cuda: &Cuda, first: usize, sources: &[Source]) -> Result<()> {
        let (queue, MatrixShape { columns, format, has_bias, .. }) = (&cuda.queue, self.shape);
        check_forms(sources, format)?;
        if has_bias {
            let mut biases: Vec<_> = sources.iter().map(bias_of).collect();
            biases.resize(biases.len().next_multiple_of(PANEL_ROWS), 0.0);
            let offset = bytes(self.shape)[0] + first * size_of::<f32>();
            queue.upload(self.weights.address + offset as u64, bytemuck::cast_slice(&biases))?;
        }
        let slab_panels = (SLAB_BYTES / (PANEL_ROWS * columns.max(1) * size_of::<f32>())).max(1);
        let mut slab = super::lock(&cuda.slab);
        let mut unfit = [0; 4];
        slab.unfit.write(queue, &unfit)?;
        let first_panels = (first / PANEL_ROWS..).step_by(slab_panels);
        for (panel, sources) in first_panels.zip(sources.chunks(slab_panels * PANEL_ROWS)) {
            let out = self.weights.address + (panel * format.panel_bytes(columns)) as u64;
            let Some((bytes, rows)) = gather(sources).filter(|_| !format.has_row_scales()) else {
                queue.upload(out, bytemuck::cast_slice(&arrange(self.shape, sources)?))?;
                continue;
            };
            let pack = Pack {
                source: slab.source.write(queue, &bytes)?,
                rows: slab.rows.write(queue, bytemuck::cast_slice(&rows))?,
                out,
                unfit: slab.unfit.address,
                columns: columns as u32,
                bits: bits(format) as u32,
            };
            queue.launch(cuda.kernels.pack, [rows.len() / PANEL_ROWS, 1], &pack);
        }
        queue.download([(slab.unfit.address, &mut unfit[..])])?;
        (unfit == [0; 4]).then_some(()).ok_or(Error::NonFinite(format.name()))
    }

    pub(super) fn import(cuda: &Cuda, shape: MatrixShape, packed: &[u8]) -> Result<Self> {
        check_shape("import_mlp", "bytes", bytes(shape)[1], packed.len())?;
        let mut matrix = Self::new(cuda, shape)?;
        matrix.weights.write(&cuda.queue, packed).map(|_| matrix)
    }

    pub(super) fn export(&self, queue: &Queue, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.resize(start + bytes(self.shape)[1], 0);
        queue.download([(self.weights.address, &mut out[start..])])
    }

    pub(super) fn check_input(&self, operation: &'static str, input: &Operand) -> Result<()> {
        self.shape.format.check_input(operation, self.shape.columns, (input.encoding, input.width))
    }

    pub(super) fn view(&self) -> MatrixView {
        MatrixView {
            weights: self.weights.address,
            panels: self.shape.rows.div_ceil(PANEL_ROWS) as u32,
            blocks: self.shape.columns.div_ceil(BLOCK) as u32,
            bits: bits(self.shape.format) as u32,
            has_bias: self.shape.has_bias.into(),
        }
    }
}
