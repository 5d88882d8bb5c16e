//! Compares a device's results with the scalar reference's, and with its own.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use trackyard_kernels::cpu::Cpu;
use trackyard_kernels::{Backend, Device, Encoding, WeightFormat};

/// The result of one comparison.
#[derive(Serialize)]
pub struct Check {
    pub name: String,
    /// The error's norm as a share of the expected values' norm.
    pub error: f64,
    /// The largest error that passes. Zero asks for the same bits.
    pub limit: f64,
    pub passed: bool,
}

/// Runs comparisons between a device and the scalar reference, and collects their results.
pub(super) struct Checker<D> {
    pub device: Arc<D>,
    pub reference: Arc<Cpu>,
    pub checks: Vec<Check>,
}

/// Runs the same expression on the device and on the reference, and compares the floats.
macro_rules! compare {
    ($checker:expr, $name:expr, $limit:expr, |$device:ident| $run:expr) => {{
        let got: Vec<f32> = {
            let $device = &*$checker.device;
            $run
        };
        let expected: Vec<f32> = {
            let $device = &*$checker.reference;
            $run
        };
        $checker.close($name, &got, &expected, $limit);
    }};
}
pub(super) use compare;

/// Returns the limit for a result of weights in `format`. Quantized ones must give the CPU's bits on
/// any device.
pub(super) fn unless_exact(format: WeightFormat, limit: f64) -> f64 {
    if format.encoding() == Encoding::Int8 { 0.0 } else { limit }
}

/// Returns the error's norm as a share of the expected values' norm. A NaN must be met by a NaN.
fn relative_error(got: &[f32], expected: &[f32]) -> f64 {
    if got.len() != expected.len() {
        return f64::INFINITY;
    }
    let (mut error, mut norm) = (0.0, 0.0);
    for (&got, &expected) in got.iter().zip(expected).filter(|(a, b)| !(a.is_nan() && b.is_nan())) {
        error += (f64::from(got) - f64::from(expected)).powi(2);
        norm += f64::from(expected).powi(2);
    }
    // With nothing to compare this is NaN, which fails.
    (error / norm).sqrt()
}

impl<D: Device> Checker<D> {
    /// Runs a group of checks. An error counts as one more failed check, since the others may tell
    /// its cause.
    pub fn attempt(&mut self, name: &str, run: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = run(self) {
            let name = format!("{name}: {error:#}");
            self.checks.push(Check { name, error: f64::NAN, limit: 0.0, passed: false });
        }
    }

    /// Records whether `got` is within `limit` of `expected`. A device of the reference's numerics
    /// class must match exactly.
    pub fn close(&mut self, name: impl Into<String>, got: &[f32], expected: &[f32], limit: f64) {
        let limit = if self.device.numerics() == self.reference.numerics() { 0.0 } else { limit };
        let error = relative_error(got, expected);
        self.checks.push(Check { name: name.into(), error, limit, passed: error <= limit });
    }

    /// Records whether `got` equals `expected`.
    pub fn same(&mut self, name: impl Into<String>, got: &[f32], expected: &[f32]) {
        self.close(name, got, expected, 0.0);
    }

    /// Checks that a row's result does not depend on its batch. `run(device, rows)` gives the
    /// results of the last `rows` rows of one input, and the last of `sizes` is the largest.
    pub fn in_any_batch(
        &mut self,
        name: &str,
        sizes: &[usize],
        run: impl Fn(&D, usize) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let results =
            sizes.iter().map(|&rows| run(&self.device, rows)).collect::<Result<Vec<_>>>()?;
        let Some((all, fewer)) = results.split_last() else { return Ok(()) };
        let tails = fewer.iter().flat_map(|result| &all[all.len().saturating_sub(result.len())..]);
        self.same(
            format!("{name}, any batch"),
            &fewer.concat(),
            &tails.copied().collect::<Vec<_>>(),
        );
        Ok(())
    }
}
