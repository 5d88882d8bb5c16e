//! Each kernel is held to the scalar reference within rounding, and to itself bit for bit however
//! its rows are batched. Shapes are odd on purpose, and large enough to reach every tile of a GPU.

mod adapters;
mod attention;
mod experts;
mod model;
mod products;
mod recurrence;
mod rows;
mod sampling;

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Backend, Device, WeightFormat};
use trackyard_model::Weights;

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
struct Checker<D> {
    device: Arc<D>,
    reference: Arc<Cpu>,
    checks: Vec<Check>,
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
use compare;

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
    fn attempt(&mut self, name: &str, run: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = run(self) {
            let name = format!("{name}: {error:#}");
            self.checks.push(Check { name, error: f64::NAN, limit: 0.0, passed: false });
        }
    }

    /// Records whether `got` is within `limit` of `expected`. A device of the reference's numerics
    /// class must match exactly.
    fn close(&mut self, name: impl Into<String>, got: &[f32], expected: &[f32], limit: f64) {
        let limit = if self.device.numerics() == self.reference.numerics() { 0.0 } else { limit };
        let error = relative_error(got, expected);
        self.checks.push(Check { name: name.into(), error, limit, passed: error <= limit });
    }

    /// Records whether `got` equals `expected`.
    fn same(&mut self, name: impl Into<String>, got: &[f32], expected: &[f32]) {
        self.close(name, got, expected, 0.0);
    }

    /// Checks that a row's result does not depend on its batch. `run(device, rows)` gives the
    /// results of the last `rows` rows of one input, and the last of `sizes` is the largest.
    fn in_any_batch(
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

/// Returns the last `rows` rows of `values`.
fn tail(values: &[f32], rows: usize, width: usize) -> &[f32] {
    &values[values.len() - rows * width..]
}

/// Runs every check on `device`.
pub fn check<D: Device>(device: Arc<D>) -> Result<Vec<Check>> {
    let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let reference = Arc::new(Cpu::new(Isa::SCALAR, threads)?);
    let mut checker = Checker { device, reference, checks: Vec::new() };
    checker.attempt("rows", rows::check);
    checker.attempt("attention", attention::check);
    checker.attempt("recurrence", recurrence::check);
    checker.attempt("gate", experts::check_gate);
    checker.attempt("adapters", adapters::check);
    checker.attempt("sampling", sampling::check);
    for format in WeightFormat::ALL {
        checker.attempt(&format!("products {format}"), |c| products::check(c, format));
    }
    for format in experts::FORMATS {
        checker.attempt(&format!("experts {format}"), |c| experts::check(c, format));
    }
    for format in Weights::AT_LOAD {
        checker.attempt(&format!("tiny model {format}"), |c| model::check(c, format));
    }
    Ok(checker.checks)
}
