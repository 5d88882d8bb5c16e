//! Unpacks one block of an affine panel into the form that all affine formats share.

use bytemuck::cast;

use crate::Affine;
use crate::affine::{Layout, Levels, Multipliers};
use crate::cpu::blocks::Q8Block;
use crate::cpu::multiply::groups;
use crate::cpu::simd::{LANES, Simd, unpack_group};
use crate::format::BLOCK;

/// One block of a panel, with a byte for each level and floats for each of its one or two spans.
#[repr(C, align(64))]
pub(super) struct Unpacked {
    pub scales: [[f32; LANES]; 2],
    pub offsets: [[f32; LANES]; 2],
    /// A table's signed levels, or otherwise the codes. Its own scales are unused.
    pub levels: Q8Block,
}

impl Unpacked {
    pub const ZERO: Self = Self {
        scales: [[0.0; LANES]; 2],
        offsets: [[0.0; LANES]; 2],
        levels: Q8Block { groups: [[[0; 4]; LANES]; 8], scales: [0; LANES] },
    };

    /// Unpacks block `index` of a panel. `FORMAT` is the format's place in [`Affine::ALL`].
    #[inline(always)]
    pub fn set<S: Simd, const FORMAT: usize>(&mut self, simd: S, panel: &[u8], index: usize) {
        let layout = const { Affine::ALL[FORMAT].layout() };
        let (blocks, bytes) = (layout.columns / BLOCK, LANES * layout.bytes());
        let super_block = &panel[index / blocks * bytes..][..bytes];
        let (factors, rest) = super_block.split_at(LANES * layout.parts()[0]);
        let (multipliers, codes) = rest.split_at(LANES * layout.parts()[1]);
        let (factors, multipliers) = (factors.as_chunks().0, multipliers.as_chunks().0);

        let own = &multipliers[index % blocks * (multipliers.len() / blocks)..];
        self.set_span(simd, layout, 0, factors, own);
        if layout.span < BLOCK {
            self.set_span(simd, layout, 1, factors, &own[layout.multiplier_bytes()..]);
        }
        let planes = &codes.as_chunks().0[index % blocks * layout.bits..][..layout.bits];
        self.levels.groups = groups!(|group| {
            let codes = unpack_group(simd, planes, group);
            cast(match layout.levels {
                Levels::Table(table) => simd.look_up(cast([*table; 4]), codes),
                Levels::Unsigned | Levels::Centered => codes,
            })
        });
    }

    /// Sets a span's scales and offsets, which are exact. `multipliers` starts with the span's own.
    #[inline(always)]
    fn set_span<S: Simd>(
        &mut self,
        simd: S,
        layout: Layout,
        span: usize,
        factors: &[[u8; 2 * LANES]],
        multipliers: &[[u8; LANES]],
    ) {
        self.scales[span] = multiplied(simd, layout, 0, factors, multipliers);
        if layout.has_offsets() {
            self.offsets[span] = multiplied(simd, layout, 1, factors, multipliers);
        }
    }
}

/// Returns a span's scales (`part` 0) or its offsets (`part` 1).
#[inline(always)]
fn multiplied<S: Simd>(
    simd: S,
    layout: Layout,
    part: usize,
    factors: &[[u8; 2 * LANES]],
    multipliers: &[[u8; LANES]],
) -> [f32; LANES] {
    let factors = simd.load_f16(&cast(factors[part]));
    let multipliers = match layout.multipliers {
        Multipliers::Ones => return simd.store(factors),
        Multipliers::Bytes => simd.widen_signed(&cast(multipliers[part])),
        Multipliers::Nibbles => {
            let both = simd.widen_signed(&cast(multipliers[0]));
            simd.and(simd.shift_right(both, 4 * part as u32), simd.words(0xf))
        }
    };
    simd.store(simd.mul(factors, simd.to_floats(multipliers)))
}
