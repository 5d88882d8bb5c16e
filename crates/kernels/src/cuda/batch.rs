//! The positions and pages of a step's rows, and RoPE at those positions.

use bytemuck::cast_slice;

use super::attention_plan::Plan;
use super::buffer::Buffer;
use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::mirrored;
use super::rows::{RowOpKind, Rows, RowsView};
use crate::batch::{Positions, RowPosition};
use crate::{AttentionShape, MAX_SAVES, PAGE_TOKENS, Result, Rope, SavedState, Segment};

mirrored! {
    struct Place { position: u32, page: u32, first_page: u32 }
    struct Saved { page: u32, position: u32 }
    struct Run {
        first_row: u32,
        first_position: u32,
        end: u32,
        save_count: u32,
        start: Saved,
        saves: [Saved; MAX_SAVES],
    }
    struct Rotate {
        qkv: RowsView,
        places: Address,
        frequencies: Address,
        heads: u32,
        head_width: u32,
        first: u32,
        pairs: u32,
        adjacent: u32,
        amplitude: f32,
        lag: u64,
    }
}

/// Describes each segment's rows and saved states to `recurrence.cu`.
fn runs(segments: &[Segment]) -> Vec<Run> {
    let saved = |state: &SavedState| Saved { page: state.page, position: state.position as u32 };
    let run = |first_row: &mut usize, segment: &Segment| {
        let saves = &segment.recurrence.saves;
        *first_row += segment.rows;
        Some(Run {
            first_row: (*first_row - segment.rows) as u32,
            first_position: segment.first_position as u32,
            end: (segment.first_position + segment.rows) as u32,
            save_count: saves.len() as u32,
            start: saved(&segment.recurrence.start),
            saves: std::array::from_fn(|index| saves.get(index).map(saved).unwrap_or_default()),
        })
    };
    segments.iter().scan(0, run).collect()
}

/// Returns where each segment's pages start in [`Batch::pages`].
fn first_pages(segments: &[Segment]) -> Vec<u32> {
    let start = |end: &mut u32, segment: &Segment| {
        Some(std::mem::replace(end, *end + segment.pages.len() as u32))
    };
    segments.iter().scan(0, start).collect()
}

#[derive(Default)]
pub struct Batch {
    pub(super) positions: Positions,
    tables: Buffer,
    /// The table of each row's [`Place`].
    pub(super) places: Address,
    /// The table of all segments' pages, in order.
    pub(super) pages: Address,
    /// The table of each segment's [`Run`].
    pub(super) runs: Address,
    /// The attention plans, whose buffers are reused from step to step.
    pub(super) plans: Vec<Plan>,
    /// The partial results that attention's tasks leave for `merge`.
    pub(super) partials: Buffer,
    /// The frequencies of each RoPE that has been used so far.
    frequencies: Vec<(Rope, Buffer)>,
}

impl Batch {
    pub(super) fn set(&mut self, cuda: &Cuda, segments: &[Segment]) -> Result<()> {
        self.plans.iter_mut().for_each(|plan| plan.made_for = None);
        let mut positions = std::mem::take(&mut self.positions);
        positions.set(segments)?;
        let first_pages = first_pages(segments);
        let place = |&RowPosition { segment, position }: &RowPosition| Place {
            position: position as u32,
            page: segments[segment].pages[position / PAGE_TOKENS],
            first_page: first_pages[segment],
        };
        let places: Vec<Place> = positions.rows.iter().map(place).collect();
        let pages: Vec<u32> = segments.iter().flat_map(|segment| &segment.pages).copied().collect();
        let runs = runs(segments);
        let tables = [cast_slice(&places), cast_slice(&pages), cast_slice(&runs)];
        [self.places, self.pages, self.runs] = self.tables.write_tables(&cuda.queue, tables)?;
        // The positions are set last, so that after a failure no kernel reads tables that are not
        // there.
        self.positions = positions;
        Ok(())
    }

    fn frequencies(&mut self, cuda: &Cuda, rope: Rope) -> Result<Address> {
        if let Some((_, known)) = self.frequencies.iter().find(|(key, _)| *key == rope) {
            return Ok(known.address);
        }
        let mut buffer = Buffer::default();
        let address = buffer.write(&cuda.queue, cast_slice(&rope.frequencies()))?;
        self.frequencies.push((rope, buffer));
        Ok(address)
    }

    pub(super) fn rotate(
        &mut self,
        cuda: &Cuda,
        qkv: &mut Rows,
        shape: &AttentionShape,
        rope: Rope,
    ) -> Result<()> {
        self.positions.check_rows("rotate", qkv.count)?;
        rope.check(shape.head_width)?;
        let heads = (shape.heads + shape.kv_heads).min(qkv.width / shape.head_width);
        let op = Rotate {
            qkv: qkv.view(),
            places: self.places,
            frequencies: self.frequencies(cuda, rope)?,
            heads: heads as u32,
            head_width: shape.head_width as u32,
            first: rope.first as u32,
            pairs: rope.pairs as u32,
            adjacent: rope.adjacent.into(),
            amplitude: rope.amplitude,
            lag: rope.lag as u64,
        };
        cuda.row_op(RowOpKind::Rotate, qkv.count, heads * rope.pairs, op, &[op.qkv.layout()]);
        Ok(())
    }
}
