//! A GGUF file, presented as the tensors of the checkpoint that it was converted from.

use std::collections::BTreeSet;
use std::ops::Range;

use super::gather::Gathered;
use super::layout::GgufLayout;
use super::rope::FACTORS;
use super::types::split_layer;
use crate::files::TensorIndex;
use crate::sources::{Located, TensorSource};
use crate::{Error, ModelSpec, Result, Slice};

pub(super) struct GgufSource {
    pub index: TensorIndex,
    pub layout: GgufLayout,
    /// The layers for multi-token prediction, which nothing reads.
    pub prediction_layers: Range<usize>,
}

/// Compares shapes without their dimensions of one, which the converter and ggml both drop.
fn is_same_shape(a: &[usize], b: &[usize]) -> bool {
    a.iter().filter(|size| **size != 1).eq(b.iter().filter(|size| **size != 1))
}

impl GgufSource {
    fn open<'a>(&'a self, slice: &'a Slice) -> Result<Gathered<'a>> {
        let place = self.layout.place(slice).map_err(|e| Error::tensor(&slice.tensor, e))?;
        let location = self.index.find(&place.tensor)?;
        let refusal = |cause: String| Error::tensor(&location.name, cause);
        let dtype = self.layout.types.get(&place.tensor).filter(|it| it.name() == location.dtype);
        let dtype = dtype.ok_or_else(|| {
            refusal(format!("its type is {}, but the config has another", location.dtype))
        })?;
        let row_bytes = dtype.row_bytes(place.stored_columns());
        let Some(row_bytes) = row_bytes.filter(|_| is_same_shape(&location.shape, &place.shape))
        else {
            let (found, expected) = (&location.shape, &place.shape);
            return Err(refusal(format!(
                "its shape is {found:?}, but the metadata says {expected:?}"
            )));
        };
        let gathered = Gathered { slice, place, location, dtype, row_bytes };
        // A track group cuts matrices again, after the spec has chosen their formats.
        if slice.kept_format.is_some() {
            gathered.cut().exact_format().map_err(refusal)?;
        }
        Ok(gathered)
    }
}

impl TensorSource for GgufSource {
    /// Makes families use their first spelling of each name, which is the one that places are for.
    fn has(&self, _: &str) -> bool {
        false
    }

    fn locate<'a>(&'a self, slices: &[&'a Slice]) -> Result<Vec<Located<'a>>> {
        let locate = |&slice: &&'a Slice| {
            let gathered = self.open(slice)?;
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
        let mut names = self.index.names();
        let leftover = names.find(|name| !used.contains(*name) && !is_for_prediction(name));
        leftover.map_or(Ok(()), |name| Err(Error::unused(name)))
    }
}
