//! Activations, and the operations of `rows.cu` that take them row by row.

use std::ops::Range;

use bytemuck::Pod;

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::operand::{InputRows, OperandView};
use super::queue::{ROW_OP_WORDS, RowLayout};
use crate::error::{check_index, check_shape};
use crate::row_ops::{GELU, RowsShape, check_gates, check_heads, check_joined};
use crate::{Encoding, Norm, Result, Squash};

/// The kinds of row operation, numbered as in `rows.cu`.
#[derive(Clone, Copy)]
pub(super) enum RowOpKind {
    Normalize = 1,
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
    Squash,
    AppendRows,
    AddMixed,
    Balance,
    MatchStreams,
    AddSums,
}

mirrored! {
    struct RowsView { values: Address, width: u64 }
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
        weights: u64,
    }
    struct Encode { rows: RowsView, wire: Address, out: OperandView }
    struct Add { residual: RowsView, update: RowsView, scale: f32, unused: u32 }
    struct JoinHeads { sides: [RowsView; 2], out: RowsView, heads: u64 }
    struct Function { kind: u64, gelu: [f32; 2] }
    struct Modulate { rows: RowsView, gates: RowsView, function: Function }
    struct LayerNorm {
        rows: RowsView,
        out: RowsView,
        weight: Address,
        bias: Address,
        epsilon: f32,
        unused: u32,
    }
    struct SquashOp { rows: RowsView, function: Function, inner: f32, outer: f32 }
    struct Select { out: RowsView, rows: Address, wanted: Address }
}

impl From<Squash> for Function {
    fn from(kind: Squash) -> Self {
        Self { kind: kind as u64, gelu: GELU }
    }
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
    pub(super) sources: Buffer,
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

/// Encoded rows, in their wire form and as products read them.
#[derive(Default)]
pub struct Operand {
    pub(super) encoding: Encoding,
    pub(super) rows: InputRows,
    pub(super) wire: Buffer,
    /// The memory of `rows`.
    buffer: Buffer,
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

pub(super) fn squash_rows(cuda: &Cuda, rows: &mut Rows, inner: f32, kind: Squash, outer: f32) {
    let op = SquashOp { rows: rows.view(), function: kind.into(), inner, outer };
    cuda.row_op(RowOpKind::Squash, rows.count, rows.width, op, &[op.rows.layout()]);
}

pub(super) fn norm_heads(
    cuda: &Cuda,
    rows: &mut Rows,
    columns: Range<usize>,
    head_width: usize,
    weight: &Vector,
    epsilon: f32,
) -> Result<()> {
    check_heads(&columns, head_width, weight.len, rows.width)?;
    let op = NormHeads {
        rows: rows.view(),
        weight: weight.values.address,
        first: columns.start as u32,
        end: columns.end as u32,
        head_width: head_width as u32,
        epsilon,
        weights: weight.len as u64,
    };
    cuda.row_op(
        RowOpKind::NormHeads,
        rows.count,
        32 * columns.len() / head_width,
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
    let op = Modulate { rows: rows.view(), gates: gates.view(), function: squash.into() };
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
/// already, and is only rearranged.
fn fill(
    cuda: &Cuda,
    count: usize,
    rows: RowsView,
    encoding: Encoding,
    out: &mut Operand,
) -> Result<()> {
    let width = rows.width as usize;
    let wire_bytes = encoding.row_bytes(width);
    let wire = out.wire.reserve(&cuda.queue, count * wire_bytes)?;
    out.rows = InputRows::reserve(cuda, &mut out.buffer, encoding, count, width)?;
    out.encoding = encoding;
    let op = Encode { rows, wire, out: out.rows.view };
    let touches = [
        rows.layout(),
        RowLayout { address: wire, row_bytes: wire_bytes },
        RowLayout { address: op.out.rows, row_bytes: op.out.row_bytes as usize },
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
