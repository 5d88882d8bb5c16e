//! The part of a checkpoint's tensor that makes one matrix or vector.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use trackyard_kernels::WeightFormat;

use crate::stored::whole_numbers::DIGITS;

/// Evenly spaced rows or columns.
#[derive(Clone, Copy, Debug, Hash)]
struct Span {
    first: usize,
    count: usize,
    step: usize,
}

impl Span {
    fn all(count: usize) -> Self {
        Self { first: 0, count, step: 1 }
    }

    fn within(self, inner: Self) -> Self {
        let first = self.first + inner.first * self.step;
        Self { first, count: inner.count, step: self.step * inner.step }
    }

    /// Inverts [`Span::within`], if this span is a contiguous run of `outer`'s indices.
    fn run_of(self, outer: Self) -> Option<Range<usize>> {
        let offset = self.first.checked_sub(outer.first)?;
        let first = offset.checked_div(outer.step).filter(|_| offset.is_multiple_of(outer.step))?;
        (self.step == outer.step && first + self.count <= outer.count)
            .then_some(first..first + self.count)
    }

    /// Returns the span in Python's slice notation.
    fn name(self) -> String {
        let step = if self.step == 1 { String::new() } else { format!(":{}", self.step) };
        format!("{}:{}{step}", self.first, self.first + self.count * self.step)
    }

    fn named(name: &str) -> Option<Self> {
        let mut numbers =
            name.split(':').map(|number| number.parse::<u32>().ok().map(|n| n as usize));
        let first = numbers.next()??;
        let end = numbers.next()??;
        let step = numbers.next().unwrap_or(Some(1))?;
        Some(Self { first, count: end.checked_sub(first)?.checked_div(step)?, step })
    }

    fn indices(self) -> impl Iterator<Item = usize> {
        (self.first..).step_by(self.step).take(self.count)
    }
}

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        Self { first: range.start, count: range.len(), step: 1 }
    }
}

/// Some rows and columns of a tensor. The tensor's last dimensions count as its columns, and the
/// others as its rows.
#[derive(Clone, Debug)]
pub struct Slice {
    pub tensor: String,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    stored_columns: usize,
    rows: Span,
    columns: Span,
    /// Whether a column is an output, instead of a row.
    transposed: bool,
    /// The inputs in the order in which they are used, if that is not their own. Only a GGUF file's
    /// source reads such a slice.
    picked_inputs: Option<Arc<[usize]>>,
    /// The bias, as a slice with the same outputs and one input.
    pub(crate) bias: Option<Box<Slice>>,
    /// The format in memory that holds the checkpoint's quantized values exactly, if it is to keep
    /// them. It overrides the format of the slice's matrix.
    pub(crate) kept_format: Option<WeightFormat>,
    /// The number that all values are below, if they are whole numbers.
    pub(crate) number_limit: Option<u64>,
}

/// The hash seeds random weights, which must not depend on the format.
impl Hash for Slice {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { tensor, shape, stored_columns, rows, columns, transposed, bias, .. } = self;
        (tensor, shape, stored_columns, rows, columns, transposed, bias).hash(state);
    }
}

