//! A GGUF file, presented as the tensors of the checkpoint that it was converted from.

use std::collections::BTreeSet;
use std::ops::Range;

use super::gather::Gathered;
use super::layout::GgufLayout;
use super::place::Place;
use super::rope::FACTORS;
use super::types::split_layer;
use crate::files::TensorIndex;
use crate::ggml::GgmlType;
use crate::sources::{Located, TensorSource};
use crate::stored::whole_numbers::WholeNumbers;
use crate::{Error, ModelSpec, Result, Slice};

pub(super) struct GgufSource {
    pub index: TensorIndex,
    pub layout: GgufLayout,
    /// The layers for multi-token prediction, which a model runs without.
    pub prediction_layers: Range<usize>,
}

/// Compares shapes without their dimensions of one, which the converter and ggml both drop.
fn is_same_shape(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|size| **size != 1).eq(b.iter().filter(|size| **size != 1))
}

impl GgufSource {
    fn open<'a>(&'a self, slice: &'a Slice, place: Place) -> Result<Gathered<'a>> {
        let location = self.index.find(&place.tensor)?;
        let refusal = |cause: String| Error::tensor(&location.name, cause);
        let dtype = self.layout.types.get(&place.tensor).filter(|it| it.name() == location.dtype);
        let dtype = dtype.ok_or_else(|| {
            refusal(format!("its type is {}, but the config has another", location.dtype))
        })?;
        if dtype == GgmlType::WHOLE_NUMBERS {
            return Err(refusal("it is stored as I32, which is not supported for weights".into()));
        }
        let row_bytes = dtype.row_bytes(place.stored_columns());
        let Some(row_bytes) = row_bytes.filter(|_| is_same_shape(&location.shape, &place.shape))
        else {
            let (found, expected) = (&location.shape, &place.shape);
            return Err(refusal(format!(
                "its shape is {found:?}, but the metadata says {expected:?}"
            )));
        };
        Ok(Gathered { slice, place, location, dtype, row_bytes })
    }
}

impl TensorSource for GgufSource {
    /// Shows only whether there is a prediction layer. Families then use their first spelling of
    /// every other name, which is the one that places are for.
    fn has(&self, tensor: &str) -> bool {
        let layer = self.prediction_layers.start;
        tensor == format!("model.layers.{layer}.eh_proj.weight")
            && self.index.has(&format!("blk.{layer}.nextn.eh_proj.weight"))
    }

    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        let locate = |&slice: &&'a Slice| {
            let place = self.layout.place(slice).map_err(|e| Error::tensor(&slice.tensor, e))?;
            if slice.number_limit.is_some() {
                let stored = Box::new(WholeNumbers::open(&self.index, &place.tensor, slice)?);
                return Ok(Located { stored, slices: vec![slice.clone()] });
            }
            let gathered = self.open(slice, place)?;
            let whole = Slice::whole(&gathered.place.tensor, &[slice.outputs(), slice.inputs()]);
            Ok(Located { stored: Box::new(gathered), slices: vec![whole] })
        };
        slices.iter().map(locate).collect()
    }

    fn refuse_leftovers(&self, spec: &ModelSpec) -> Result<()> {
        let places = spec.slices().filter_map(|(slice, _)| self.layout.place(slice).ok());
        let mut used: BTreeSet<_> = places.map(|place| place.tensor).collect();
        used.insert(FACTORS.into());
        let is_for_prediction = |name: &str| {
            split_layer(name).is_some_and(|(layer, _)| self.prediction_layers.contains(&layer))
        };
        let spare = spec.spare_modules.iter().filter_map(|module| {
            let place = self.layout.place(&Slice::whole(format!("{module}.weight"), &[1])).ok()?;
            Some(place.tensor.strip_suffix(".weight")?.to_owned())
        });
        let spare: Vec<_> = spare.collect();
        let is_spare = |name: &str| spare.iter().any(|start| name.starts_with(start));
        let mut unused = self.index.names().filter(|name| !used.contains(*name));
        let leftover = unused.find(|name| !is_for_prediction(name) && !is_spare(name));
        leftover.map_or(Ok(()), |name| Err(Error::unused(name)))
    }
}
