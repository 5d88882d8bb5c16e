//! An adapter's factors, cut and stacked as the model's own weights are.

use std::collections::BTreeMap;

use trackyard_kernels::{BLOCK, Expansion, LoraUpdate, LowRank, Shrink, Tensor, mlp_update_shapes};

use super::modules::{MAX_RANK, Module, Place};
use super::{Adapter, refusal};
use crate::storage::float_type;
use crate::{Error, LayerId, MatrixSpec, MlpSpec, ModelSpec, Result, Slice};

/// Weights of a track that an adapter may change.
#[derive(Clone)]
pub enum Target {
    Matrix(MatrixSpec),
    Mlp(Box<MlpSpec>),
}

/// Some outputs of a matrix, as part of one of a module's.
pub(super) struct Piece {
    pub place: Place,
    matrix: usize,
    /// The module's outputs and inputs that it has.
    grid: [Vec<usize>; 2],
    /// Then the module's inputs are its outputs.
    is_transposed: bool,
    pub first_output: usize,
}

/// The outputs and inputs of one half of an update, and the pieces that it is made of.
#[derive(Default)]
pub(super) struct Layout {
    pub shape: (usize, usize),
    pub pieces: Vec<Piece>,
}

impl Piece {
    fn of(slice: &Slice, first_output: usize) -> Option<Self> {
        let (grid, is_transposed) = (slice.grid(), slice.is_transposed());
        Some(Self { place: Place::of(slice)?, matrix: 0, grid, is_transposed, first_output })
    }

    /// Where its own outputs and inputs are in the module.
    pub fn sides(&self) -> [&[usize]; 2] {
        let [outputs, inputs] = &self.grid;
        if self.is_transposed { [inputs, outputs] } else { [outputs, inputs] }
    }
}

fn stacked_layouts(parts: &[Slice]) -> [Layout; 2] {
    let (mut pieces, mut outputs) = (Vec::new(), 0);
    for part in parts {
        pieces.extend(Piece::of(part, outputs));
        outputs += part.outputs();
    }
    [Layout { shape: (outputs, parts[0].inputs()), pieces }, Layout::default()]
}

/// `pieces` takes a projection's number, and its first output.
fn mlp_layouts(mlp: &MlpSpec, pieces: impl Fn(usize, usize) -> Vec<Piece>) -> [Layout; 2] {
    let shape = mlp.shape();
    let [gate_up, down] = mlp_update_shapes(shape.width, shape.inner);
    let mut first = pieces(0, 0);
    first.extend(pieces(1, shape.inner.next_multiple_of(BLOCK)));
    [Layout { shape: gate_up, pieces: first }, Layout { shape: down, pieces: pieces(2, 0) }]
}

pub(super) fn expert_layouts(mlp: &MlpSpec, layer: usize, expert: usize) -> [Layout; 2] {
    mlp_layouts(mlp, |projection, first_output| {
        let (slice, is_down) = (mlp.parts()[projection], projection == 2);
        let [outputs, inputs] = [slice.outputs(), slice.inputs()];
        let piece = |place, matrix, first: usize, step: usize| {
            let grid = [(first..).step_by(step).take(outputs).collect(), (0..inputs).collect()];
            Piece { place, matrix, grid, is_transposed: false, first_output }
        };
        let (first, step) = match slice.alternates() {
            true => (projection, 2),
            false => (projection % 2 * outputs, 1),
        };
        vec![
            piece(Place::Expert(layer, expert, projection), 0, 0, 1),
            piece(Place::Fused { layer, is_down }, expert, first, step),
        ]
    })
}

/// One update's, or those of one for each head.
pub(super) fn target_layouts(target: &Target) -> Vec<[Layout; 2]> {
    match target {
        Target::Matrix(MatrixSpec { parts, is_by_head, .. }) => {
            parts.chunks(if *is_by_head { 1 } else { parts.len() }).map(stacked_layouts).collect()
        }
        Target::Mlp(mlp) => {
            vec![mlp_layouts(mlp, |at, first| {
                Piece::of(mlp.parts()[at], first).into_iter().collect()
            })]
        }
    }
}

