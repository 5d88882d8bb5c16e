//! A SwiGLU block's weights and steps, and the dense feed-forward that is made of them.

use std::io::Write;
use std::sync::Arc;

use super::buffer::Buffer;
use super::copier::Copier;
use super::driver::Address;
use super::handle::Cuda;
use super::low_rank::{LoraLaunch, LoraWeights, PackedLora, adapt, distinct};
use super::matrix::MatrixView;
use super::mirrored::mirrored;
use super::operand::{InputRows, OperandView};
use super::product::{self, Product};
use super::queue::Queue;
use super::rows::{Operand, Rows};
use super::scratch::Scratch;
use super::tiles::ProductKernels;
use crate::format::{BLOCK, PANEL_ROWS};
use crate::low_rank::LoraShape;
use crate::{
    ByRow, Error, LoadWeights, LoraUpdate, MlpShape, Result, Swiglu, Tensor, WeightFormat,
};

mirrored! {
    struct MlpView {
        matrices: [MatrixView; 3],
        swiglu: Swiglu,
        expert: u64,
        recovery: [Address; 2],
    }
    struct Activation {
        groups: Address,
        projected: Address,
        out: OperandView,
        stride: u32,
        swiglu: Swiglu,
        panels: u32,
    }
}

pub struct Mlp {
    pub(super) shape: MlpShape,
    /// The three matrices, in the order of [`MlpShape::pieces`].
    weights: Buffer,
    pub(super) products: [Arc<ProductKernels>; 3],
    recovery: [PackedLora; 2],
}

impl Mlp {
    pub(super) fn pack(
        cuda: &Cuda,
        parts: &[Tensor; 3],
        formats: [WeightFormat; 3],
        swiglu: Swiglu,
    ) -> Result<Self> {
        let shape = MlpShape::of(parts, formats, swiglu)?;
        let mut packed = Vec::with_capacity(shape.bytes());
        cuda.host.load_mlp(parts, formats, swiglu)?.export(&mut packed)?;
        Self::import(cuda, shape, &packed)
    }

    fn of(cuda: &Cuda, shape: MlpShape, weights: Buffer, recovery: &LoraUpdate) -> Result<Self> {
        let [gate, up, down] = shape.formats.map(|format| cuda.products(format));
        let products = [gate?, up?, down?];
        let mut mlp = Self { shape, weights, products, recovery: Default::default() };
        mlp.set_recovery(cuda, recovery).map(|()| mlp)
    }

    pub(super) fn import(cuda: &Cuda, shape: MlpShape, packed: &[u8]) -> Result<Self> {
        let ((pieces, recovery), mut weights) = (shape.split(packed)?, Buffer::default());
        weights.write(&cuda.queue, pieces)?;
        Self::of(cuda, shape, weights, &recovery)
    }

    pub(super) fn copy(
        cuda: &Cuda,
        copier: &mut Copier,
        shape: MlpShape,
        spare: Option<Self>,
        export: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let (pieces, recovery) = shape.split(copier.stage(shape.bytes(), export)?)?;
        let (bytes, spare) = (pieces.len(), spare.map(|mlp| mlp.weights).unwrap_or_default());
        Self::of(cuda, shape, copier.send(bytes, spare)?, &recovery)
    }

    pub(super) fn export(&self, queue: &Queue, out: &mut dyn Write) -> Result<()> {
        let mut packed = vec![0; MlpShape { recovery_rank: 0, ..self.shape }.bytes()];
        queue.download([(self.weights.address, &mut packed[..])])?;
        for half in self.recovery.iter().filter(|half| half.shape.is_some()) {
            packed.extend_from_slice(bytemuck::cast_slice(half.download(queue)?.words()));
        }
        out.write_all(&packed).map_err(Error::Export)
    }

    pub(super) fn set_recovery(&mut self, cuda: &Cuda, update: &LoraUpdate) -> Result<()> {
        let shapes = LoraShape::of_mlp(self.shape.width, self.shape.inner);
        let recovery = PackedLora::upload(&cuda.queue, update)?;
        (0..2).try_for_each(|half| shapes[half].check(recovery[half].shape))?;
        self.recovery = recovery;
        Ok(())
    }

    /// Returns the addresses of the recovery's halves, with null for an empty half.
    pub(super) fn recovery(&self) -> [Address; 2] {
        self.recovery.each_ref().map(|half| half.buffer.address)
    }

    pub(super) fn view(&self, expert: usize) -> MlpView {
        let (shapes, start) = (self.shape.matrices(), self.weights.address);
        let [mut gate, mut up] = [0, 1].map(|part| MatrixView::at(start, shapes[part]));
        let stride_bytes = gate.stride_bytes + up.stride_bytes;
        up.weights += u64::from(gate.stride_bytes);
        (gate.stride_bytes, up.stride_bytes) = (stride_bytes, stride_bytes);
        if self.shape.has_bias {
            gate.biases = start + u64::from(gate.panels) * u64::from(stride_bytes);
            up.biases = gate.biases + size_of::<[f32; PANEL_ROWS]>() as u64;
        }
        let down =
            MatrixView::at(start + (shapes[0].bytes() + shapes[1].bytes()) as u64, shapes[2]);
        let (swiglu, recovery) = (self.shape.swiglu, self.recovery());
        MlpView { matrices: [gate, up, down], swiglu, expert: expert as u64, recovery }
    }

