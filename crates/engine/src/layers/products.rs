//! Multiplies rows with a track's weights, each row with its own LoRA adapter.

use std::sync::Arc;

use anyhow::Result;
use trackyard_kernels::Device;

use super::weights::{Linear, Mlp};
use crate::lora::LoadedAdapter;

pub(crate) struct Products<D: Device> {
    device: Arc<D>,
    /// Each row's adapter in the micro-batch at work. It is empty if no row has one.
    pub adapters: Vec<Option<Arc<LoadedAdapter<D>>>>,
    /// The last product's input, which the experts can reuse.
    pub operand: D::Operand,
    pub scratch: D::Scratch,
    /// For a matrix of several segments, these hold one segment's product and those before it.
    pieces: [D::Rows; 3],
}

/// Returns each row's LoRA weights for a target, or nothing if no row has any.
fn lora_by_row<D: Device>(
    adapters: &[Option<Arc<LoadedAdapter<D>>>],
    target: usize,
) -> Vec<Option<&D::LoraWeights>> {
    let all = adapters.iter().map(|adapter| adapter.as_ref()?.weights[target].as_ref());
    if all.clone().any(|weights| weights.is_some()) { all.collect() } else { Vec::new() }
}

impl<D: Device> Products<D> {
    pub fn new(device: Arc<D>) -> Self {
        Self {
            device,
            adapters: Vec::new(),
            operand: Default::default(),
            scratch: Default::default(),
            pieces: Default::default(),
        }
    }

    fn add_lora(&mut self, target: usize, out: &mut D::Rows) -> Result<()> {
        let lora = lora_by_row(&self.adapters, target);
        Ok(self.device.adapt(&lora, &self.operand, &mut self.scratch, out)?)
    }

    pub fn linear(&mut self, linear: &Linear<D>, input: &D::Rows, out: &mut D::Rows) -> Result<()> {
        let Self { device, operand, pieces: [own, earlier, joined], .. } = self;
        let (mut earlier, mut joined, mut encoding) = (earlier, joined, None);
        for (index, segment) in linear.segments.iter().enumerate() {
            if encoding.replace(segment.encoding) != Some(segment.encoding) {
                device.encode(input, segment.encoding, operand)?;
            }
            let is_last = index + 1 == linear.segments.len();
            let so_far = if is_last { &mut *out } else { &mut *joined };
            if index == 0 {
                device.product(&segment.weights, operand, so_far)?;
            } else {
                device.product(&segment.weights, operand, own)?;
                device.join_heads([earlier, own], 1, so_far)?;
            }
            (earlier, joined) = (joined, earlier);
        }
        self.add_lora(linear.lora_target, out)
    }

    /// Multiplies each head of `input` with its own `outputs` rows of the matrix.
    pub fn by_head(
        &mut self,
        linear: &Linear<D>,
        outputs: usize,
        input: &D::Rows,
        out: &mut D::Rows,
    ) -> Result<()> {
        let matrix = &linear.whole()?.weights;
        self.device.product_by_head(matrix, outputs, input, &mut self.operand, out)?;
        self.add_lora(linear.lora_target, out)
    }

    pub fn mlp(&mut self, mlp: &Mlp<D>, input: &D::Rows, out: &mut D::Rows) -> Result<()> {
        let lora = lora_by_row(&self.adapters, mlp.lora_target);
        self.device.encode(input, mlp.packed.encoding, &mut self.operand)?;
        Ok(self.device.mlp(&mlp.packed.weights, &lora, &self.operand, &mut self.scratch, out)?)
    }
}
