//! The positions of a step's rows, and RoPE at those positions.

use super::handle::Cpu;
use super::passes::Lanes;
use super::rows::Rows;
use crate::batch::{Positions, RowPosition};
use crate::{AttentionShape, Result, Rope, Segment};

#[derive(Default)]
pub struct Batch {
    pub(super) positions: Positions,
    /// The sine and cosine for each row and each pair of columns, for each RoPE that the step has
    /// used. Layers mostly share them.
    angles: Vec<(Rope, Vec<(f32, f32)>)>,
    /// The scores between two passes of attention.
    pub(super) scores: Vec<Lanes>,
}

impl Batch {
    pub(super) fn set(&mut self, segments: &[Segment]) -> Result<()> {
        self.angles.clear();
        self.positions.set(segments)
    }

    pub(super) fn rotate(
        &mut self,
        cpu: &Cpu,
        qkv: &mut Rows,
        shape: &AttentionShape,
        rope: Rope,
    ) -> Result<()> {
        self.positions.check_rows("rotate", qkv.count)?;
        rope.check(shape.head_width)?;
        let half = rope.pairs;
        let known = self.angles.iter().position(|(used, _)| *used == rope);
        let index = known.unwrap_or(self.angles.len());
        if known.is_none() {
            let (frequencies, mut all) = (rope.frequencies(), Vec::new());
            for &RowPosition { position, .. } in &self.positions.rows {
                let position = position.saturating_sub(rope.lag) as f32;
                let angles = frequencies.iter().map(|f| libm::sincosf(position * f));
                all.extend(angles.map(|(sin, cos)| (sin * rope.amplitude, cos * rope.amplitude)));
            }
            self.angles.push((rope, all));
        }
        qkv.update(cpu, |row, values| {
            let angles = &self.angles[index].1[row * half..][..half];
            let heads = values.chunks_exact_mut(shape.head_width);
            for head in heads.take(shape.heads + shape.kv_heads) {
                let head = &mut head[rope.first..][..2 * half];
                let rotate = |x: &mut f32, y: &mut f32, (sin, cos): &(f32, f32)| {
                    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                };
                if rope.adjacent {
                    head.as_chunks_mut()
                        .0
                        .iter_mut()
                        .zip(angles)
                        .for_each(|([x, y], a)| rotate(x, y, a));
                } else {
                    let (first, second) = head.split_at_mut(half);
                    first
                        .iter_mut()
                        .zip(second)
                        .zip(angles)
                        .for_each(|((x, y), a)| rotate(x, y, a));
                }
            }
        });
        Ok(())
    }
}
