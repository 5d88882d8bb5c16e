//! The one kind of ASTC texture block that weights are stored in: 6×6 texels, one partition, two
//! 8-bit luminance endpoints, and one of six levels between them for each texel.

use std::sync::LazyLock;

/// The number of texels, and so of weights, in a block.
pub const TEXELS: usize = 36;
/// The size of a stored block.
pub const BYTES: usize = 16;
/// How far each code is from the first endpoint to the second, in 64ths.
pub const SHARES: [u32; 6] = [0, 12, 25, 39, 52, 64];
/// The luminance that stands for a weight of zero.
pub const ZERO: i32 = 64;
/// The largest endpoint. With the top bit clear, AVX2 can add two products in 16 bits.
const BRIGHTEST: u8 = 127;

/// The header bits: the block mode, the number of partitions and the endpoint mode.
const MODE: u128 = 0x10c;
const MODE_BITS: u32 = 17;
/// The value that the ASTC standard gives each code. A value is a trit followed by a bit.
const VALUE_OF_CODE: [u8; 6] = [0, 2, 4, 5, 3, 1];
const CODE_OF_VALUE: [u8; 6] = [0, 5, 1, 4, 2, 3];
/// Five values share one byte for their trits. This many of its bits follow each value's own bit.
const TRIT_BITS: [u32; 5] = [2, 2, 1, 2, 1];
const GROUP_BITS: u32 = 13;
const WEIGHT_BITS: u32 = 94;

/// Returns the 8-bit luminance that an ASTC decoder gives for a texel.
#[inline]
pub fn luminance(endpoints: [u8; 2], code: u8) -> u8 {
    let [first, second] = endpoints;
    let share = SHARES[usize::from(code)];
    let mixed = u32::from(first) * (64 - share) + u32::from(second) * share;
    ((257 * mixed + 32) >> 14) as u8
}

/// Returns the endpoint nearest to `level`, which is a weight divided by its row's scale.
#[inline]
pub fn endpoint(level: f32) -> u8 {
    ((level + ZERO as f32 + 0.5) as u8).min(BRIGHTEST)
}

/// Decodes the five trits that share a byte, as the standard specifies.
fn trits(byte: u32) -> [u32; 5] {
    let field = |bits: u32, first: u32, count: u32| bits >> first & ((1 << count) - 1);
    let (rest, [fourth, fifth]) = match (field(byte, 2, 3), field(byte, 5, 2)) {
        (7, _) => (field(byte, 5, 3) << 2 | byte & 3, [2, 2]),
        (_, 3) => (byte & 31, [byte >> 7, 2]),
        (_, fourth) => (byte & 31, [fourth, byte >> 7]),
    };
    let [first, second, third] = match (rest & 3, field(rest, 2, 2)) {
        (3, first) => [first.min(2), rest >> 4, 2],
        (first, 3) => [first, 2, 2],
        (first, second) => [first, second, rest >> 4],
    };
    [first, second, third, fourth, fifth]
}

fn codes_of_group(mut bits: u32) -> [u8; 5] {
    let (mut own, mut byte, mut filled) = ([0; 5], 0, 0);
    for (own, count) in own.iter_mut().zip(TRIT_BITS) {
        *own = bits & 1;
        byte |= (bits >> 1 & ((1 << count) - 1)) << filled;
        (bits, filled) = (bits >> (1 + count), filled + count);
    }
    let trits = trits(byte);
    std::array::from_fn(|at| CODE_OF_VALUE[(2 * trits[at] + own[at]) as usize])
}

/// Reads a group of codes as one number in base six.
fn group_number(codes: &[u8]) -> usize {
    let values = codes.iter().map(|&code| usize::from(VALUE_OF_CODE[usize::from(code)]));
    values.rfold(0, |number, value| 6 * number + value)
}

/// The five codes that each pattern of a group's bits stands for.
static CODES: LazyLock<Vec<[u8; 5]>> =
    LazyLock::new(|| (0..1 << GROUP_BITS).map(codes_of_group).collect());

/// The bits of each group, indexed by [`group_number`]. Where several patterns decode alike, this
/// has the smallest, because a block's last group stores only its lowest bits.
static GROUPS: LazyLock<Vec<u16>> = LazyLock::new(|| {
    let mut groups = vec![0; 6_usize.pow(5)];
    CODES
        .iter()
        .enumerate()
        .rev()
        .for_each(|(bits, codes)| groups[group_number(codes)] = bits as u16);
    groups
});

pub(crate) fn pack(endpoints: u16, codes: &[u8; TEXELS]) -> [u8; BYTES] {
    let groups = codes.chunks(5).map(|codes| u128::from(GROUPS[group_number(codes)]));
    let weights = groups.rfold(0, |all, group| all << GROUP_BITS | group);
    (MODE | u128::from(endpoints) << MODE_BITS | weights.reverse_bits()).to_le_bytes()
}

/// Returns whether a block has the one mode and the range of endpoints that the kernels decode.
pub(crate) fn is_supported(block: &[u8; BYTES]) -> bool {
    let too_bright = u128::from(u16::from_le_bytes([!BRIGHTEST; 2])) << MODE_BITS;
    u128::from_le_bytes(*block) & (too_bright | ((1 << MODE_BITS) - 1)) == MODE
}

/// Unpacks a block into `codes`, and returns its endpoints.
#[inline]
pub(crate) fn unpack(block: &[u8; BYTES], codes: &mut [u8; TEXELS]) -> u16 {
    let (block, table) = (u128::from_le_bytes(*block), &*CODES);
    let mut weights = block.reverse_bits() % (1 << WEIGHT_BITS);
    for codes in codes.chunks_mut(5) {
        codes.copy_from_slice(&table[weights as usize % (1 << GROUP_BITS)][..codes.len()]);
        weights >>= GROUP_BITS;
    }
    (block >> MODE_BITS) as u16
}
