//! A checkpoint that `trackyard compress` wrote, in which each slice is a piece of its own.

use trackyard_kernels::{
    BLOCK, Dtype, Expansion, LoraShape, LoraUpdate, LowRank, Shrink, WeightFormat,
};

use super::located::Located;
use super::tensor_source::TensorSource;
use crate::compressed::pieces::{
    EXPAND, FLOATS, PALETTE, PALETTE_SHAPE, SHRINK, piece_name, stored_names,
};
use crate::digest::HashingReader;
use crate::files::{DtypeSet, TensorIndex};
use crate::stored::{CodedTensor, FloatTensor, StoredTensor, to_floats};
use crate::{Error, MlpSpec, ModelSpec, Result, Slice};

const FLOAT_TYPES: DtypeSet = DtypeSet { description: "a float", dtypes: &["BF16", "F16", "F32"] };
const PALETTE_TYPES: DtypeSet = DtypeSet { description: "I8", dtypes: &["I8"] };
const RECOVERY_TYPES: DtypeSet = DtypeSet { description: "BF16", dtypes: &["BF16"] };

pub(crate) struct CompressedSource {
    pub index: TensorIndex,
}

impl CompressedSource {
    /// Finds the piece that holds all of `slice`. A slice is less than a piece where heads or bands
    /// are cut from it.
    fn locate_piece(&self, slice: &Slice) -> Result<Located<'_>> {
        let holding = |name: &str| {
            let (piece, kind) = name.rsplit_once(':')?;
            let format = WeightFormat::ALL.into_iter().find(|format| format.name() == kind);
            let piece = slice.named(piece).filter(|_| format.is_some() || kind == FLOATS)?;
            Some((slice.within(&piece)?, piece, format))
        };
        let prefixes = [piece_name(slice, ""), format!("{}[", slice.tensor)];
        let found =
            prefixes.iter().flat_map(|prefix| self.index.starting_with(prefix)).find_map(holding);
        let (part, piece, format) = found.ok_or_else(|| Error::missing(&slice.name()))?;
        let stored: Box<dyn StoredTensor> = match format {
            Some(format) => Box::new(self.open_coded(&piece, format)?),
            None => Box::new(self.open_floats(&piece)?),
        };
        Ok(Located { stored, slices: vec![part] })
    }

    fn open_floats(&self, piece: &Slice) -> Result<FloatTensor<'_>> {
        let name = piece_name(piece, FLOATS);
        let values =
            self.index.find_shaped(&name, FLOAT_TYPES, &[piece.outputs(), piece.inputs()])?;
        FloatTensor::new(values, piece.inputs()).ok_or_else(|| Error::missing(&name))
    }

    fn open_coded(&self, piece: &Slice, format: WeightFormat) -> Result<CodedTensor<'_>> {
        let find = |kind, types, shape: [usize; 2]| {
            self.index.find_shaped(&piece_name(piece, kind), types, &shape)
        };
        let columns = piece.inputs();
        let shape = [piece.outputs(), format.stored_row_bytes(columns)];
        let codes = find(format.name(), DtypeSet::BYTES, shape)?;
        let palette = format.is_palette().then(|| find(PALETTE, PALETTE_TYPES, PALETTE_SHAPE));
        Ok(CodedTensor { codes, format, palette: palette.transpose()?, columns })
    }

    /// Reads the recovery adapter of the gate and up projections (half 0), or of the down
    /// projection (half 1). Each half is named after the piece of its first projection.
    fn read_recovery_half(
        &self,
        mlp: &MlpSpec,
        half: usize,
        reader: &mut HashingReader,
    ) -> Result<LowRank> {
        let (shape, rank) = (mlp.shape(), mlp.recovery_rank);
        let projections = &mlp.halves()[half];
        let (outputs, inputs) = (projections[0].outputs(), projections[0].inputs());
        let failed = |cause| Error::tensor(&mlp.gate.tensor, cause);
        let mut read = |kind, rows, columns| {
            let name = piece_name(projections[0], kind);
            let factor = self.index.find_shaped(&name, RECOVERY_TYPES, &[rows, columns])?;
            to_floats(Dtype::Bf16, reader.read(&[factor.whole()])?.take()).map_err(failed)
        };
        let shrink = Shrink { weights: read(SHRINK, rank, inputs)?, scale: 1.0 };
        let expand = read(EXPAND, projections.len() * outputs, rank)?;
        let first_outputs = (0..).step_by(outputs.next_multiple_of(BLOCK));
        let expansions = expand.chunks(outputs * rank).zip(first_outputs);
        let expansions = expansions.map(|(weights, first_output)| Expansion {
            shrink: 0,
            first_output,
            weights: weights.into(),
        });
        let sides = LoraShape::of_mlp(shape.width, shape.inner)[half];
        LowRank::new(sides, &[shrink], &expansions.collect::<Vec<_>>()).map_err(failed)
    }
}

impl TensorSource for CompressedSource {
    fn has(&self, tensor: &str) -> bool {
        self.index.has(tensor)
    }

    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        slices.iter().map(|slice| self.locate_piece(slice)).collect()
    }

    /// Demands exactly the pieces that `compress` writes. A piece's name has its rows, columns and
    /// format, so equal names also rule out a misreading.
    fn refuse_leftovers(&self, spec: &ModelSpec) -> Result<()> {
        let expected = stored_names(spec);
        if let Some(name) = self.index.names().find(|name| !expected.contains(*name)) {
            return Err(Error::unused(name));
        }
        expected.iter().try_for_each(|name| self.index.find(name).map(drop))
    }

    fn read_recovery(&self, mlp: &MlpSpec, reader: &mut HashingReader) -> Result<LoraUpdate> {
        Ok([self.read_recovery_half(mlp, 0, reader)?, self.read_recovery_half(mlp, 1, reader)?])
    }
}
