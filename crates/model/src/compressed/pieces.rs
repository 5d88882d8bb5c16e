//! A piece is one slice of an original tensor, with a row for each output. Its tensors are called
//! `NAME[ROWS,COLUMNS]:KIND`.

use std::collections::BTreeSet;

use safetensors::Dtype as Type;
use trackyard_kernels::{
    BLOCK, Dtype, Expansion, Form, LoraUpdate, LowRank, Palette, Shrink, Tensor, WeightFormat,
    mlp_update_shapes,
};

use crate::digest::{Reader, Stored};
use crate::storage::{checked, float_type};
use crate::tensors::{Extent, Location, Tensors};
use crate::{Error, MlpSpec, ModelSpec, Result, Slice};

/// Kinds besides the formats' names.
pub(super) const FLOATS: &str = "floats";
pub(super) const PALETTE: &str = "palette";
pub(super) const SHRINK: &str = "shrink";
pub(super) const EXPAND: &str = "expand";

/// Two factors whose product is added to a matrix, row by row.
#[derive(Default)]
pub struct Recovery {
    /// Ranks by inputs.
    pub shrink: Vec<f32>,
    /// Outputs by ranks: for the gate and up projections, those of one and then of the other.
    pub expand: Vec<f32>,
}

pub(super) fn name(slice: &Slice, kind: &str) -> String {
    format!("{}:{kind}", slice.name())
}

/// The names of all the tensors that `compress` writes for this spec.
pub(crate) fn stored_names(spec: &ModelSpec) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for (slice, format) in spec.slices() {
        let format = format.filter(|format| *format != WeightFormat::Bf16);
        names.insert(name(slice, format.map_or(FLOATS, WeightFormat::name)));
        names.extend(format.filter(|format| format.is_palette()).map(|_| name(slice, PALETTE)));
    }
    for mlp in spec.feed_forwards().flatten().filter(|mlp| mlp.recovery_rank > 0) {
        for first in [&mlp.gate, &mlp.down] {
            names.extend([SHRINK, EXPAND].map(|kind| name(first, kind)));
        }
    }
    names
}

pub(crate) struct Piece<'a> {
    values: &'a Location,
    form: Form,
    palette: Option<&'a Location>,
    /// The wanted part, as if the piece were an ordinary tensor.
    part: Slice,
}

impl<'a> Piece<'a> {
    /// The one that has all of `slice`, which is less than a piece where heads or bands are cut.
    pub fn of(tensors: &'a Tensors, slice: &Slice) -> Result<Self> {
        let holding = |stored: &str| {
            let (whole, kind) = stored.rsplit_once(':')?;
            let format = WeightFormat::ALL.into_iter().find(|format| format.name() == kind);
            let whole = slice.named(whole).filter(|_| format.is_some() || kind == FLOATS)?;
            Some((slice.within(&whole)?, whole, format))
        };
        let prefixes = [name(slice, ""), format!("{}[", slice.tensor)];
        let found =
            prefixes.iter().flat_map(|prefix| tensors.starting_with(prefix)).find_map(holding);
        let (part, whole, format) = found.ok_or_else(|| Error::missing(&slice.name()))?;
        let find = |kind, shape: [usize; 2], types| {
            checked(tensors, &name(&whole, kind), Some(&shape), types)
        };
        let Some(format) = format else {
            let values = find(
                FLOATS,
                [whole.outputs(), whole.inputs()],
                ("a float", |it| float_type(it).is_some()),
            )?;
            let form = Form::Floats(float_type(values.info.dtype).unwrap_or(Dtype::F32));
            return Ok(Self { values, form, palette: None, part });
        };
        let shape = [whole.outputs(), format.stored_row_bytes(whole.inputs())];
        let values = find(format.name(), shape, ("U8", |it| it == Type::U8))?;
        let palette =
            format.is_palette().then(|| find(PALETTE, [2, 16], ("I8", |it| it == Type::I8)));
        Ok(Self {
            values,
            form: Form::Coded(format, Palette::default()),
            palette: palette.transpose()?,
            part,
        })
    }

    pub fn extents(&self) -> Vec<Extent<'a>> {
        let row_bytes = self.form.row_bytes(self.part.stored_columns());
        let values = self.values.extent(&self.part.stored_rows(), row_bytes);
        [values].into_iter().chain(self.palette.map(Location::whole)).collect()
    }

    /// Takes the bytes of its [`Piece::extents`].
    pub fn decode(&self, stored: &mut Stored) -> Result<Tensor> {
        let (rows, columns, mut form) =
            (self.part.stored_rows(), self.part.stored_columns(), self.form);
        let bytes = stored.take();
        if let (Form::Coded(_, palette), Some(_)) = (&mut form, self.palette) {
            *palette = bytemuck::pod_read_unaligned(&stored.take());
        }
        let cut = |all: Tensor| {
            if self.part.is_as_stored() {
                return Ok(all);
            }
            // Rounding them again gives the same codes, if the cut is between blocks.
            let bytes = self.part.arrange::<4>(bytemuck::cast_slice(&all.to_floats()?));
            Tensor::new(Dtype::F32, rows.len(), self.part.inputs(), bytes)
        };
        let tensor = Tensor::of_form(form, rows.len(), columns, bytes).and_then(cut);
        tensor.map_err(|cause| Error::tensor(&self.part.tensor, cause))
    }
}

/// Each half is kept with the piece of its first projection.
pub(crate) fn read_recovery(
    tensors: &Tensors,
    mlp: &MlpSpec,
    reader: &mut Reader,
) -> Result<LoraUpdate> {
    let (shape, rank) = (mlp.shape(), mlp.recovery_rank);
    let sides = mlp_update_shapes(shape.width, shape.inner);
    let [first, second] = [0, 1].map(|half| {
        let (parts, failed) =
            (mlp.halves()[half].clone(), |cause| Error::tensor(&mlp.gate.tensor, cause));
        let (outputs, inputs) = (parts[0].outputs(), parts[0].inputs());
        let mut read = |kind, [rows, columns]: [usize; 2]| {
            let bf16: (_, fn(_) -> _) = ("BF16", |it| it == Type::BF16);
            let stored = checked(tensors, &name(parts[0], kind), Some(&[rows, columns]), bf16)?;
            let tensor =
                Tensor::new(Dtype::Bf16, rows, columns, reader.read(&[stored.whole()])?.take());
            tensor.and_then(|tensor| tensor.to_floats()).map_err(failed)
        };
        let shrink = Shrink { weights: read(SHRINK, [rank, inputs])?, scale: 1.0 };
        let expand = read(EXPAND, [parts.len() * outputs, rank])?;
        let firsts = (0..).step_by(outputs.next_multiple_of(BLOCK));
        let expansions = expand.chunks(outputs * rank).zip(firsts);
        let expansions = expansions.map(|(weights, first_output)| Expansion {
            shrink: 0,
            first_output,
            weights: weights.into(),
        });
        LowRank::new(sides[half], &[shrink], &expansions.collect::<Vec<_>>()).map_err(failed)
    });
    Ok([first?, second?])
}
