//! Queues the row operations of `streams.cuh`.

use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::rows::{RowOpKind, Rows, RowsView, Vector};
use crate::streams::{LEAST_MATCH, check_match, check_mixing};
use crate::{Balance, Connections, Mixing, Result};

mirrored! {
    struct AddMixed { input: RowsView, out: RowsView, weights: RowsView, width: u32, even: f32 }
    struct BalanceOp {
        logits: RowsView,
        read: RowsView,
        write: RowsView,
        mix: RowsView,
        biases: Address,
        scales: Address,
        iterations: u32,
        epsilon: f32,
    }
    struct MatchStreams { sides: [RowsView; 2], out: RowsView, width: u32, least: f32 }
}

pub(super) fn add_mixed(
    cuda: &Cuda,
    input: &Rows,
    mixing: Mixing<Rows>,
    width: usize,
    out: &mut Rows,
) -> Result<()> {
    let (weights, even) = mixing.into_parts();
    check_mixing(input.shape(), weights.map(Rows::shape), width, out.shape())?;
    let weights = weights.map(Rows::view).unwrap_or_default();
    let op = AddMixed { input: input.view(), out: out.view(), weights, width: width as u32, even };
    let touches = [op.input, op.out, weights].map(RowsView::layout);
    cuda.row_op(RowOpKind::AddMixed, out.count, out.width, op, &touches);
    Ok(())
}

pub(super) fn balance(
    cuda: &Cuda,
    logits: &Rows,
    biases: &Vector,
    scales: &Vector,
    settings: Balance,
    out: &mut Connections<Rows>,
) -> Result<()> {
    let Balance { streams, iterations, epsilon } = settings;
    let mut op = BalanceOp {
        logits: logits.view(),
        biases: biases.values.address,
        scales: scales.values.address,
        iterations: iterations.max(1) as u32,
        epsilon,
        ..BalanceOp::default()
    };
    if settings.check(logits.shape(), biases.len, scales.len)? {
        op.write = out.write.reshape(cuda, logits.count, streams)?;
        op.mix = out.mix.reshape(cuda, logits.count, streams * streams)?;
    }
    op.read = out.read.reshape(cuda, logits.count, streams)?;
    let touches = [op.logits, op.read, op.write, op.mix].map(RowsView::layout);
    cuda.row_op(RowOpKind::Balance, logits.count, streams * streams, op, &touches);
    Ok(())
}

pub(super) fn match_streams(
    cuda: &Cuda,
    sides: [&Rows; 2],
    width: usize,
    out: &mut Rows,
) -> Result<()> {
    let (count, streams) = (sides[0].count, check_match(sides.map(Rows::shape), width)?);
    let (sides, out) = (sides.map(Rows::view), out.reshape(cuda, count, streams)?);
    let op = MatchStreams { sides, out, width: width as u32, least: LEAST_MATCH };
    let touches = [sides[0], sides[1], out].map(RowsView::layout);
    cuda.row_op(RowOpKind::MatchStreams, count, width, op, &touches);
    Ok(())
}
