//! The two ends of an expert layer: the gate's routes and the experts' sums, and their copies to
//! and from the host.

use bytemuck::{cast_slice, cast_slice_mut};

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::operand::InputRows;
use super::programs::MAX_EXPERTS;
use super::queue::RowLayout;
use super::rows::{Operand, RowOpKind, Rows, RowsView, Vector};
use crate::error::{check_index, check_shape};
use crate::{GateTerms, Gating, Pair, Result};

mirrored! {
    struct Gate {
        logits: RowsView,
        residual: RowsView,
        pairs: Address,
        step_exponents: Address,
        choice_bias: Address,
        weight_scales: Address,
        given: Address,
        top_k: u32,
        step_share: f32,
        logit_cap: f32,
        scale: f32,
        scores: u32,
        renormalizes: u32,
        groups: u32,
        kept_groups: u32,
    }
    struct AddSums { sums: Address, faulty: Address, part: Address, part_faulty: Address, width: u64 }
    struct Combine {
        residual: RowsView,
        sums: Address,
        faulty: Address,
        step_exponents: Address,
        scale: f32,
        unused: u32,
    }
}

#[derive(Default)]
pub struct Routes {
    pub(super) rows: usize,
    pub(super) pair_count: usize,
    pub(super) pairs: Buffer,
    pub(super) step_exponents: Buffer,
}

impl Routes {
    fn reshape(&mut self, cuda: &Cuda, rows: usize, pair_count: usize) -> Result<()> {
        self.pairs.reserve(&cuda.queue, pair_count * size_of::<Pair>())?;
        self.step_exponents.reserve(&cuda.queue, rows)?;
        (self.rows, self.pair_count) = (rows, pair_count);
        Ok(())
    }

    pub(super) fn upload(&mut self, cuda: &Cuda, host: &crate::Routes) -> Result<()> {
        let rows = host.step_exponents.len();
        host.check_rows("upload", rows)?;
        self.reshape(cuda, rows, host.pairs.len())?;
        cuda.queue.upload(self.pairs.address, cast_slice(&host.pairs))?;
        cuda.queue.upload(self.step_exponents.address, cast_slice(&host.step_exponents))
    }
}

pub(super) fn download_call(
    cuda: &Cuda,
    input: &Operand,
    routes: &Routes,
) -> Result<(crate::Operand, crate::Routes)> {
    let InputRows { count, width, .. } = input.rows;
    let mut wire = vec![0; count * input.encoding.row_bytes(width)];
    let mut pairs = vec![bytemuck::Zeroable::zeroed(); routes.pair_count];
    let mut step_exponents = vec![0; routes.rows];
    cuda.queue.download([
        (input.wire.address, &mut wire[..]),
        (routes.pairs.address, cast_slice_mut(&mut pairs)),
        (routes.step_exponents.address, cast_slice_mut(&mut step_exponents)),
    ])?;
    let input = crate::Operand::from_bytes(input.encoding, count, width, &wire)?;
    Ok((input, crate::Routes { step_exponents, pairs }))
}

#[derive(Default)]
pub struct Sums {
    rows: usize,
    width: usize,
    pub(super) values: Buffer,
    /// A byte for each row, which is set if the row is faulty.
    pub(super) faulty: Buffer,
}

impl Sums {
    pub(super) fn reshape(&mut self, cuda: &Cuda, rows: usize, width: usize) -> Result<()> {
        self.values.reserve(&cuda.queue, rows * width * size_of::<i64>())?;
        self.faulty.reserve(&cuda.queue, rows)?;
        (self.rows, self.width) = (rows, width);
        Ok(())
    }

    pub(super) fn upload(&mut self, cuda: &Cuda, host: &crate::Sums) -> Result<()> {
        self.reshape(cuda, host.faulty.len(), host.width)?;
        cuda.queue.upload(self.values.address, cast_slice(&host.values))?;
        cuda.queue.upload(self.faulty.address, cast_slice(&host.faulty))
    }

    pub(super) fn download(&self, cuda: &Cuda) -> Result<crate::Sums> {
        let (mut values, mut faulty) = (vec![0; self.rows * self.width], vec![0; self.rows]);
        let wanted = [
            (self.values.address, cast_slice_mut(&mut values)),
            (self.faulty.address, &mut faulty),
        ];
        cuda.queue.download(wanted)?;
        let faulty = faulty.into_iter().map(|flag| flag != 0).collect();
        Ok(crate::Sums { width: self.width, values, faulty })
    }
}

pub(super) fn gate(
    cuda: &Cuda,
    logits: &Rows,
    gating: Gating,
    terms: GateTerms<Cuda>,
    residual: &Rows,
    step_share: f32,
    out: &mut Routes,
) -> Result<()> {
    let vectors: [Option<&Vector>; 2] = [terms.choice_bias, terms.weight_scales];
    let lengths = vectors.map(|vector| vector.map(|it| it.len));
    gating.check(logits.shape(), residual.count, lengths, terms.chosen.map(Rows::shape))?;
    let [choice_bias, weight_scales] = vectors.map(|it| it.map_or(0, |it| it.values.address));
    let given = terms.chosen.map(Rows::view).unwrap_or_default();
    check_index("gate", "experts", logits.width, MAX_EXPERTS + 1)?;
    out.reshape(cuda, logits.count, logits.count * gating.top_k)?;
    let op = Gate {
        logits: logits.view(),
        residual: residual.view(),
        pairs: out.pairs.address,
        step_exponents: out.step_exponents.address,
        top_k: gating.top_k as u32,
        choice_bias,
        weight_scales,
        given: given.values,
        step_share,
        logit_cap: gating.logit_cap.unwrap_or(0.0),
        scale: gating.scale,
        scores: gating.scores as u32,
        renormalizes: gating.renormalizes.into(),
        groups: gating.groups as u32,
        kept_groups: gating.kept_groups as u32,
    };
    let pairs = RowLayout { address: op.pairs, row_bytes: gating.top_k * size_of::<Pair>() };
    let touches = [op.logits.layout(), op.residual.layout(), given.layout(), pairs];
    cuda.row_op(RowOpKind::Gate, logits.count, logits.width.max(residual.width), op, &touches);
    Ok(())
}

pub(super) fn add_sums(cuda: &Cuda, total: &mut Sums, part: &Sums) -> Result<()> {
    check_shape("add_sums", "rows", total.rows, part.rows)?;
    check_shape("add_sums", "width", total.width, part.width)?;
    let op = AddSums {
        sums: total.values.address,
        faulty: total.faulty.address,
        part: part.values.address,
        part_faulty: part.faulty.address,
        width: total.width as u64,
    };
    cuda.row_op(RowOpKind::AddSums, total.rows, total.width, op, &[]);
    Ok(())
}

pub(super) fn combine(
    cuda: &Cuda,
    residual: &mut Rows,
    sums: &Sums,
    routes: &Routes,
    scale: f32,
) -> Result<()> {
    check_shape("combine", "rows", residual.count, sums.rows)?;
    check_shape("combine", "steps", residual.count, routes.rows)?;
    check_shape("combine", "width", residual.width, sums.width)?;
    let op = Combine {
        residual: residual.view(),
        sums: sums.values.address,
        faulty: sums.faulty.address,
        step_exponents: routes.step_exponents.address,
        scale,
        unused: 0,
    };
    cuda.row_op(RowOpKind::Combine, sums.rows, sums.width, op, &[op.residual.layout()]);
    Ok(())
}
