//! Activations in the form that a product consumes, in host memory and on the wire.

use crate::error::{Error, Result, check_shape};
use crate::format::{BLOCK, Encoding};

/// A block of activations, quantized to signed bytes with one scale.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Int8Block {
    /// The levels. None is -128, so that kernels may negate them.
    pub values: [i8; BLOCK],
    pub scale: f32,
    /// The sum of `values`. It lets kernels multiply by unsigned weights and take the offset out
    /// afterwards.
    pub sum: i32,
    /// The sum of the first 16 values, for weights that have a scale for each half of a block.
    first_half_sum: i32,
    /// The sums of the two halves and of the whole, as floats.
    float_sums: [f32; 3],
}

impl Int8Block {
    #[inline(always)]
    fn new(levels: &[i32; BLOCK], scale: f32) -> Self {
        let mut values = [0; BLOCK];
        for (value, &level) in values.iter_mut().zip(levels) {
            *value = level as i8;
        }
        let [first, second] =
            std::hint::black_box(bytemuck::cast::<_, [[u64; 2]; 2]>(values)).map(sum_bytes);
        let float_sums = [first as f32, second as f32, (first + second) as f32];
        Self { values, scale, sum: first + second, first_half_sum: first, float_sums }
    }

    /// Returns the sum of one span of `SPAN` values.
    #[inline(always)]
    pub fn float_total<const SPAN: usize>(&self, span: usize) -> f32 {
        self.float_sums[if SPAN == BLOCK { 2 } else { span }]
    }

    /// Returns what takes a zero point out of the product with one span of `SPAN` values.
    #[inline(always)]
    pub fn start<const SPAN: usize>(&self, span: usize, zero_point: Option<i32>) -> i32 {
        let total = match span {
            _ if SPAN == BLOCK => self.sum,
            0 => self.first_half_sum,
            _ => self.sum - self.first_half_sum,
        };
        -zero_point.unwrap_or(0) * total
    }

    /// Quantizes a block. A value that is not finite makes the scale so, which carries it into
    /// every product.
    #[inline(always)]
    pub fn quantize(values: &[f32; BLOCK]) -> Self {
        let scale = largest_magnitude(values) / 127.0;
        let mut levels = [0; BLOCK];
        if scale.is_normal() {
            let inverse = 1.0 / scale;
            for (level, value) in levels.iter_mut().zip(values) {
                *level = round_small(value * inverse);
            }
        }
        // Levels that pass through memory are narrowed as vectors, instead of byte by byte.
        Self::new(std::hint::black_box(&levels), scale)
    }
}

/// Sums sixteen signed bytes in fields of 16 bits. The compiler would add them one by one.
#[inline(always)]
fn sum_bytes(words: [u64; 2]) -> i32 {
    const FIELDS: u64 = 0x0001_0001_0001_0001;
    let mut sums = 0;
    for word in words {
        let unsigned = word ^ (0x8080 * FIELDS);
        sums += (unsigned & (0xff * FIELDS)) + (unsigned >> 8 & (0xff * FIELDS));
    }
    (sums.wrapping_mul(FIELDS) >> 48) as i32 - 16 * 0x80
}

/// Returns the largest magnitude. It compares bit patterns, where NaN is the largest, so that no
/// NaN is dropped.
#[inline(always)]
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// Rounds to nearest even, for magnitudes below 2^22. Unlike a cast, this vectorises.
#[inline(always)]
pub(crate) fn round_small(value: f32) -> i32 {
    const SHIFT: f32 = (3 << 22) as f32;
    (value + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32
}

/// Rows of encoded activations, each padded with zeros to whole blocks.
#[derive(Clone, Default)]
pub struct Operand {
    pub(crate) encoding: Encoding,
    pub(crate) rows: usize,
    pub(crate) width: usize,
    // Only the vector that `encoding` names is in use. Both stay, so that a buffer can change its
    // encoding without allocating.
    pub(crate) floats: Vec<[f32; BLOCK]>,
    pub(crate) integers: Vec<Int8Block>,
}

impl Operand {
    pub fn empty(encoding: Encoding, width: usize) -> Self {
        Self { encoding, width, ..Self::default() }
    }

    /// Reads rows as [`Operand::to_bytes`] wrote them.
    pub fn from_bytes(encoding: Encoding, rows: usize, width: usize, bytes: &[u8]) -> Result<Self> {
        let mut operand = Self::empty(encoding, width);
        operand.read_rows(rows, bytes).map(|()| operand)
    }

    /// Appends `rows` rows, as [`Operand::to_bytes`] wrote them.
    pub fn read_rows(&mut self, rows: usize, bytes: &[u8]) -> Result<()> {
        let expected = rows.saturating_mul(self.encoding.row_bytes(self.width));
        check_shape("read activations", "bytes", expected, bytes.len())?;
        let first = self.rows * self.blocks_per_row();
        self.reshape(self.encoding, self.rows + rows, self.width);
        match self.encoding {
            Encoding::F32 => {
                let values = self.floats[first..].as_flattened_mut();
                for (value, raw) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*raw);
                }
            }
            Encoding::Int8 => {
                let blocks = bytes.as_chunks::<{ 4 + BLOCK }>().0;
                for (block, [a, b, c, d, values @ ..]) in
                    self.integers[first..].iter_mut().zip(blocks)
                {
                    if values.contains(&0x80) {
                        return Err(Error::Encoding("an int8 activation is -128".into()));
                    }
                    let scale = f32::from_le_bytes([*a, *b, *c, *d]);
                    *block = Int8Block::new(&values.map(|value| value.cast_signed().into()), scale);
                }
            }
        }
        Ok(())
    }

    /// Returns the rows in their wire form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let blocks = self.rows * self.blocks_per_row();
        let mut out = Vec::with_capacity(self.rows * self.encoding.row_bytes(self.width));
        match self.encoding {
            Encoding::F32 => {
                out.extend(
                    self.floats[..blocks].as_flattened().iter().flat_map(|v| v.to_le_bytes()),
                );
            }
            Encoding::Int8 => {
                for block in &self.integers[..blocks] {
                    out.extend_from_slice(&block.scale.to_le_bytes());
                    out.extend_from_slice(bytemuck::bytes_of(&block.values));
                }
            }
        }
        out
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn blocks_per_row(&self) -> usize {
        self.width.div_ceil(BLOCK)
    }

    /// Gives the operand a new shape, and leaves its contents unspecified.
    pub(crate) fn reshape(&mut self, encoding: Encoding, rows: usize, width: usize) {
        (self.encoding, self.rows, self.width) = (encoding, rows, width);
        let blocks = rows * self.blocks_per_row();
        match encoding {
            Encoding::F32 if self.floats.len() < blocks => self.floats.resize(blocks, [0.0; BLOCK]),
            Encoding::Int8 if self.integers.len() < blocks => {
                self.integers.resize(blocks, Int8Block::default());
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub(crate) fn float_row(&self, row: usize) -> &[[f32; BLOCK]] {
        &self.floats[row * self.blocks_per_row()..][..self.blocks_per_row()]
    }

    #[inline(always)]
    pub(crate) fn integer_row(&self, row: usize) -> &[Int8Block] {
        &self.integers[row * self.blocks_per_row()..][..self.blocks_per_row()]
    }
}
