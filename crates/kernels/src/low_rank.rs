//! LoRA weights, packed alike for every device.
//!
//! LoRA's A matrix shrinks the input to a few ranks, and its B matrix expands those to the outputs.
//! Where a matrix stacks several projections, each block of outputs reads only its own ranks.

use half::bf16;

use crate::error::{Error, Result, check_index, check_shape};
use crate::format::BLOCK;

/// The most ranks that all projections in one matrix may have together.
pub const MAX_RANKS: usize = 1024;
/// The header holds the numbers of inputs, outputs and ranks.
const HEADER_WORDS: usize = 3;
const MAX_SIDE: usize = 1 << 24;

/// A block of bf16. Its first half is in the words' low halves.
pub(crate) type Pairs = [u32; BLOCK / 2];

/// LoRA's A matrix, which shrinks the input to ranks that one or more projections expand.
pub struct Shrink {
    /// A row of inputs for each rank.
    pub weights: Vec<f32>,
    pub scale: f32,
}

/// LoRA's B matrix for one projection, which expands ranks to a run of outputs.
pub struct Expansion {
    /// The index of the [`Shrink`] whose ranks this expands.
    pub shrink: usize,
    pub first_output: usize,
    /// A row of that shrink's ranks for each output.
    pub weights: Vec<f32>,
}

/// The packed LoRA weights of one matrix.
///
/// An empty value has no words. Otherwise the words hold, in order:
/// - the header;
/// - a scale for each rank;
/// - for each block of outputs, its first rank, its number of ranks, and where its weights start;
/// - the shrinking weights, rank by rank;
/// - the expanding weights, block by block.
#[derive(Clone, Default)]
pub struct LowRank(pub(crate) Vec<u32>);

/// The LoRA weights of a matrix or of a SwiGLU block.
///
/// A matrix uses only the first half. In a block, the first half is for the gate and up
/// projections, with the up projection's outputs from the next multiple of [`BLOCK`] on. The second
/// half is for the down projection.
pub type LoraUpdate = [LowRank; 2];

/// The size of the matrix that LoRA weights belong to.
#[derive(Clone, Copy, Default)]
pub struct LoraShape {
    pub outputs: usize,
    pub inputs: usize,
}

impl LoraShape {
    /// Returns the shapes of the two halves of a SwiGLU block's [`LoraUpdate`].
    pub fn of_mlp(width: usize, inner: usize) -> [Self; 2] {
        [
            Self { outputs: 2 * inner.next_multiple_of(BLOCK), inputs: width },
            Self { outputs: width, inputs: inner },
        ]
    }

    /// Returns the shape of a [`LowRank`]'s words, or `None` if they are empty.
    pub(crate) fn of_words(words: &[u32]) -> Option<Self> {
        let [inputs, outputs] = words.first_chunk::<2>()?.map(|word| word as usize);
        Some(Self { outputs, inputs })
    }

    /// Checks that LoRA weights have this shape, unless they are empty and so have none.
    pub(crate) fn check(self, found: Option<Self>) -> Result<()> {
        let found = found.unwrap_or(self);
        check_shape("adapter", "outputs", self.outputs, found.outputs)?;
        check_shape("adapter", "inputs", self.inputs, found.inputs)
    }
}

/// The parts of a [`LowRank`]'s words that follow the header.
pub(crate) struct Sections<'a> {
    pub scales: &'a [f32],
    pub spans: &'a [[u32; 3]],
    pub shrink: &'a [Pairs],
    pub expand: &'a [Pairs],
}

fn pack(value: impl Fn(usize) -> f32) -> Pairs {
    let bits = |at| u32::from(bf16::from_f32(value(at)).to_bits());
    std::array::from_fn(|lane| bits(lane) | bits(lane + BLOCK / 2) << 16)
}

