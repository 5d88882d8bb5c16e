//! The positions of a step's rows, and the rotation by them.

use super::Cpu;
use super::rows::Rows;
use crate::error::{check_index, check_shape};
use crate::{AttentionShape, PAGE_TOKENS, Result, Rope, Segment};

#[derive(Default)]
pub struct Batch {
    pub(super) segments: Vec<Segment>,
    /// For each row, its segment and its position.
    pub(super) rows: Vec<(usize, usize)>,
    /// Layers mostly share their angles, so a step computes them once.
    angles_for: Option<(Rope, usize)>,
    /// Sine and cosine for each row and pair of elements.
    angles: Vec<(f32, f32)>,
}

impl Batch {
    pub(super) fn set(&mut self, segments: &[Segment]) -> Result<()> {
        self.segments = segments.to_vec();
        self.rows.clear();
        self.angles_for = None;
        for (index, segment) in segments.iter().enumerate() {
            let end = segment.first_position + segment.rows;
            let capacity = segment.pages.len() * PAGE_TOKENS;
            check_index("set_batch", "position", end.saturating_sub(1), capacity)?;
            self.rows.extend((segment.first_position..end).map(|position| (index, position)));
        }
        Ok(())
    }

    pub(super) fn check(
        &self,
        operation: &'static str,
        qkv: &Rows,
        shape: &AttentionShape,
    ) -> Result<()> {
        check_shape(operation, "rows", self.rows.len(), qkv.count)?;
        check_shape(operation, "width", shape.query_width() + 2 * shape.kv_width(), qkv.width)
    }

    pub(super) fn rotate(
        &mut self,
        cpu: &Cpu,
        qkv: &mut Rows,
        shape: &AttentionShape,
        rope: Rope,
    ) -> Result<()> {
        self.check("rotate", qkv, shape)?;
        let half = shape.head_width / 2;
        if self.angles_for != Some((rope, half)) {
            // In f32, as the models were trained.
            let frequency = |pair: usize| 1.0 / libm::powf(rope.theta, pair as f32 / half as f32);
            let frequencies: Vec<f32> = (0..half).map(frequency).collect();
            self.angles.clear();
            for &(_, position) in &self.rows {
                self.angles.extend(frequencies.iter().map(|f| libm::sincosf(position as f32 * f)));
            }
            self.angles_for = Some((rope, half));
        }
        qkv.update(cpu, |row, values| {
            let angles = &self.angles[row * half..][..half];
            let heads = values.chunks_exact_mut(shape.head_width);
            for head in heads.take(shape.heads + shape.kv_heads) {
                let (first, second) = head.split_at_mut(half);
                for ((x, y), (sin, cos)) in first.iter_mut().zip(second).zip(angles) {
                    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                }
            }
        });
        Ok(())
    }
}
