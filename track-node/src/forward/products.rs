//! Products with a track's weights, each row with its own adapter.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::Device;

use super::weights::{Dense, Linear};
use crate::adapters::Loaded;

pub(super) struct Products<D: Device> {
    device: Arc<D>,
    /// For each row of the lane at work, unless none has one.
    pub adapters: Vec<Option<Arc<Loaded<D>>>>,
    /// The last product's input.
    pub operand: D::Operand,
    pub scratch: D::Scratch,
}

fn updates<D: Device>(
    adapters: &[Option<Arc<Loaded<D>>>],
    target: usize,
) -> Vec<Option<&D::LoraWeights>> {
    let all = adapters.iter().map(|adapter| adapter.as_ref()?.updates[target].as_ref());
    if all.clone().any(|updates| updates.is_some()) { all.collect() } else { Vec::new() }
}

impl<D: Device> Products<D> {
    pub fn new(device: Arc<D>) -> Self {
        let (adapters, operand, scratch) = Default::default();
        Self { device, adapters, operand, scratch }
    }

    fn adapt(&mut self, target: usize, out: &mut D::Rows) -> Result<()> {
        let updates = updates(&self.adapters, target);
        Ok(self.device.adapt(&updates, &self.operand, &mut self.scratch, out)?)
    }

    pub fn multiply(
        &mut self,
        linear: &Linear<D>,
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> Result<()> {
        self.device.encode(input, linear.encoding, &mut self.operand)?;
        self.device.product(&linear.packed, &self.operand, out)?;
        self.adapt(linear.target, out)
    }

    /// With so many outputs for each head.
    pub fn by_head(
        &mut self,
        (linear, outputs): (&Linear<D>, usize),
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> Result<()> {
        self.device.product_by_head(&linear.packed, outputs, input, &mut self.operand, out)?;
        self.adapt(linear.target, out)
    }

    pub fn dense(&mut self, mlp: &Dense<D>, input: &D::Rows, out: &mut D::Rows) -> Result<()> {
        let updates = updates(&self.adapters, mlp.target);
        self.device.encode(input, mlp.encoding, &mut self.operand)?;
        Ok(self.device.mlp(&mlp.packed, &updates, &self.operand, &mut self.scratch, out)?)
    }
}
