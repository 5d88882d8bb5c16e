//! Repacks the blocks of llama.cpp's types into the kernels' stored rows, without changing a value.
//!
//! Rows are repacked where they lie, since the first touch of new memory would cost more than the
//! repacking does.

use std::array::from_fn;

use half::f16;
use trackyard_kernels::{Affine, BLOCK, Error, Result, SuperBlock};

use super::grids;

/// The bytes of a block's codes of four bits.
const NIBBLE_BYTES: usize = BLOCK / 2;

/// Repacks rows whose blocks are a scale of `SCALE` bytes and then `CODES` bytes of codes. A stored
/// row has all of its codes first, and then all of its scales.
#[inline(always)]
fn separate<const SCALE: usize, const CODES: usize>(
    mut bytes: Vec<u8>,
    columns: usize,
    convert: impl Fn(&mut [u8; SCALE], &mut [u8; CODES]),
) -> Vec<u8> {
    let blocks = columns / BLOCK;
    let mut original = vec![0; blocks * (SCALE + CODES)];
    for row in bytes.chunks_exact_mut(original.len()) {
        original.copy_from_slice(row);
        let (codes, scales) = row.split_at_mut(blocks * CODES);
        let outs = scales.as_chunks_mut().0.iter_mut().zip(codes.as_chunks_mut().0);
        for (block, (scale, codes)) in original.chunks_exact(SCALE + CODES).zip(outs) {
            scale.copy_from_slice(&block[..SCALE]);
            codes.copy_from_slice(&block[SCALE..]);
            convert(scale, codes);
        }
    }
    bytes
}

/// Unpacks 32 codes of four bits. The low nibbles are the first 16, and the high ones the rest.
#[inline(always)]
fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    codes[..BLOCK].fill(0);
    add_fields::<4, NIBBLE_BYTES>(&bytes[..NIBBLE_BYTES], 0, &mut codes[..BLOCK]);
}

/// Reorders 32 codes of four bits so that neighbours share a byte.
#[inline(always)]
fn pair_nibbles(bytes: &mut [u8; NIBBLE_BYTES]) {
    let mut codes = [0; BLOCK];
    split_nibbles(bytes, &mut codes);
    for (out, pair) in bytes.iter_mut().zip(codes.as_chunks().0) {
        let pair = u16::from_le_bytes(*pair);
        *out = (pair | pair >> 4) as u8;
    }
}

pub(super) fn to_q8(bytes: Vec<u8>, columns: usize) -> Vec<u8> {
    separate::<2, BLOCK>(bytes, columns, |_, _| {})
}

pub(super) fn to_q4(bytes: Vec<u8>, columns: usize) -> Vec<u8> {
    separate::<2, NIBBLE_BYTES>(bytes, columns, |_, codes| pair_nibbles(codes))
}

/// The kernels' exponent is one less, since their levels count halves. A block with one of the two
/// lowest exponents has no weight above 10⁻³⁷, and becomes zero.
pub(super) fn to_mxfp4(bytes: Vec<u8>, columns: usize) -> Vec<u8> {
    separate::<1, NIBBLE_BYTES>(bytes, columns, |[exponent], codes| {
        *exponent = exponent.saturating_sub(1);
        pair_nibbles(codes);
    })
}

#[inline(always)]
pub(super) fn f16_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

/// Sets the fifth bit of 32 codes, from one bit of `bits` each.
#[inline(always)]
fn add_fifth_bits(bits: &[u8], codes: &mut [u8]) {
    for (&bits, eight) in bits[..4].iter().zip(codes.as_chunks_mut().0) {
        // Each byte keeps its own bit of a copy, and the addition carries that to its top.
        let own = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let fifth = (own + 0x7f7f_7f7f_7f7f_7f7f) >> 3 & 0x1010_1010_1010_1010;
        *eight = (u64::from_le_bytes(*eight) | fifth).to_le_bytes();
    }
}

