//! The two ends of an expert layer on a track: choosing experts, and taking in their sums.

use super::Cpu;
use super::math::mean_square;
use super::rows::Rows;
use super::simd::kernel;
use crate::combine::MAX_STEP_EXPONENT;
use crate::error::check_shape;
use crate::{Gating, Pair, Result, Routes, Sums};

kernel! {
    fn step_exponent(simd, residual: &Rows, row: usize, share: f32) -> i8 {
        let step = mean_square(simd, residual.row(row)).sqrt() * share;
        libm::ilogbf(step).clamp(-MAX_STEP_EXPONENT, MAX_STEP_EXPONENT) as i8
    }
}

pub(super) fn gate(
    cpu: &Cpu,
    logits: &Rows,
    residual: &Rows,
    gating: Gating,
    out: &mut Routes,
) -> Result<()> {
    gating.check((logits.count, logits.width), residual.count)?;
    out.step_exponents.clear();
    out.pairs.clear();
    let mut ranked = Vec::with_capacity(logits.width);
    for row in 0..logits.count {
        out.step_exponents.push(step_exponent(cpu.isa, residual, row, gating.step_share));
        ranked.clear();
        ranked.extend((0..).zip(logits.row(row).iter().copied()));
        super::sample::keep_largest(&mut ranked, gating.top_k);
        if let Some(cap) = gating.logit_cap {
            ranked.iter_mut().for_each(|(_, logit)| *logit = cap * libm::tanhf(*logit / cap));
        }
        let largest = ranked[0].1;
        ranked.iter_mut().for_each(|(_, logit)| *logit = libm::expf(*logit - largest));
        let total: f32 = ranked.iter().map(|(_, weight)| weight).sum();
        let row = row as u32;
        out.pairs.extend(ranked.iter().map(|&(expert, w)| Pair { row, expert, weight: w / total }));
    }
    Ok(())
}

pub(super) fn combine(
    cpu: &Cpu,
    residual: &mut Rows,
    sums: &Sums,
    routes: &Routes,
    scale: f32,
) -> Result<()> {
    let rows: Vec<_> = sums.rows().collect();
    check_shape("combine", "rows", residual.count, rows.len())?;
    check_shape("combine", "steps", residual.count, routes.step_exponents.len())?;
    check_shape("combine", "width", residual.width, sums.width)?;
    residual.update(cpu, |row, out| match rows[row] {
        Some(steps) => {
            let step = libm::ldexpf(scale, routes.step_exponents[row].into());
            out.iter_mut().zip(steps).for_each(|(out, &steps)| *out += steps as f32 * step);
        }
        None => out.fill(f32::NAN),
    });
    Ok(())
}
