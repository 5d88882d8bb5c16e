//! Activations, and the operations of `rows.cu` that take them row by row.

use std::ops::Range;

use bytemuck::Pod;

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::matrix::{Matrix, MatrixView};
use super::mirrored::{NO_TOKEN, mirrored};
use super::queue::{ROW_OP_WORDS, RowLayout};
use crate::error::{check_index, check_shape};
use crate::format::BLOCK;
use crate::row_ops::{GELU, RowsShape, check_gates, check_heads, check_joined};
use crate::{Encoding, Input, Norm, Result, Squash};

/// The kinds of row operation, numbered as in `rows.cu`.
#[derive(Clone, Copy)]
pub(super) enum RowOpKind {
    Embed = 1,
    Normalize,
    Encode,
    Add,
    Rotate,
    Append,
    Gate,
    Combine,
    NormHeads,
    Zero,
    JoinHeads,
    Modulate,
    LayerNorm,
    Gelu,
}

mirrored! {
    struct RowsView { values: Address, width: u64 }
    struct Embed { out: RowsView, table: MatrixView, tokens: Address, scale: f32, unused: u32 }
    struct Normalize {
        rows: RowsView,
        out: RowsView,
        weight: Address,
        epsilon: f32,
        weights_first: u32,
    }
    struct NormHeads {
        rows: RowsView,
        weight: Address,
        first: u32,
        end: u32,
        head_width: u32,
        epsilon: f32,
    }
    struct Encode { rows: RowsView, wire: Address, decoded: Address, is_int8: u32, unused: u32 }
    struct Add { residual: RowsView, update: RowsView, scale: f32, unused: u32 }
    struct JoinHeads { sides: [RowsView; 2], out: RowsView, heads: u64 }
    struct Modulate { rows: RowsView, gates: RowsView, is_silu: u64 }
    struct LayerNorm {
        rows: RowsView,
        out: RowsView,
        weight: Address,
        bias: Address,
        epsilon: f32,
        unused: u32,
    }
    struct Gelu { rows: RowsView, terms: [f32; 2] }
    struct Select { out: RowsView, rows: Address, wanted: Address }
}

impl RowsView {
    pub fn layout(self) -> RowLayout {
        RowLayout { address: self.values, row_bytes: self.width as usize * size_of::<f32>() }
    }
}

pub struct Vector {
    pub(super) values: Buffer,
    pub(super) len: usize,
}

#[derive(Default)]
pub struct Rows {
    pub(super) count: usize,
    pub(super) width: usize,
    values: Buffer,
    /// The token ids or row indices that the last `embed` or `select` read.
    sources: Buffer,
}

impl Rows {
    pub(super) fn shape(&self) -> RowsShape {
        RowsShape { count: self.count, width: self.width }
    }

    /// Gives the rows a new shape, and leaves their contents unspecified.
    pub(super) fn reshape(&mut self, cuda: &Cuda, count: usize, width: usize) -> Result<RowsView> {
        self.values.reserve(&cuda.queue, count * width * size_of::<f32>())?;
        (self.count, self.width) = (count, width);
        Ok(self.view())
    }

    pub(super) fn view(&self) -> RowsView {
        RowsView { values: self.values.address, width: self.width as u64 }
    }
}

/// Encoded rows: their wire form, and the bf16 that it decodes to.
#[derive(Default)]
pub struct Operand {
    pub(super) encoding: Encoding,
    pub(super) rows: usize,
    pub(super) width: usize,
    pub(super) wire: Buffer,
    pub(super) decoded: Buffer,
}

impl Cuda {
    /// Queues an operation on `rows` rows. `widest` is the most columns that it sums or shares out
    /// among threads.
    pub(super) fn row_op(
        &self,
        kind: RowOpKind,
        rows: usize,
        widest: usize,
        op: impl Pod,
        touches: &[RowLayout],
    ) {
        let mut words = [0; ROW_OP_WORDS];
        words[0] = kind as u64;
        let bytes = bytemuck::bytes_of(&op);
        bytemuck::cast_slice_mut(&mut words[1..])[..bytes.len()].copy_from_slice(bytes);
        self.queue.row_op(self.kernels.rows.sized_for(widest), rows, words, touches);
    }
}

