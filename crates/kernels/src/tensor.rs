//! Weights as a checkpoint holds them, and the reading of their rows for a device to pack.

use std::ops::Range;

use half::f16;

use crate::affine::Affine;
use crate::astc;
use crate::coded::CodedRow;
use crate::error::{Error, Result, check_index, check_shape};
use crate::format::{BLOCK, MAX_PALETTE_LEVEL, Palette, WeightFormat};

/// The element type of a tensor in a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// How a tensor's rows are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Floats(Dtype),
    /// Quantized rows, as [`CodedRow::write`] or [`crate::Affine::write_row`] gives them. Only palette
    /// formats use the palette.
    Coded(WeightFormat, Palette),
}

impl Form {
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Floats(dtype) => columns * dtype.bytes(),
            Self::Coded(format, _) => format.stored_row_bytes(columns),
        }
    }

    pub(crate) fn is_coded_as(self, format: WeightFormat) -> bool {
        matches!(self, Self::Coded(own, _) if own == format)
    }
}

/// A row-major, little-endian matrix as a checkpoint holds it. A row is one output.
pub struct Tensor {
    form: Form,
    columns: usize,
    bytes: Vec<u8>,
    /// The bias of each row, or empty if there is none.
    bias: Vec<f32>,
}

impl Tensor {
    pub fn new(dtype: Dtype, rows: usize, columns: usize, bytes: Vec<u8>) -> Result<Self> {
        Self::of_form(Form::Floats(dtype), rows, columns, bytes)
    }

    pub fn of_form(form: Form, rows: usize, columns: usize, bytes: Vec<u8>) -> Result<Self> {
        check_index("tensor", "element", 0, rows * columns)?;
        check_shape("tensor", "bytes", rows * form.row_bytes(columns), bytes.len())?;
        let levels = -MAX_PALETTE_LEVEL..=MAX_PALETTE_LEVEL;
        let flaw = match form {
            Form::Coded(WeightFormat::Bf16, _) => Some("bf16 has no codes"),
            Form::Coded(WeightFormat::Affine(format), _) => {
                let is_whole = columns.is_multiple_of(format.super_block_columns());
                (!is_whole).then_some("its rows are not whole super-blocks")
            }
            Form::Coded(WeightFormat::Astc, _) => {
                let mut blocks =
                    bytes.chunks(form.row_bytes(columns)).flat_map(|row| row.as_chunks().0);
                (!blocks.all(astc::is_supported)).then_some("it has an ASTC block of another mode")
            }
            Form::Coded(_, palette) => (!palette.levels.iter().all(|level| levels.contains(level)))
                .then_some("its palette has a level that is too large"),
            Form::Floats(_) => None,
        };
        let tensor = Self { form, columns, bytes, bias: Vec::new() };
        flaw.map_or(Ok(tensor), |flaw| Err(Error::Encoding(flaw.into())))
    }

    /// Returns the tensor quantized to `format`, as a device would hold it.
    pub fn rounded(&self, format: WeightFormat) -> Result<Self> {
        if let WeightFormat::Affine(_) = format {
            return Err(cannot_round(format));
        }
        let (mut reader, mut bytes) = (RowReader::new(format, self.columns), Vec::new());
        for row in 0..self.rows() {
            reader.coded(self, row).ok_or(Error::NonFinite(format.name()))?.write(&mut bytes);
        }
        let form = Form::Coded(format, reader.row.palette);
        Ok(Self { form, columns: self.columns, bytes, bias: self.bias.clone() })
    }

    /// Returns some columns of a coded tensor with their codes, or `None` if the cut would divide
    /// weights that share a scale.
    pub fn with_columns(&self, columns: Range<usize>) -> Option<Self> {
        let Form::Coded(format, _) = self.form else { return None };
        let unit = format.cut_columns()?;
        let is_between = columns.start.is_multiple_of(unit) && columns.end.is_multiple_of(unit);
        if !is_between || columns.is_empty() || columns.end > self.columns {
            return None;
        }
        let [start, end, all] =
            [columns.start, columns.end, self.columns].map(|at| format.stored_parts(at));
        let mut bytes = Vec::with_capacity(self.rows() * self.form.row_bytes(columns.len()));
        for row in 0..self.rows() {
            let (codes, spans) = self.row_bytes(row).split_at(all[0]);
            bytes.extend_from_slice(&codes[start[0]..end[0]]);
            bytes.extend_from_slice(&spans[start[1]..end[1]]);
            bytes.extend_from_slice(&spans[all[1]..]);
        }
        Some(Self { form: self.form, columns: columns.len(), bytes, bias: self.bias.clone() })
    }

