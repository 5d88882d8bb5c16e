//! Cuts slices out of a stored tensor's rows, whatever their format.

use std::ops::Range;

use trackyard_kernels::{Dtype, Form, Tensor};

use crate::digest::ExtentBytes;
use crate::files::Extent;
use crate::stored::StoredTensor;
use crate::{Error, Result, Slice};

/// A stored tensor, and the slices that one read of a run of its rows will yield.
pub(crate) struct Located<'a> {
    pub stored: Box<dyn StoredTensor + 'a>,
    /// The slices in the stored tensor's own rows and columns, which may differ from the model's.
    pub slices: Vec<Slice>,
}

impl Located<'_> {
    /// Returns the shortest run of stored rows that holds all the slices.
    fn rows(&self) -> Range<usize> {
        let cover = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        self.slices.iter().map(Slice::stored_rows).reduce(cover).unwrap_or_default()
    }

    pub fn extents(&self) -> Vec<Extent<'_>> {
        self.stored.extents(&self.rows())
    }

    /// Takes the bytes of [`Located::extents`], and returns one tensor for each slice.
    pub fn decode(&self, bytes: &mut ExtentBytes) -> Result<Vec<Tensor>> {
        self.decode_and_cut(bytes).map_err(|cause| Error::tensor(&self.slices[0].tensor, cause))
    }

    fn decode_and_cut(&self, bytes: &mut ExtentBytes) -> trackyard_kernels::Result<Vec<Tensor>> {
        let rows = self.rows();
        let decoded = self.stored.decode(rows.clone(), bytes)?;
        if matches!(&self.slices[..], [only] if only.is_as_stored()) {
            return Ok(vec![decoded]);
        }
        let (form, row_bytes) = (decoded.form(), decoded.form().row_bytes(decoded.columns()));
        let decoded = decoded.into_bytes();
        let cut_slice = |slice: &Slice| {
            let own = slice.stored_rows();
            cut(
                slice,
                form,
                &decoded[(own.start - rows.start) * row_bytes..][..own.len() * row_bytes],
            )
        };
        self.slices.iter().map(cut_slice).collect()
    }
}

/// Cuts a slice out of coded rows with its codes, or returns `None` if that divides their blocks.
fn cut_codes(
    slice: &Slice,
    form: Form,
    stored: &[u8],
) -> trackyard_kernels::Result<Option<Tensor>> {
    let [rows, columns] = slice.grid();
    let first = columns.first().copied().unwrap_or(0);
    let run = first..first + columns.len();
    if slice.is_transposed() || !columns.into_iter().eq(run.clone()) {
        return Ok(None);
    }
    let row_bytes = form.row_bytes(slice.stored_columns());
    let own: Vec<_> =
        rows.iter().map(|row| &stored[(row - rows[0]) * row_bytes..][..row_bytes]).collect();
    Ok(Tensor::of_form(form, rows.len(), slice.stored_columns(), own.concat())?.with_columns(run))
}

/// Cuts a slice out of the bytes of its [`Slice::stored_rows`]. Whole rows keep their codes.
fn cut(slice: &Slice, form: Form, rows: &[u8]) -> trackyard_kernels::Result<Tensor> {
    let bytes = match form {
        Form::Floats(Dtype::F32) => slice.arrange::<4>(rows),
        Form::Floats(Dtype::Bf16 | Dtype::F16) => slice.arrange::<2>(rows),
        Form::Coded(..) if slice.is_as_stored() => rows.into(),
        Form::Coded(format, _) if slice.kept_format == Some(format) => {
            return cut_codes(slice, form, rows)?.ok_or_else(|| {
                trackyard_kernels::Error::Encoding(format!(
                    "{} cannot be cut from {format} blocks without changing its values; \
                     pass --weights bf16, q8 or q4 to round it again",
                    slice.name()
                ))
            });
        }
        Form::Coded(..) => {
            // Rounding these floats again gives the same codes, if the cut is between blocks.
            let count = slice.stored_rows().len();
            let coded = Tensor::of_form(form, count, slice.stored_columns(), rows.into())?;
            return cut(slice, Form::Floats(Dtype::F32), bytemuck::cast_slice(&coded.to_floats()?));
        }
    };
    Tensor::of_form(form, slice.outputs(), slice.inputs(), bytes)
}

#[cfg(test)]
mod tests {
    use trackyard_kernels::WeightFormat;

    use super::*;
    use crate::random_tensor;

    #[test]
    fn a_kept_format_is_cut_with_its_codes_or_not_at_all() {
        let coded = random_tensor(1, 4, 96).unwrap().rounded(WeightFormat::Q4).unwrap();
        let (form, floats) = (coded.form(), coded.to_floats().unwrap());
        let (bytes, mut whole) = (coded.into_bytes(), Slice::whole("w", &[4, 96]));
        whole.kept_format = Some(WeightFormat::Q4);

        let [even, _] = whole.with_inputs(32..64).alternating();
        let kept = cut(&even, form, &bytes[..3 * form.row_bytes(96)]).unwrap();
        assert!(kept.form() == form);
        assert_eq!(kept.to_floats().unwrap(), [&floats[32..64], &floats[224..256]].concat());
        for slice in [whole.with_inputs(16..48), whole.transposed()] {
            assert!(cut(&slice, form, &bytes).err().unwrap().to_string().contains("--weights"));
        }
    }
}