/// Keeps the tensors that it has read, since all experts of a layer may be in one.
struct Reader<'a> {
    adapter: &'a Adapter,
    factors: BTreeMap<Place, [Vec<f32>; 2]>,
}

impl Reader<'_> {
    fn read(&self, module: &Module) -> Result<[Vec<f32>; 2]> {
        let [first, second] = module.tensors().map(|name| {
            let location = self.adapter.tensors.find(&name)?;
            let (shape, dtype) = (&location.info.shape, float_type(location.info.dtype));
            let dtype = dtype.ok_or_else(|| Error::tensor(&name, "it has no floats"))?;
            let bytes = location.read(0, shape[0] * shape[1] * dtype.bytes())?;
            let tensor = Tensor::new(dtype, shape[0], shape[1], bytes);
            tensor.and_then(|it| it.to_floats()).map_err(|cause| Error::tensor(&name, cause))
        });
        Ok([first?, second?])
    }

    fn pack(&mut self, Layout { shape, pieces }: Layout) -> Result<LowRank> {
        let (mut shrinks, mut shrunk, mut expansions) = (Vec::new(), Vec::new(), Vec::new());
        for Piece { place, matrix, mut grid, is_transposed, first_output } in pieces {
            let Some(module) = self.adapter.modules.get(&place) else { continue };
            if !self.factors.contains_key(&place) {
                self.factors.insert(place.clone(), self.read(module)?);
            }
            let (&Module { rank: ranks, scale, count, .. }, [a, b]) =
                (module, &self.factors[&place]);
            // PEFT has each matrix's ranks together in the first factor, and apart in the second.
            let weight = |is_first: bool, rank: usize, at: usize| match is_first {
                true => a[(matrix * ranks + rank) * (a.len() / (count * ranks)) + at],
                false => b[(at * ranks + rank) * count + matrix],
            };
            if is_transposed {
                grid.reverse();
            }
            let ([outputs, inputs], shrinks_by_first) = (grid, module.is_flipped == is_transposed);
            let key = (place.clone(), inputs.clone());
            let shrink = shrunk.iter().position(|known| *known == key).unwrap_or_else(|| {
                let cells = (0..ranks).flat_map(|rank| inputs.iter().map(move |&at| (rank, at)));
                let weights = cells.map(|(rank, at)| weight(shrinks_by_first, rank, at)).collect();
                shrinks.push(Shrink { weights, scale });
                shrinks.len() - 1
            });
            shrunk.resize(shrinks.len(), key);
            let cells = outputs.iter().flat_map(|&at| (0..ranks).map(move |rank| (rank, at)));
            let weights = cells.map(|(rank, at)| weight(!shrinks_by_first, rank, at)).collect();
            expansions.push(Expansion { shrink, first_output, weights });
        }
        LowRank::new(shape, &shrinks, &expansions).map_err(|e| refusal(&self.adapter.source, e))
    }

    fn update(&mut self, [first, second]: [Layout; 2]) -> Result<LoraUpdate> {
        Ok([self.pack(first)?, self.pack(second)?])
    }
}

impl Adapter {
    /// No update of an expert has more.
    pub fn most_bytes(mlp: &MlpSpec) -> usize {
        let shapes = mlp_update_shapes(mlp.shape().width, mlp.shape().inner);
        shapes.iter().map(|(outputs, inputs)| 5 * MAX_RANK * (outputs + inputs + 2 * BLOCK)).sum()
    }

    /// One, or one for each head. It blocks.
    pub fn updates(&self, target: &Target) -> Result<Vec<LoraUpdate>> {
        let mut reader = Reader { adapter: self, factors: BTreeMap::new() };
        target_layouts(target).into_iter().map(|layouts| reader.update(layouts)).collect()
    }

    /// One for each of these experts of a layer. It blocks.
    pub fn parts(
        &self,
        spec: &ModelSpec,
        layer: LayerId,
        experts: &[usize],
    ) -> Result<Vec<LoraUpdate>> {
        let mut reader = Reader { adapter: self, factors: BTreeMap::new() };
        let part = |&expert: &usize| match spec.shard(layer, expert) {
            Some(mlp) => reader.update(expert_layouts(mlp, layer.layer, expert)),
            None => Ok(LoraUpdate::default()),
        };
        experts.iter().map(part).collect()
    }
}