    pub fn form(&self) -> Form {
        self.form
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub fn from_floats(values: &[f32], columns: usize) -> Result<Self> {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(Dtype::F32, values.len() / columns.max(1), columns, bytes)
    }

    pub fn with_bias(self, bias: &Self) -> Result<Self> {
        let bias = bias.to_floats()?;
        check_shape("tensor", "biases", self.rows(), bias.len())?;
        Ok(Self { bias, ..self })
    }

    pub(crate) fn has_bias(&self) -> bool {
        !self.bias.is_empty()
    }

    pub fn rows(&self) -> usize {
        self.bytes.len() / self.form.row_bytes(self.columns)
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Returns all values row by row, or an error if one is not finite.
    pub fn to_floats(&self) -> Result<Vec<f32>> {
        let mut vector = vec![0.0; self.rows() * self.columns];
        vector.chunks_mut(self.columns).enumerate().for_each(|(row, out)| self.read_row(row, out));
        let finite = vector.iter().all(|value| value.is_finite());
        finite.then_some(vector).ok_or(Error::NonFinite("f32"))
    }

    #[inline(always)]
    pub(crate) fn row_bytes(&self, row: usize) -> &[u8] {
        let length = self.form.row_bytes(self.columns);
        &self.bytes[row * length..][..length]
    }

    #[inline(always)]
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let bytes = self.row_bytes(row);
        match self.form {
            Form::Coded(WeightFormat::Affine(format), _) => format.dequantize(bytes, out),
            Form::Coded(format, palette) => {
                let mut coded = CodedRow { palette, ..CodedRow::new(format, self.columns) };
                coded.read(bytes);
                (0..self.columns).zip(out).for_each(|(column, out)| *out = coded.weight(column));
            }
            Form::Floats(Dtype::Bf16) => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(*raw)) << 16);
                }
            }
            Form::Floats(Dtype::F16) => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f16::from_le_bytes(*raw).to_f32();
                }
            }
            Form::Floats(Dtype::F32) => {
                for (value, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*raw);
                }
            }
        }
    }
}

/// Reads the rows of any tensor in one format, and quantizes them if need be.
pub(crate) struct RowReader {
    floats: Vec<[f32; BLOCK]>,
    row: CodedRow,
    stored: Vec<u8>,
}

impl RowReader {
    pub fn new(format: WeightFormat, columns: usize) -> Self {
        let floats = vec![[0.0; BLOCK]; columns.div_ceil(BLOCK)];
        Self { floats, row: CodedRow::new(format, columns), stored: Vec::new() }
    }

    /// Returns a row as floats, padded with zeros to whole blocks.
    #[inline(always)]
    pub fn floats(&mut self, tensor: &Tensor, row: usize) -> &[[f32; BLOCK]] {
        tensor.read_row(row, self.floats.as_flattened_mut());
        &self.floats
    }

    /// Returns a row as `format` stores it, or `None` if one of its weights is not finite.
    #[inline(always)]
    pub fn affine<'a>(
        &'a mut self,
        format: Affine,
        tensor: &'a Tensor,
        row: usize,
    ) -> Option<&'a [u8]> {
        if tensor.form.is_coded_as(WeightFormat::Affine(format)) {
            return Some(tensor.row_bytes(row));
        }
        self.floats(tensor, row);
        self.stored.resize(format.row_parts(tensor.columns).iter().sum(), 0);
        format.round(self.floats.as_flattened(), &mut self.stored).map(|()| &self.stored[..])
    }

    /// Returns a row in the reader's format, or `None` if its weights do not fit that format.
    #[inline(always)]
    pub fn coded(&mut self, tensor: &Tensor, row: usize) -> Option<&CodedRow> {
        match tensor.form {
            Form::Coded(format, palette) if format == self.row.format => {
                self.row.palette = palette;
                self.row.read(tensor.row_bytes(row));
            }
            _ => {
                self.floats(tensor, row);
                self.row.round(&self.floats);
            }
        }
        self.row.is_finite().then_some(&self.row)
    }
}

fn cannot_round(format: WeightFormat) -> Error {
    Error::Encoding(format!(
        "its weights are not stored as {format}, and cannot be rounded to it; \
         pass --weights q8, q4 or bf16"
    ))
}

/// Checks that `format` can take these rows. Rows that are coded in another format are rounded
/// again. A panel's rows must share one palette.
pub(crate) fn check_forms(sources: &[Source], format: WeightFormat, columns: usize) -> Result<()> {
    let forms = || sources.iter().flatten().map(|source| source.tensor.form);
    let cannot = matches!(format, WeightFormat::Affine(format) if !format.rounds(columns));
    if cannot && !forms().all(|form| form.is_coded_as(format)) {
        return Err(cannot_round(format));
    }
    match forms().find(|form| form.is_coded_as(format)) {
        Some(first) if format.is_palette() && forms().any(|form| form != first) => {
            Err(Error::Encoding("its parts are stored unlike".into()))
        }
        _ => Ok(()),
    }
}

/// One row of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct TensorRow<'a> {
    pub tensor: &'a Tensor,
    pub row: usize,
}

/// Where a packed row comes from. Padding has no source.
pub(crate) type Source<'a> = Option<TensorRow<'a>>;

pub(crate) fn bias_of(source: &Source) -> f32 {
    source.and_then(|TensorRow { tensor, row }| tensor.bias.get(row).copied()).unwrap_or(0.0)
}

/// Returns the rows of all parts, one part after the other, and their number of columns.
pub(crate) fn stack(parts: &[Tensor]) -> Result<(Vec<Source<'_>>, usize)> {
    let columns = parts.first().map_or(0, Tensor::columns);
    let mut sources = Vec::new();
    for part in parts {
        check_shape("write_rows", "columns", columns, part.columns())?;
        sources.extend((0..part.rows()).map(|row| Some(TensorRow { tensor: part, row })));
    }
    Ok((sources, columns))
}
