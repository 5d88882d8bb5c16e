//! Rows that are stored in one of the kernels' own weight formats, and so load without rounding.

use std::ops::Range;

use trackyard_kernels::{Form, Palette, Tensor, WeightFormat};

use super::format::StoredTensor;
use crate::digest::ExtentBytes;
use crate::files::{Extent, Location};

pub(crate) struct CodedTensor<'a> {
    pub codes: &'a Location,
    pub format: WeightFormat,
    /// The bytes of the one [`Palette`] that all rows share, if the format has palettes.
    pub palette: Option<&'a Location>,
    /// The number of weights in a row.
    pub columns: usize,
}

impl StoredTensor for CodedTensor<'_> {
    fn extents(&self, rows: &Range<usize>) -> Vec<Extent<'_>> {
        let codes = self.codes.extent(rows, self.format.stored_row_bytes(self.columns));
        [codes].into_iter().chain(self.palette.map(Location::whole)).collect()
    }

    fn decode(
        &self,
        rows: Range<usize>,
        bytes: &mut ExtentBytes,
    ) -> trackyard_kernels::Result<Tensor> {
        let codes = bytes.take();
        let palette = match self.palette {
            Some(_) => bytemuck::pod_read_unaligned(&bytes.take()),
            None => Palette::default(),
        };
        Tensor::of_form(Form::Coded(self.format, palette), rows.len(), self.columns, codes)
    }
}
