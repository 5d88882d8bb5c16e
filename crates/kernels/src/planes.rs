//! How the 32 codes of a row's block share words of 32 bits, one word for each bit of a code.
//!
//! A group is four consecutive columns. Each of them has one byte of a word, and as many groups as
//! fit share those bytes, so that a shift and a mask unpack a group.

use std::array::from_fn;

use crate::block::BLOCK;

/// A one in every byte.
const ONES: u32 = 0x0101_0101;

/// Some bits of a group's four codes.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// The index of the word that holds them.
    pub plane: usize,
    /// How far they were rotated to the left. No bit leaves its byte.
    pub rotation: u32,
    /// Their place before the rotation.
    pub mask: u32,
}

/// Returns the two fields that hold a group's codes of two to six bits, or of eight. The second
/// may be empty.
#[inline(always)]
pub(crate) fn fields(bits: usize, group: usize) -> [Field; 2] {
    let field = |plane, rotation: usize, mask: u32| Field {
        plane,
        rotation: rotation as u32 % u32::BITS,
        mask: mask * ONES,
    };
    let low_bits = if bits == 8 { 8 } else { bits.min(4) };
    let each = 8 / low_bits;
    let low = field(group / each, group % each * low_bits, (1 << low_bits) - 1);
    match bits {
        // The last two groups take the bits that the others leave over.
        3 if group >= 6 => [field(group - 6, 6, 3), field(2, group - 2, 4)],
        5 => [low, field(4, 28 + group, 0x10)],
        6 => [low, field(4 + group / 4, 28 + group % 4 * 2, 0x30)],
        _ => [low, field(0, 0, 0)],
    }
}

/// Packs a block's codes into `words`, which are zero and as many as a code has bits.
#[inline(always)]
pub(crate) fn pack(codes: &[u8; BLOCK], words: &mut [u32]) {
    for (group, four) in codes.as_chunks().0.iter().enumerate() {
        for Field { plane, rotation, mask } in fields(words.len(), group) {
            words[plane] |= (u32::from_le_bytes(*four) & mask).rotate_left(rotation);
        }
    }
}

/// Inverts [`pack`].
#[inline(always)]
pub(crate) fn unpack(words: &[u32]) -> [u8; BLOCK] {
    let read = |field: Field| words[field.plane].rotate_right(field.rotation) & field.mask;
    let groups: [u32; 8] = from_fn(|group| fields(words.len(), group).map(read).iter().sum());
    bytemuck::cast(groups)
}
