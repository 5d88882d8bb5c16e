//! LoRA weights on the GPU, and the launches of `low_rank.cu`.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::operand::{InputRows, OperandView};
use super::queue::Queue;
use super::rows::Rows;
use super::scratch::Scratch;
use crate::error::{check_index, check_shape};
use crate::low_rank::LoraShape;
use crate::{ByRow, LoraUpdate, LowRank, Result};

mirrored! {
    struct LoraLaunch {
        tables: Address,
        groups: Address,
        slots: Address,
        input: OperandView,
        out: Address,
        recovery: Address,
        out_stride: u32,
        heads: u32,
        half: u32,
        adds: u32,
    }
}

/// The words of a [`LowRank`] in device memory.
#[derive(Default)]
pub(super) struct PackedLora {
    pub buffer: Buffer,
    words: usize,
    pub shape: Option<LoraShape>,
}

impl PackedLora {
    pub fn upload(queue: &Arc<Queue>, update: &LoraUpdate) -> Result<[Self; 2]> {
        let mut halves: [Self; 2] = Default::default();
        for (half, packed) in halves.iter_mut().zip(update).filter(|(_, it)| !it.is_empty()) {
            half.buffer.write(queue, cast_slice(packed.words()))?;
            (half.words, half.shape) = (packed.words().len(), LoraShape::of_words(packed.words()));
        }
        Ok(halves)
    }

    pub fn download(&self, queue: &Queue) -> Result<LowRank> {
        let mut words = vec![0; self.words];
        queue.download([(self.buffer.address, cast_slice_mut(&mut words))])?;
        LowRank::from_words(words)
    }
}

/// One adapter's LoRA weights, with an entry for each head or expert.
pub struct LoraWeights {
    entries: Vec<[PackedLora; 2]>,
    /// The address of each entry's halves, or zero for an empty half.
    table: Buffer,
}

impl LoraWeights {
    pub(super) fn new(cuda: &Cuda, count: usize) -> Result<Self> {
        let mut table = Buffer::default();
        table.write(&cuda.queue, &vec![0; count * size_of::<[Address; 2]>()])?;
        Ok(Self { entries: (0..count).map(|_| Default::default()).collect(), table })
    }

    fn get(&self, index: usize) -> Result<&[PackedLora; 2]> {
        check_index("adapter", "update", index, self.entries.len())?;
        Ok(&self.entries[index])
    }

    pub(super) fn set(&mut self, cuda: &Cuda, index: usize, update: &LoraUpdate) -> Result<()> {
        self.get(index)?;
        let halves = PackedLora::upload(&cuda.queue, update)?;
        let to = self.table.address + (index * size_of::<[Address; 2]>()) as u64;
        cuda.queue.upload(to, cast_slice(&halves.each_ref().map(|half| half.buffer.address)))?;
        self.entries[index] = halves;
        Ok(())
    }

    pub(super) fn export(&self, cuda: &Cuda, index: usize) -> Result<LoraUpdate> {
        let [first, second] = self.get(index)?.each_ref().map(|half| half.download(&cuda.queue));
        Ok([first?, second?])
    }

    pub(super) fn check(&self, index: usize, half: usize, expected: LoraShape) -> Result<()> {
        expected.check(self.get(index)?[half].shape)
    }
}

/// Returns the LoRA weights that any row uses, each of them once.
pub(super) fn distinct<'a>(lora: ByRow<'a, LoraWeights>) -> Vec<&'a LoraWeights> {
    let mut all: Vec<_> = lora.iter().flatten().copied().collect();
    all.sort_by_key(|lora| lora.table.address);
    all.dedup_by_key(|lora| lora.table.address);
    all
}

impl Scratch {
    /// Uploads the address of each row's table of LoRA weights. Returns null if `lora` is empty.
    pub(super) fn tables(
        &mut self,
        cuda: &Cuda,
        lora: ByRow<LoraWeights>,
        rows: usize,
    ) -> Result<Address> {
        if lora.is_empty() {
            return Ok(0);
        }
        check_shape("adapt", "rows", rows, lora.len())?;
        let tables: Vec<_> = lora.iter().map(|it| it.map_or(0, |it| it.table.address)).collect();
        self.tables.write(&cuda.queue, cast_slice(&tables))
    }
}

/// Adds the recovery, which may be null, and each row's LoRA weights to `out`. `half` selects the
/// half of each [`LoraUpdate`].
pub(super) fn adapt(
    cuda: &Cuda,
    recovery: Address,
    lora: ByRow<LoraWeights>,
    half: usize,
    input: InputRows,
    scratch: &mut Scratch,
    out: &mut Rows,
) -> Result<()> {
    if lora.is_empty() && recovery == 0 {
        return Ok(());
    }
    let tables = scratch.tables(cuda, lora, out.count)?;
    let heads = (input.count / out.count).max(1);
    check_shape("adapt", "input rows", heads * out.count, input.count)?;
    let shape = LoraShape { outputs: out.width / heads, inputs: input.width };
    for lora in distinct(lora) {
        (0..heads).try_for_each(|head| lora.check(head, half, shape))?;
    }
    let launch = LoraLaunch {
        tables,
        recovery,
        input: input.view,
        out: out.view().values,
        out_stride: shape.outputs as u32,
        heads: heads as u32,
        half: half as u32,
        adds: 1,
        ..LoraLaunch::default()
    };
    cuda.queue.launch(cuda.kernels.adapt, [input.count, 1], &launch);
    Ok(())
}