impl LowRank {
    /// Packs the LoRA weights of a matrix of this shape.
    pub fn new(shape: LoraShape, shrinks: &[Shrink], expansions: &[Expansion]) -> Result<Self> {
        let LoraShape { outputs, inputs } = shape;
        if expansions.is_empty() {
            return Ok(Self::default());
        }
        let (mut scales, mut ranks_of) = (Vec::new(), Vec::new());
        for Shrink { weights, scale } in shrinks {
            let first = scales.len();
            scales.resize(first + weights.len() / inputs, scale.to_bits());
            ranks_of.push(first..scales.len());
        }
        // Each output gets its first rank and its weights.
        let mut rows = vec![None; outputs.next_multiple_of(BLOCK)];
        for Expansion { shrink, first_output, weights } in expansions {
            let ranks = &ranks_of[*shrink];
            for (row, weights) in rows[*first_output..].iter_mut().zip(weights.chunks(ranks.len()))
            {
                *row = Some((ranks.start, weights));
            }
        }
        let (mut spans, mut expand) = (Vec::new(), Vec::new());
        for block in rows.chunks(BLOCK) {
            let first = block.iter().flatten().map(|row| row.0).min().unwrap_or(0);
            let end = block.iter().flatten().map(|row| row.0 + row.1.len()).max().unwrap_or(0);
            spans.extend([first, end - first, expand.len()].map(|word| word as u32));
            expand.extend((first..end).map(|rank| {
                let weight = |(own, row): (usize, &[f32])| row.get(rank.checked_sub(own)?).copied();
                pack(|output| block[output].and_then(weight).unwrap_or(0.0))
            }));
        }
        let blocks = shrinks.iter().flat_map(|it| it.weights.chunks(inputs));
        let blocks = blocks.flat_map(|row| row.chunks(BLOCK));
        let shrink = blocks.flat_map(|block| pack(|at| block.get(at).copied().unwrap_or(0.0)));
        let mut words = [inputs, outputs, scales.len()].map(|word| word as u32).to_vec();
        words.extend(scales.into_iter().chain(spans));
        words.resize(words.len().next_multiple_of(BLOCK / 2), 0);
        words.extend(shrink.chain(expand.into_flattened()));
        Self::from_words(words)
    }

    /// Takes packed words, after the checks of their bounds that the kernels rely on.
    pub fn from_words(words: Vec<u32>) -> Result<Self> {
        let packed = Self(words);
        if packed.is_empty() {
            return Ok(packed);
        }
        let malformed = || Error::Encoding("an adapter's weights are malformed".into());
        let [inputs, outputs, ranks] =
            packed.0.first_chunk::<HEADER_WORDS>().ok_or_else(malformed)?.map(|n| n as usize);
        check_index("adapter", "ranks", ranks, MAX_RANKS + 1)?;
        check_index("adapter", "side", inputs.max(outputs), MAX_SIDE)?;
        let Sections { spans, expand, .. } = split(&packed.0).ok_or_else(malformed)?;
        let fits = |span: &[u32; 3]| {
            let [first, count, start] = span.map(|word| word as usize);
            first + count <= ranks && start + count <= expand.len()
        };
        spans.iter().all(fits).then_some(packed).ok_or_else(malformed)
    }

    /// Returns the packed size of LoRA weights in which every output has `ranks` ranks.
    pub(crate) fn bytes(shape: LoraShape, ranks: usize) -> usize {
        let [outputs, inputs] = [shape.outputs, shape.inputs].map(|side| side.div_ceil(BLOCK));
        let table = (HEADER_WORDS + ranks + 3 * outputs).div_ceil(BLOCK / 2);
        if ranks == 0 { 0 } else { (table + ranks * (outputs + inputs)) * size_of::<Pairs>() }
    }

    pub fn words(&self) -> &[u32] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(crate) fn split(words: &[u32]) -> Option<Sections<'_>> {
    let (header, rest) = words.split_first_chunk::<HEADER_WORDS>()?;
    let [inputs, outputs, ranks] = header.map(|word| word as usize);
    let (scales, rest) = rest.split_at_checked(ranks)?;
    let spans = rest.as_chunks().0.get(..outputs.div_ceil(BLOCK))?;
    let first = (HEADER_WORDS + ranks + 3 * spans.len()).div_ceil(BLOCK / 2);
    let weights = words.as_chunks().0.get(first..)?;
    let (shrink, expand) = weights.split_at_checked(ranks * inputs.div_ceil(BLOCK))?;
    Some(Sections { scales: bytemuck::cast_slice(scales), spans, shrink, expand })
}
