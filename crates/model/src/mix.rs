//! The formats of `--weights q4_mix`. docs/models.md has the measurements behind them.

use trackyard_kernels::{Affine, WeightFormat};

use crate::inventory::InventoryMut;
use crate::{MatrixSpec, MlpSpec, ModelSpec};

/// A matrix with fewer outputs keeps its 8 bits, which cost little and often steer other layers.
const LEAST_OUTPUTS: usize = 256;

/// Replaces a format of `q4`, if rows of so many columns allow it.
fn refine(format: &mut WeightFormat, columns: usize) {
    let finer = match format {
        WeightFormat::Q4 => Affine::Q4K,
        WeightFormat::Q8 => Affine::Q5K,
        _ => return,
    };
    if finer.rounds(columns) {
        *format = WeightFormat::Affine(finer);
    }
}

fn refine_matrix(matrix: &mut MatrixSpec) {
    let shape = matrix.shape();
    if shape.rows >= LEAST_OUTPUTS {
        refine(&mut matrix.format, shape.columns);
    }
}

fn refine_mlp(mlp: &mut MlpSpec) {
    let columns = mlp.parts().map(|part| part.inputs());
    mlp.formats.iter_mut().zip(columns).for_each(|(format, columns)| refine(format, columns));
}

impl ModelSpec {
    /// Turns the formats of `q4` into those of `q4_mix`.
    pub(crate) fn mix_formats(&mut self) {
        let (mut all, mut routed) = (InventoryMut::default(), Vec::new());
        all.matrices.extend([&mut self.embedding].into_iter().chain(&mut self.output));
        self.experts.values_mut().for_each(|layer| routed.extend(all.add_experts(layer)));
        let tracks = self.blocks.iter_mut().flat_map(|block| &mut block.tracks);
        tracks.flat_map(|track| &mut track.parts).for_each(|part| all.add_part(part));
        all.matrices.into_iter().for_each(refine_matrix);
        routed.into_iter().chain(all.mlps).for_each(refine_mlp);
        self.prediction.iter_mut().for_each(|layer| layer.mix_formats());
    }
}
