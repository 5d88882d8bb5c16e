//! The constants that each `.cu` file is compiled with. `tiles.rs` has those of `product.cu`.

use super::compile::{Program, source};
use super::formats;
use super::queue::{MAX_ROW_OPS, ROW_OP_WORDS};
use crate::combine::MAX_STEP_EXPONENT;
use crate::{
    AttentionShape, DeltaShape, Error, Gating, MAX_RANKS, MAX_REPLAYED, MAX_SAVES, MAX_STREAMS,
    Result, WeightFormat,
};

/// The most experts in a layer. The gate and the grouping keep values for each in shared memory.
pub(super) const MAX_EXPERTS: usize = 2048;
/// The widest head whose values fit a thread's registers. Wider ones are summed in pieces.
const MAX_WHOLE_WIDTH: usize = 256;
/// The widest head or latent that fits shared memory.
const MAX_HEAD_WIDTH: usize = 640;
/// The most columns of a wide head's or a latent's values that one block of threads sums.
const PIECE_WIDTH: usize = 128;
/// The positions in a span of attention: few enough that one sequence's decode spreads over the
/// GPU. The value is part of the arithmetic.
pub(super) const SPAN_TOKENS: usize = 256;
/// The most queries that one block of threads takes.
pub(super) const TASK_QUERIES: usize = 64;
/// The most values in an indexer's queries, with its heads padded to whole tiles.
pub(super) const MAX_INDEX_QUERY_WIDTH: usize = 16_384;
/// The groups that one block of threads scores for an indexer.
pub(super) const SPAN_GROUPS: usize = 512;
/// The widest recurrent head. A thread keeps a column of a head's matrix in its registers, and a
/// block has a thread for each column.
const MAX_RECURRENT_WIDTH: usize = 256;

pub(super) fn rows() -> Program<2> {
    Program {
        source: source!("rows.cu"),
        kernels: ["rows", "select_rows"],
        threads: 1024,
        shared_bytes: (32 + Gating::MAX_GROUPS + MAX_EXPERTS) * size_of::<f32>(),
        constants: vec![
            ("MAX_EXPERTS", MAX_EXPERTS),
            ("MAX_GROUPS", Gating::MAX_GROUPS),
            ("MAX_STREAMS", MAX_STREAMS),
            ("MAX_ROW_OPS", MAX_ROW_OPS),
            ("ROW_OP_BYTES", 8 * ROW_OP_WORDS),
            ("MAX_STEP_EXPONENT", MAX_STEP_EXPONENT as usize),
        ],
    }
}

pub(super) fn activate() -> Program<1> {
    let (source, constants) = (source!("activate.cu"), Vec::new());
    Program { source, kernels: ["activate"], threads: 256, shared_bytes: 0, constants }
}

pub(super) fn embed(format: WeightFormat) -> Option<Program<1>> {
    let (source, constants) = (source!("embed.cu"), formats::constants(format));
    let program = Program { source, kernels: ["embed"], threads: 256, shared_bytes: 0, constants };
    (!format.has_row_scales()).then_some(program)
}

pub(super) fn group() -> Program<1> {
    let (source, constants) = (source!("group.cu"), vec![("MAX_EXPERTS", MAX_EXPERTS)]);
    Program { source, kernels: ["group"], threads: 1024, shared_bytes: 8 * MAX_EXPERTS, constants }
}

pub(super) fn sample() -> Program<1> {
    let (source, constants) = (source!("sample.cu"), Vec::new());
    Program { source, kernels: ["sample"], threads: 1024, shared_bytes: 264, constants }
}

pub(super) fn low_rank() -> Program<1> {
    let (source, constants) = (source!("low_rank.cu"), vec![("MAX_RANKS", MAX_RANKS)]);
    Program { source, kernels: ["adapt"], threads: 256, shared_bytes: 8 * MAX_RANKS, constants }
}

pub(super) fn sparse() -> Program<3> {
    Program {
        source: source!("sparse.cu"),
        kernels: ["filter", "score", "pick"],
        threads: 256,
        shared_bytes: 2 * MAX_INDEX_QUERY_WIDTH,
        constants: vec![("MAX_QUERY_WIDTH", MAX_INDEX_QUERY_WIDTH), ("SPAN_GROUPS", SPAN_GROUPS)],
    }
}

/// How `attention.cu` sees a head, with its widths padded.
pub(super) struct HeadLayout {
    /// The rows that a position stores: two for a key and a value, or one for a latent.
    pub sides: usize,
    pub row_width: usize,
    /// The number of blocks of threads that share a head's values.
    pub pieces: usize,
    pub piece_width: usize,
}

impl HeadLayout {
    pub fn of(shape: &AttentionShape) -> Self {
        let [key, value] = [shape.head_width, shape.value_width()].map(|n| n.next_multiple_of(16));
        let is_whole = shape.latent_width.is_none() && value <= MAX_WHOLE_WIDTH;
        let piece_width = if is_whole { value } else { value.min(PIECE_WIDTH) };
        let (sides, pieces) =
            (shape.cached_width() / shape.kv_width(), value.div_ceil(piece_width));
        Self { sides, row_width: key.max(pieces * piece_width), pieces, piece_width }
    }
}

pub(super) fn attention(shape: &AttentionShape, is_sparse: bool) -> Result<Program<2>> {
    if shape.head_width > MAX_HEAD_WIDTH || shape.head_width % 2 == 1 {
        return Err(Error::Device(format!(
            "on a GPU, a head has an even width of at most {MAX_HEAD_WIDTH}, not {}",
            shape.head_width
        )));
    }
    let HeadLayout { sides, row_width, pieces, piece_width } = HeadLayout::of(shape);
    let block_tokens = match row_width {
        ..=128 => 64,
        _ if sides * row_width <= MAX_HEAD_WIDTH => 32,
        _ => 16,
    };
    Ok(Program {
        source: source!("attention.cu"),
        kernels: ["attend", "merge"],
        threads: 2 * TASK_QUERIES,
        shared_bytes: 2 * sides * block_tokens * (2 * row_width + 16),
        constants: vec![
            ("IS_SPARSE", is_sparse.into()),
            ("SIDES", sides),
            ("ROW_WIDTH", row_width),
            ("PIECES", pieces),
            ("PIECE_WIDTH", piece_width),
            ("BLOCK_TOKENS", block_tokens),
            ("SPAN_TOKENS", SPAN_TOKENS),
        ],
    })
}

pub(super) fn recurrence(shape: &DeltaShape) -> Result<Program<2>> {
    let widest = shape.key_width.max(shape.value_width);
    if widest > MAX_RECURRENT_WIDTH {
        let cause = format!(
            "on a GPU, a recurrent head is at most {MAX_RECURRENT_WIDTH} wide, not {widest}"
        );
        return Err(Error::Device(cause));
    }
    Ok(Program {
        source: source!("recurrence.cu"),
        kernels: ["recur", "keep_inputs"],
        threads: widest.next_multiple_of(32),
        shared_bytes: (32 + 4 * shape.key_width) * size_of::<f32>(),
        constants: vec![
            ("KEY_WIDTH", shape.key_width),
            ("VALUE_WIDTH", shape.value_width),
            ("KEY_HEADS", shape.key_heads),
            ("VALUE_HEADS", shape.value_heads),
            ("DECAYS", shape.decays()),
            ("TAPS", shape.taps),
            ("MAX_REPLAYED", MAX_REPLAYED),
            ("MAX_SAVES", MAX_SAVES),
        ],
    })
}