/// Unpacks fields of `BITS` bits, and adds each to its code at bit `shift`. Every run of `RUN`
/// bytes holds the next `RUN` codes in its lowest fields, the `RUN` after those in the fields above
/// them, and so on.
#[inline(always)]
fn add_fields<const BITS: usize, const RUN: usize>(bytes: &[u8], shift: usize, codes: &mut [u8]) {
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS);
    let mask = u64::from_le_bytes([(1 << BITS) - 1; 8]);
    for (bytes, runs) in bytes.as_chunks::<RUN>().0.iter().zip(runs) {
        for (field, codes) in runs.iter_mut().enumerate() {
            // The compiler would take single bytes one at a time.
            for (codes, bytes) in
                codes.chunks_exact_mut(RUN.min(8)).zip(bytes.chunks_exact(RUN.min(8)))
            {
                let word = word_of(codes) | (word_of(bytes) >> (field * BITS) & mask) << shift;
                codes.copy_from_slice(&word.to_le_bytes()[..codes.len()]);
            }
        }
    }
}

/// Reads up to eight bytes.
#[inline(always)]
fn word_of(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

fn q4_1(block: &[u8; 20], out: &mut SuperBlock) {
    (out.scale, out.offset) = (f16_at(block, 0), f16_at(block, 2));
    split_nibbles(&block[4..], &mut out.codes);
}

fn q5_0(block: &[u8; 22], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    split_nibbles(&block[6..], &mut out.codes);
    add_fifth_bits(&block[2..], &mut out.codes);
}

fn q5_1(block: &[u8; 24], out: &mut SuperBlock) {
    (out.scale, out.offset) = (f16_at(block, 0), f16_at(block, 2));
    split_nibbles(&block[8..], &mut out.codes);
    add_fifth_bits(&block[4..], &mut out.codes);
}

fn iq4_nl(block: &[u8; 18], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    split_nibbles(&block[2..], &mut out.codes);
}

fn q2_k(block: &[u8; 84], out: &mut SuperBlock) {
    (out.scale, out.offset) = (f16_at(block, 80), -f16_at(block, 82));
    out.scale_multipliers = from_fn(|span| (block[span] & 0xf).cast_signed());
    out.offset_multipliers = from_fn(|span| (block[span] >> 4).cast_signed());
    out.codes.fill(0);
    add_fields::<2, 32>(&block[16..80], 0, &mut out.codes);
}

fn q3_k(block: &[u8; 110], out: &mut SuperBlock) {
    out.scale = f16_at(block, 108);
    let mut multipliers = [0; 16];
    add_fields::<4, 8>(&block[96..104], 0, &mut multipliers);
    add_fields::<2, 4>(&block[104..108], 4, &mut multipliers);
    out.scale_multipliers = multipliers.map(|it| it.cast_signed() - 32);
    out.codes.fill(0);
    add_fields::<2, 32>(&block[32..96], 0, &mut out.codes);
    add_fields::<1, 32>(&block[..32], 2, &mut out.codes);
}

/// Reads the 16 bytes that start a block of Q4_K or Q5_K. Its multipliers have six bits: those of
/// the last four spans are a nibble, and the top bits of the first four spans' bytes.
#[inline(always)]
fn scales_and_minimums(block: &[u8], out: &mut SuperBlock) {
    (out.scale, out.offset) = (f16_at(block, 0), -f16_at(block, 2));
    for span in 0..4 {
        let (scale, minimum, nibbles) = (block[4 + span], block[8 + span], block[12 + span]);
        out.scale_multipliers[span] = (scale & 0x3f).cast_signed();
        out.offset_multipliers[span] = (minimum & 0x3f).cast_signed();
        out.scale_multipliers[4 + span] = (nibbles & 0xf | scale >> 6 << 4).cast_signed();
        out.offset_multipliers[4 + span] = (nibbles >> 4 | minimum >> 6 << 4).cast_signed();
    }
}

fn q4_k(block: &[u8; 144], out: &mut SuperBlock) {
    scales_and_minimums(block, out);
    out.codes.fill(0);
    add_fields::<4, 32>(&block[16..], 0, &mut out.codes);
}

fn q5_k(block: &[u8; 176], out: &mut SuperBlock) {
    scales_and_minimums(block, out);
    out.codes.fill(0);
    add_fields::<4, 32>(&block[48..], 0, &mut out.codes);
    add_fields::<1, 32>(&block[16..48], 4, &mut out.codes);
}

fn q6_k(block: &[u8; 210], out: &mut SuperBlock) {
    out.scale = f16_at(block, 208);
    out.scale_multipliers = from_fn(|span| block[192 + span].cast_signed());
    out.codes.fill(0);
    add_fields::<4, 64>(&block[..128], 0, &mut out.codes);
    add_fields::<2, 32>(&block[128..192], 4, &mut out.codes);
}

fn iq4_xs(block: &[u8; 136], out: &mut SuperBlock) {
    out.scale = f16_at(block, 0);
    let mut multipliers = [0; 16];
    add_fields::<4, 1>(&block[4..8], 0, &mut multipliers);
    add_fields::<2, 1>(&block[2..4], 4, &mut multipliers);
    out.scale_multipliers = multipliers.map(|it| it.cast_signed() - 32);
    out.codes.fill(0);
    add_fields::<4, 16>(&block[8..], 0, &mut out.codes);
}

/// Repacks blocks of `BYTES` bytes. A super-block is never smaller than its block, so going from
/// the last to the first overwrites only what has been read.
#[inline(always)]
fn repack<const BYTES: usize>(
    format: Affine,
    mut bytes: Vec<u8>,
    unpack: impl Fn(&[u8; BYTES], &mut SuperBlock),
) -> Vec<u8> {
    let (count, out_bytes) = (bytes.len() / BYTES, format.super_block_bytes());
    bytes.reserve_exact(count * (out_bytes - BYTES));
    bytes.resize(count * out_bytes, 0);
    let mut parts = SuperBlock::default();
    for index in (0..count).rev() {
        unpack(&bytes.as_chunks().0[index], &mut parts);
        format.write(&parts, &mut bytes[index * out_bytes..][..out_bytes]);
    }
    bytes
}

pub(super) fn to_affine(format: Affine, bytes: Vec<u8>) -> Result<Vec<u8>> {
    // Each arm names its format again, so that the compiler folds the format's layout.
    Ok(match format {
        Affine::Q4_1 => repack(Affine::Q4_1, bytes, q4_1),
        Affine::Q5_0 => repack(Affine::Q5_0, bytes, q5_0),
        Affine::Q5_1 => repack(Affine::Q5_1, bytes, q5_1),
        Affine::Q2K => repack(Affine::Q2K, bytes, q2_k),
        Affine::Q3K => repack(Affine::Q3K, bytes, q3_k),
        Affine::Q4K => repack(Affine::Q4K, bytes, q4_k),
        Affine::Q5K => repack(Affine::Q5K, bytes, q5_k),
        Affine::Q6K => repack(Affine::Q6K, bytes, q6_k),
        Affine::Iq4Nl => repack(Affine::Iq4Nl, bytes, iq4_nl),
        Affine::Iq4Xs => repack(Affine::Iq4Xs, bytes, iq4_xs),
        Affine::Iq1S => repack(Affine::Iq1S, bytes, grids::iq1_s),
        Affine::Iq1M => repack(Affine::Iq1M, bytes, grids::iq1_m),
        Affine::Iq2Xxs => repack(Affine::Iq2Xxs, bytes, grids::iq2_xxs),
        Affine::Iq2Xs => repack(Affine::Iq2Xs, bytes, grids::iq2_xs),
        Affine::Iq2S => repack(Affine::Iq2S, bytes, grids::iq2_s),
        Affine::Iq3Xxs => repack(Affine::Iq3Xxs, bytes, grids::iq3_xxs),
        Affine::Iq3S => repack(Affine::Iq3S, bytes, grids::iq3_s),
        _ => return Err(Error::Encoding(format!("GGUF has no type for {format:?}"))),
    })
}