impl Slice {
    pub(crate) fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        Self::flattened(tensor, shape, shape.len().saturating_sub(1))
    }

    /// Returns a whole tensor whose first `leading` dimensions are its rows.
    pub(crate) fn flattened(tensor: impl Into<String>, shape: &[usize], leading: usize) -> Self {
        let [rows, columns] = [&shape[..leading], &shape[leading..]].map(|it| it.iter().product());
        Self {
            tensor: tensor.into(),
            shape: shape.into(),
            stored_columns: columns,
            rows: Span::all(rows),
            columns: Span::all(columns),
            transposed: false,
            picked_inputs: None,
            bias: None,
            kept_format: None,
            number_limit: None,
        }
    }

    /// Returns a tensor of whole numbers below `limit`. Its shape gains a dimension for their digits.
    pub(crate) fn whole_numbers(tensor: String, shape: &[usize], limit: u64) -> Self {
        let digits = Self::flattened(tensor, &[shape, &[DIGITS]].concat(), shape.len() - 1);
        Self { number_limit: Some(limit), ..digits }
    }

    /// Divides the tensor into parts of `rows` rows each, and returns part `index`.
    pub(crate) fn part(&self, index: usize, rows: usize) -> Self {
        Self { rows: (index * rows..(index + 1) * rows).into(), ..self.clone() }
    }

    pub(crate) fn transposed(&self) -> Self {
        Self { transposed: !self.transposed, ..self.clone() }
    }

    /// Attaches a bias, which must be one row.
    pub(crate) fn with_bias(self, bias: Self) -> Self {
        Self { bias: Some(Box::new(bias.transposed())), ..self }
    }

    fn picked(&self, outputs: Span) -> Self {
        let bias = self.bias.as_ref().map(|bias| Box::new(bias.picked(outputs)));
        let mut slice = Self { bias, ..self.clone() };
        let span = if self.transposed { &mut slice.columns } else { &mut slice.rows };
        *span = span.within(outputs);
        slice
    }

    pub(crate) fn with_outputs(&self, outputs: Range<usize>) -> Self {
        self.picked(outputs.into())
    }

    /// Returns the even outputs, and the odd ones.
    pub(crate) fn alternating(&self) -> [Self; 2] {
        [0, 1].map(|first| self.picked(Span { first, count: self.outputs() / 2, step: 2 }))
    }

    /// Divides the outputs into `count` equal groups, such as heads, and picks `outputs` from each.
    pub(crate) fn of_each(&self, count: usize, outputs: Range<usize>) -> Vec<Self> {
        let starts = (0..count).map(|group| group * (self.outputs() / count));
        starts.map(|start| self.with_outputs(start + outputs.start..start + outputs.end)).collect()
    }

    /// Picks some inputs. The bias goes with the first input, so that shares add up to the whole.
    pub(crate) fn with_inputs(&self, inputs: Range<usize>) -> Self {
        let bias = self.bias.clone().filter(|_| inputs.start == 0);
        let plain = Self { bias: None, ..self.transposed() };
        Self { bias, ..plain.with_outputs(inputs).transposed() }
    }

    /// Replaces the inputs with these runs of them, which may repeat. Inputs cannot be cut later.
    pub(crate) fn pick_inputs(&mut self, runs: &[Range<usize>]) {
        self.picked_inputs = Some(runs.iter().cloned().flatten().collect());
    }

    pub(crate) fn has_picked_inputs(&self) -> bool {
        self.picked_inputs.is_some()
    }

    /// Returns `TENSOR[ROWS,COLUMNS]`, with `.T` if the slice is transposed. Compressed checkpoints
    /// hold this name, so it must not change between releases.
    pub fn name(&self) -> String {
        let (rows, columns) = (self.rows.name(), self.columns.name());
        format!("{}[{rows},{columns}]{}", self.tensor, if self.transposed { ".T" } else { "" })
    }

    /// Returns the slice of the same tensor that has this [`Slice::name`].
    pub(crate) fn named(&self, name: &str) -> Option<Self> {
        let (grid, suffix) = name.strip_prefix(&self.tensor)?.strip_prefix('[')?.split_once(']')?;
        let (rows, columns) = grid.split_once(',')?;
        let (rows, columns) = (Span::named(rows)?, Span::named(columns)?);
        Some(Self { rows, columns, transposed: suffix == ".T", ..self.clone() })
    }

    /// Returns this slice within a tensor that holds just `outer`, with a row for each output.
    pub(crate) fn within(&self, outer: &Self) -> Option<Self> {
        let mut runs = [self.rows.run_of(outer.rows)?, self.columns.run_of(outer.columns)?];
        runs.rotate_left(self.transposed.into());
        let [outputs, inputs] = runs;
        let whole = Self::whole(&self.tensor, &[outer.outputs(), outer.inputs()]);
        (self.transposed == outer.transposed)
            .then(|| whole.with_outputs(outputs).with_inputs(inputs))
    }

    pub fn bias(&self) -> Option<&Self> {
        self.bias.as_deref()
    }

    pub fn outputs(&self) -> usize {
        if self.transposed { self.columns.count } else { self.rows.count }
    }

    pub fn inputs(&self) -> usize {
        let all = if self.transposed { self.rows.count } else { self.columns.count };
        self.picked_inputs.as_ref().map_or(all, |picked| picked.len())
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// Returns the indices of the slice's rows and of its columns in the tensor.
    pub(crate) fn grid(&self) -> [Vec<usize>; 2] {
        let mut grid: [Vec<_>; 2] = [self.rows, self.columns].map(|span| span.indices().collect());
        if let Some(picked) = &self.picked_inputs {
            let inputs = &mut grid[usize::from(!self.transposed)];
            *inputs = picked.iter().map(|&input| inputs[input]).collect();
        }
        grid
    }

    /// Returns the indices of the slice's first row and first column in the tensor.
    pub(crate) fn corner(&self) -> [usize; 2] {
        [self.rows.first, self.columns.first]
    }

    /// Returns whether the slice has every other output of its tensor.
    pub(crate) fn alternates(&self) -> bool {
        self.rows.step.max(self.columns.step) == 2
    }

    pub(crate) fn stored_columns(&self) -> usize {
        self.stored_columns
    }

    /// Returns the rows of the whole tensor.
    pub(crate) fn shape_rows(&self) -> usize {
        self.shape.iter().product::<usize>() / self.stored_columns
    }

    /// Returns the rows of one matrix of the tensor, which may stack several. A vector has one row.
    pub(crate) fn matrix_rows(&self) -> usize {
        self.shape.iter().rev().nth(1).copied().unwrap_or(1)
    }

    /// Returns the dimensions along which the tensor stacks matrices, such as its experts.
    pub(crate) fn stack_shape(&self) -> &[usize] {
        &self.shape[..self.shape.len().saturating_sub(2)]
    }

    /// Returns the tensor's rows from the slice's first to its last.
    pub(crate) fn stored_rows(&self) -> Range<usize> {
        let Span { first, count, step } = self.rows;
        first..first + (count - 1) * step + 1
    }

    /// Returns whether the slice is exactly its [`Slice::stored_rows`], with nothing to rearrange.
    pub(crate) fn is_as_stored(&self) -> bool {
        !self.transposed && self.rows.step == 1 && self.columns.count == self.stored_columns()
    }

    /// Rearranges the [`Slice::stored_rows`], whose elements have `N` bytes, into a row per output.
    pub(crate) fn arrange<const N: usize>(&self, stored: &[u8]) -> Vec<u8> {
        /// The rows that are transposed at a time, so that they stay in the CPU's cache.
        const BAND: usize = 32;
        let rows = stored.as_chunks::<N>().0.chunks(self.stored_columns());
        let rows: Vec<_> = rows.step_by(self.rows.step).collect();
        let mut out = vec![[0; N]; rows.len() * self.columns.count];
        if self.transposed {
            for (band, first) in rows.chunks(BAND).zip((0..).step_by(BAND)) {
                for (column, out) in self.columns.indices().zip(out.chunks_mut(rows.len())) {
                    out[first..].iter_mut().zip(band).for_each(|(out, row)| *out = row[column]);
                }
            }
        } else {
            for (row, out) in rows.iter().zip(out.chunks_mut(self.columns.count)) {
                match self.columns {
                    Span { first, count, step: 1 } => out.copy_from_slice(&row[first..][..count]),
                    span => out.iter_mut().zip(span.indices()).for_each(|(out, at)| *out = row[at]),
                }
            }
        }
        out.into_flattened()
    }
}
