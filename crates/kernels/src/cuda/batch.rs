//! The positions and pages of a step's rows, and the rotation by them.

use bytemuck::cast_slice;

use super::attention::Plan;
use super::buffer::Buffer;
use super::driver::Address;
use super::rows::{Rows, RowsView, StepKind};
use super::{Cuda, mirrored};
use crate::batch::Positions;
use crate::{AttentionShape, PAGE_TOKENS, Result, Rope, Segment};

mirrored! {
    struct Place { position: u32, page: u32 }
    struct Rotate { qkv: RowsView, places: Address, frequencies: Address, heads: u32, half_width: u32, adjacent: u64 }
}

#[derive(Default)]
pub struct Batch {
    pub(super) positions: Positions,
    tables: Buffer,
    /// For each row.
    pub(super) places: Address,
    /// Those of all segments, in order.
    pub(super) pages: Address,
    pub(super) plans: Vec<Plan>,
    pub(super) partials: Buffer,
    /// For each rotation and half width so far.
    frequencies: Vec<((Rope, usize), Buffer)>,
}

impl Batch {
    pub(super) fn set(&mut self, cuda: &Cuda, segments: &[Segment]) -> Result<()> {
        self.plans.iter_mut().for_each(|plan| plan.made_for = None);
        let mut positions = std::mem::take(&mut self.positions);
        positions.set(segments)?;
        let place = |&(segment, position): &(usize, usize)| Place {
            position: position as u32,
            page: segments[segment].pages[position / PAGE_TOKENS],
        };
        let places: Vec<Place> = positions.rows.iter().map(place).collect();
        let pages: Vec<u32> = segments.iter().flat_map(|segment| &segment.pages).copied().collect();
        [self.places, self.pages] =
            self.tables.write_tables(&cuda.queue, [cast_slice(&places), cast_slice(&pages)])?;
        // Only now, so that after a failure no kernel reads tables that are not there.
        self.positions = positions;
        Ok(())
    }

    fn frequencies(&mut self, cuda: &Cuda, rope: Rope, half: usize) -> Result<Address> {
        if let Some((_, known)) = self.frequencies.iter().find(|(key, _)| *key == (rope, half)) {
            return Ok(known.address);
        }
        let mut buffer = Buffer::default();
        let address = buffer.write(&cuda.queue, cast_slice(&rope.frequencies(half)))?;
        self.frequencies.push(((rope, half), buffer));
        Ok(address)
    }

    pub(super) fn rotate(
        &mut self,
        cuda: &Cuda,
        qkv: &mut Rows,
        shape: &AttentionShape,
        rope: Rope,
    ) -> Result<()> {
        self.positions.check_rows("rotate", (qkv.count, qkv.width), shape)?;
        let (heads, half) = (
            (shape.heads + shape.kv_heads).min(qkv.width / shape.head_width),
            shape.head_width / 2,
        );
        let step = Rotate {
            qkv: qkv.view(),
            places: self.places,
            frequencies: self.frequencies(cuda, rope, half)?,
            heads: heads as u32,
            half_width: half as u32,
            adjacent: rope.adjacent.into(),
        };
        cuda.row_step(StepKind::Rotate, (qkv.count, heads * half), step, &[step.qkv.layout()]);
        Ok(())
    }
}
