//! Which rows of an adapter's modules belong to each of the model's matrices.

use trackyard_kernels::{BLOCK, LoraShape};

use super::modules::Site;
use crate::{MatrixSpec, MlpSpec, Slice};

/// Weights of a track that an adapter may change.
#[derive(Clone)]
pub enum LoraTarget {
    Matrix(MatrixSpec),
    Mlp(Box<MlpSpec>),
}

/// A run of a matrix's outputs that one module may change.
pub(super) struct Segment {
    pub site: Site,
    /// The index of the matrix within the module, which has several where experts are fused.
    pub matrix: usize,
    /// The indices of the module's outputs and of its inputs that the segment covers.
    grid: [Vec<usize>; 2],
    /// Whether the module's inputs are the segment's outputs.
    pub is_transposed: bool,
    pub first_output: usize,
}

/// The segments that make up the LoRA weights of one matrix.
#[derive(Default)]
pub(super) struct Layout {
    pub shape: LoraShape,
    pub segments: Vec<Segment>,
}

impl Segment {
    fn of(slice: &Slice, first_output: usize) -> Option<Self> {
        let (grid, is_transposed) = (slice.grid(), slice.is_transposed());
        Some(Self { site: Site::of(slice)?, matrix: 0, grid, is_transposed, first_output })
    }

    /// Returns where the segment's own outputs and inputs are in the module.
    pub fn sides(&self) -> [&[usize]; 2] {
        let [outputs, inputs] = &self.grid;
        if self.is_transposed { [inputs, outputs] } else { [outputs, inputs] }
    }
}

fn stacked_layouts(parts: &[Slice]) -> [Layout; 2] {
    let (mut segments, mut outputs) = (Vec::new(), 0);
    for part in parts {
        segments.extend(Segment::of(part, outputs));
        outputs += part.outputs();
    }
    [
        Layout { shape: LoraShape { outputs, inputs: parts[0].inputs() }, segments },
        Layout::default(),
    ]
}

/// Returns the layouts of the gate and up projections, and of the down projection. `segments` takes
/// a projection's index and its first output.
fn mlp_layouts(mlp: &MlpSpec, segments: impl Fn(usize, usize) -> Vec<Segment>) -> [Layout; 2] {
    let shape = mlp.shape();
    let [gate_up, down] = LoraShape::of_mlp(shape.width, shape.inner);
    let mut first = segments(0, 0);
    first.extend(segments(1, shape.inner.next_multiple_of(BLOCK)));
    [Layout { shape: gate_up, segments: first }, Layout { shape: down, segments: segments(2, 0) }]
}

pub(super) fn expert_layouts(mlp: &MlpSpec, layer: usize, expert: usize) -> [Layout; 2] {
    mlp_layouts(mlp, |projection, first_output| {
        let (slice, is_down) = (mlp.parts()[projection], projection == 2);
        let [outputs, inputs] = [slice.outputs(), slice.inputs()];
        let segment = |site, matrix, first: usize, step: usize| {
            let grid = [(first..).step_by(step).take(outputs).collect(), (0..inputs).collect()];
            Segment { site, matrix, grid, is_transposed: false, first_output }
        };
        let (first, step) = match slice.alternates() {
            true => (projection, 2),
            false => (projection % 2 * outputs, 1),
        };
        vec![
            segment(Site::Expert { layer, expert, projection }, 0, 0, 1),
            segment(Site::Fused { layer, is_down }, expert, first, step),
        ]
    })
}

/// Returns one pair of layouts for the target, or one pair for each head.
pub(super) fn target_layouts(target: &LoraTarget) -> Vec<[Layout; 2]> {
    match target {
        LoraTarget::Matrix(MatrixSpec { parts, is_by_head, .. }) => {
            parts.chunks(if *is_by_head { 1 } else { parts.len() }).map(stacked_layouts).collect()
        }
        LoraTarget::Mlp(mlp) => {
            vec![mlp_layouts(mlp, |at, first| {
                Segment::of(mlp.parts()[at], first).into_iter().collect()
            })]
        }
    }
}