pub(super) fn embed(
    cuda: &Cuda,
    table: &Matrix,
    inputs: &[Input],
    scale: f32,
    out: &mut Rows,
) -> Result<()> {
    if table.shape.format.has_row_scales() {
        return Err(crate::Error::Encoding(format!(
            "an embedding cannot be {}",
            table.shape.format
        )));
    }
    let view = out.reshape(cuda, inputs.len(), table.shape.columns)?;
    let mut tokens = Vec::with_capacity(inputs.len());
    for (row, input) in inputs.iter().enumerate() {
        tokens.push(match *input {
            Input::Token(token) => {
                check_index("embed", "token", token as usize, table.shape.rows)?;
                token
            }
            Input::Embedding(values) => {
                check_shape("embed", "width", table.shape.columns, values.len())?;
                let to = view.values + (row * size_of_val(values)) as u64;
                cuda.queue.upload(to, bytemuck::cast_slice(values))?;
                NO_TOKEN
            }
        });
    }
    let tokens = out.sources.write(&cuda.queue, bytemuck::cast_slice(&tokens))?;
    let op = Embed { out: view, table: table.view(), tokens, scale, unused: 0 };
    cuda.row_op(RowOpKind::Embed, out.count, out.width, op, &[view.layout()]);
    Ok(())
}

pub(super) fn select(cuda: &Cuda, rows: &Rows, wanted: &[usize], out: &mut Rows) -> Result<()> {
    wanted.iter().try_for_each(|&row| check_index("select", "row", row, rows.count))?;
    let wanted: Vec<u32> = wanted.iter().map(|&row| row as u32).collect();
    let select = Select {
        out: out.reshape(cuda, wanted.len(), rows.width)?,
        rows: rows.values.address,
        wanted: out.sources.write(&cuda.queue, bytemuck::cast_slice(&wanted))?,
    };
    cuda.queue.launch(cuda.kernels.select.sized_for(out.width), [out.count, 1], &select);
    Ok(())
}

pub(super) fn rms_norm(
    cuda: &Cuda,
    rows: &Rows,
    weight: &Vector,
    norm: Norm,
    out: &mut Rows,
) -> Result<()> {
    check_shape("rms_norm", "width", weight.len, rows.width)?;
    let RowsShape { count, width } = rows.shape();
    let (rows, out) = (rows.view(), out.reshape(cuda, count, width)?);
    let (epsilon, weights_first) = (norm.epsilon, norm.weights_first.into());
    let op = Normalize { rows, out, weight: weight.values.address, epsilon, weights_first };
    cuda.row_op(RowOpKind::Normalize, count, width, op, &[rows.layout(), out.layout()]);
    Ok(())
}

pub(super) fn layer_norm(
    cuda: &Cuda,
    rows: &Rows,
    weights: &[Vector; 2],
    epsilon: f32,
    out: &mut Rows,
) -> Result<()> {
    weights.iter().try_for_each(|it| check_shape("layer_norm", "width", it.len, rows.width))?;
    let RowsShape { count, width } = rows.shape();
    let (rows, out) = (rows.view(), out.reshape(cuda, count, width)?);
    let [weight, bias] = weights.each_ref().map(|it| it.values.address);
    let op = LayerNorm { rows, out, weight, bias, epsilon, unused: 0 };
    cuda.row_op(RowOpKind::LayerNorm, count, width, op, &[rows.layout(), out.layout()]);
    Ok(())
}

pub(super) fn gelu(cuda: &Cuda, rows: &mut Rows) {
    let op = Gelu { rows: rows.view(), terms: GELU };
    cuda.row_op(RowOpKind::Gelu, rows.count, rows.width, op, &[op.rows.layout()]);
}

pub(super) fn norm_heads(
    cuda: &Cuda,
    rows: &mut Rows,
    columns: Range<usize>,
    weight: &Vector,
    epsilon: f32,
) -> Result<()> {
    check_heads(&columns, weight.len, rows.width)?;
    let (first, end, head_width) = (columns.start as u32, columns.end as u32, weight.len as u32);
    let op = NormHeads {
        rows: rows.view(),
        weight: weight.values.address,
        first,
        end,
        head_width,
        epsilon,
    };
    cuda.row_op(
        RowOpKind::NormHeads,
        rows.count,
        32 * columns.len() / weight.len,
        op,
        &[op.rows.layout()],
    );
    Ok(())
}