    pub(super) fn check_lora(&self, lora: &[&LoraWeights], index: usize) -> Result<()> {
        let shapes = LoraShape::of_mlp(self.shape.width, self.shape.inner);
        let check =
            |it: &&LoraWeights| (0..2).try_for_each(|half| it.check(index, half, shapes[half]));
        lora.iter().try_for_each(check)
    }
}

/// The kernels of some matrices' formats, each of them once.
#[derive(Default)]
pub(super) struct Formats(pub Vec<Arc<ProductKernels>>);

impl Formats {
    pub fn add(&mut self, products: &[Arc<ProductKernels>]) {
        for kernels in products {
            if !self.0.iter().any(|known| Arc::ptr_eq(known, kernels)) {
                self.0.push(kernels.clone());
            }
        }
    }
}

/// The memory between the two products of some slots.
pub(super) struct Inner {
    /// The gate and up projections as floats, and the floats of each slot there.
    projected: Address,
    stride: u32,
    pub activated: InputRows,
}

impl Inner {
    pub fn reserve(
        cuda: &Cuda,
        scratch: &mut Scratch,
        input: &Operand,
        slots: usize,
        width: usize,
    ) -> Result<Self> {
        let stride = 2 * width.next_multiple_of(BLOCK);
        Ok(Self {
            projected: scratch.projected.reserve(&cuda.queue, slots * stride * size_of::<f32>())?,
            stride: stride as u32,
            activated: InputRows::reserve(cuda, &mut scratch.work, input.encoding, slots, width)?,
        })
    }

    /// Returns the product that writes the projections, but for its matrices and its input.
    pub fn gate_up(&self) -> Product {
        Product {
            out: self.projected,
            out_stride: self.stride,
            heads: 1,
            is_gate_up: 1,
            ..Product::default()
        }
    }

    /// Adds any LoRA weights to the projections, and activates them. `grid` has a block of threads
    /// for each slot.
    pub fn activate(
        &self,
        cuda: &Cuda,
        lora: Option<LoraLaunch>,
        activation: Activation,
        grid: [usize; 2],
    ) {
        let Self { projected, stride, activated } = *self;
        if let Some(lora) = lora {
            let launch = LoraLaunch { out: projected, out_stride: stride, adds: 1, ..lora };
            cuda.queue.launch(cuda.kernels.adapt, grid, &launch);
        }
        let activation = Activation { projected, stride, out: activated.view, ..activation };
        cuda.queue.launch(cuda.kernels.activate.sized_for(activated.width), grid, &activation);
    }
}

/// Returns the launch that applies LoRA weights to `input`, unless there are none. It has no
/// output yet.
pub(super) fn lora_launch(
    cuda: &Cuda,
    scratch: &mut Scratch,
    has_recovery: bool,
    lora: ByRow<LoraWeights>,
    input: InputRows,
) -> Result<Option<LoraLaunch>> {
    let tables = scratch.tables(cuda, lora, input.count)?;
    let launch = LoraLaunch { tables, input: input.view, heads: 1, ..LoraLaunch::default() };
    Ok((has_recovery || tables != 0).then_some(launch))
}

pub(super) fn dense(
    cuda: &Cuda,
    mlp: &Mlp,
    lora: ByRow<LoraWeights>,
    input: &Operand,
    scratch: &mut Scratch,
    out: &mut Rows,
) -> Result<()> {
    mlp.shape.check_input(input.encoding, input.rows.width)?;
    mlp.check_lora(&distinct(lora), 0)?;
    let MlpView { matrices, swiglu, recovery, .. } = mlp.view(0);
    let inner = Inner::reserve(cuda, scratch, input, input.rows.count, mlp.shape.inner)?;
    let launch = lora_launch(cuda, scratch, recovery[0] != 0, lora, input.rows)?;
    let mut formats = Formats::default();
    formats.add(&mlp.products[..2]);
    for kernels in &formats.0 {
        Product { matrices, ..inner.gate_up() }.launch_dense(cuda, kernels, input.rows);
    }
    let launch = launch.map(|launch| LoraLaunch { recovery: recovery[0], ..launch });
    let activation = Activation { swiglu, panels: matrices[0].panels, ..Activation::default() };
    inner.activate(cuda, launch, activation, [input.rows.count, 1]);
    product::by_head(
        cuda,
        matrices[2],
        &mlp.products[2],
        1,
        mlp.shape.width,
        inner.activated,
        out,
    )?;
    adapt(cuda, recovery[1], lora, 1, inner.activated, scratch, out)
}
