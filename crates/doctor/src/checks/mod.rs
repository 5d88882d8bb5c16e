//! Each kernel is held to the scalar reference within rounding, and to itself bit for bit however
//! its rows are batched. Shapes are odd on purpose, and large enough to reach every tile of a GPU.

mod adapters;
mod affine;
mod attention;
mod checker;
mod experts;
mod model;
mod products;
mod recurrence;
mod rows;
mod sampling;
mod sparse;
mod streams;

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::cpu::{Cpu, Isa};
use trackyard_kernels::{Affine, Device, WeightFormat};
use trackyard_model::Weights;

pub use self::checker::Check;
use self::checker::Checker;

/// Runs every check on `device`.
pub fn check<D: Device>(device: Arc<D>) -> Result<Vec<Check>> {
    let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let reference = Arc::new(Cpu::new(Isa::SCALAR, threads)?);
    let mut checker = Checker { device, reference, checks: Vec::new() };
    checker.attempt("rows", rows::check);
    checker.attempt("attention", attention::check);
    checker.attempt("sparse attention", sparse::check);
    checker.attempt("residual streams", streams::check);
    checker.attempt("recurrence", recurrence::check);
    checker.attempt("gate", experts::check_gate);
    checker.attempt("adapters", adapters::check);
    checker.attempt("sampling", sampling::check);
    for format in WeightFormat::ALL {
        checker.attempt(&format!("products {format}"), |c| products::check(c, format));
    }
    for format in Affine::ALL {
        let name = format!("product {}", WeightFormat::Affine(format));
        checker.attempt(&name, |c| affine::check_format(c, &name, format));
    }
    checker.attempt("stored experts", affine::check_experts);
    for format in experts::FORMATS {
        checker.attempt(&format!("experts {format}"), |c| experts::check(c, format));
    }
    for format in Weights::PLAIN {
        checker.attempt(&format!("tiny model {format}"), |c| model::check(c, format));
    }
    Ok(checker.checks)
}