pub(super) fn join_heads(
    cuda: &Cuda,
    sides: [&Rows; 2],
    heads: usize,
    out: &mut Rows,
) -> Result<()> {
    check_joined(sides.map(Rows::shape), heads)?;
    let (count, width) = (sides[0].count, sides[0].width + sides[1].width);
    let (sides, out) = (sides.map(Rows::view), out.reshape(cuda, count, width)?);
    let touches = [sides[0], sides[1], out].map(RowsView::layout);
    cuda.row_op(
        RowOpKind::JoinHeads,
        count,
        width,
        JoinHeads { sides, out, heads: heads as u64 },
        &touches,
    );
    Ok(())
}

pub(super) fn modulate(cuda: &Cuda, rows: &mut Rows, gates: &Rows, squash: Squash) -> Result<()> {
    check_gates(rows.shape(), gates.shape())?;
    let is_silu = (squash == Squash::Silu).into();
    let op = Modulate { rows: rows.view(), gates: gates.view(), is_silu };
    let touches = [op.rows.layout(), op.gates.layout()];
    cuda.row_op(RowOpKind::Modulate, rows.count, rows.width, op, &touches);
    Ok(())
}

pub(super) fn zeros(cuda: &Cuda, count: usize, width: usize, out: &mut Rows) -> Result<()> {
    let out = out.reshape(cuda, count, width)?;
    cuda.row_op(RowOpKind::Zero, count, width, out, &[out.layout()]);
    Ok(())
}

pub(super) fn add(cuda: &Cuda, residual: &mut Rows, update: &Rows, scale: f32) -> Result<()> {
    check_shape("add", "rows", residual.count, update.count)?;
    check_shape("add", "width", residual.width, update.width)?;
    let op = Add { residual: residual.view(), update: update.view(), scale, unused: 0 };
    let touches = [op.residual.layout(), op.update.layout()];
    cuda.row_op(RowOpKind::Add, update.count, update.width, op, &touches);
    Ok(())
}

/// Fills both forms of `out` from `rows`. If `rows` has no address, the wire form is in `out`
/// already, and is only decoded.
fn fill(
    cuda: &Cuda,
    count: usize,
    rows: RowsView,
    encoding: Encoding,
    out: &mut Operand,
) -> Result<()> {
    let width = rows.width as usize;
    let (wire_bytes, decoded_bytes) =
        (encoding.row_bytes(width), 2 * width.next_multiple_of(BLOCK));
    let wire = out.wire.reserve(&cuda.queue, count * wire_bytes)?;
    let decoded = out.decoded.reserve(&cuda.queue, count * decoded_bytes)?;
    (out.encoding, out.rows, out.width) = (encoding, count, width);
    let op =
        Encode { rows, wire, decoded, is_int8: (encoding == Encoding::Int8).into(), unused: 0 };
    let touches = [
        rows.layout(),
        RowLayout { address: wire, row_bytes: wire_bytes },
        RowLayout { address: decoded, row_bytes: decoded_bytes },
    ];
    cuda.row_op(RowOpKind::Encode, count, width, op, &touches);
    Ok(())
}

/// Encodes rows for a product. Each of a row's `heads` becomes a row of `out`.
pub(super) fn encode(
    cuda: &Cuda,
    rows: &Rows,
    heads: usize,
    encoding: Encoding,
    out: &mut Operand,
) -> Result<()> {
    let view = RowsView { width: (rows.width / heads) as u64, ..rows.view() };
    fill(cuda, rows.count * heads, view, encoding, out)
}

pub(super) fn upload_operand(cuda: &Cuda, host: &crate::Operand, out: &mut Operand) -> Result<()> {
    out.wire.write(&cuda.queue, &host.to_bytes())?;
    fill(cuda, host.rows, RowsView { values: 0, width: host.width as u64 }, host.encoding, out)
}
