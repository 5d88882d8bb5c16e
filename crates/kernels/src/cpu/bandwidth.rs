//! The fastest that this CPU's threads read memory, which is the limit of one stream's decode.

use std::time::Instant;

use super::handle::Cpu;
use super::memory::reserve;
use super::pool::Disjoint;
use super::prefetch::{CACHE_LINE, ONCE, prefetch};
use super::simd::kernel;
use crate::Result;

/// A task reads this much, which is one huge page.
const PIECE_BYTES: usize = 2 << 20;
/// Each try reads a piece as so many streams at once, and prefetches so many bytes ahead in each,
/// into that level.
const TRIES: [(usize, usize, u8); 6] =
    [(1, 4096, 2), (2, 2048, 2), (4, 1024, 2), (4, 0, 2), (1, 6144, ONCE), (2, 3072, ONCE)];

kernel! {
    fn read(simd, piece: &[u8], streams: usize, ahead: usize, level: u8) {
        let (lines, mut all) = (piece.as_chunks::<CACHE_LINE>().0, simd.words(0));
        let length = lines.len() / streams;
        for step in 0..length {
            for stream in 0..streams {
                let line = &lines[stream * length + step];
                match level {
                    ONCE => prefetch::<ONCE>(line.as_ptr().wrapping_add(ahead)),
                    _ => prefetch::<2>(line.as_ptr().wrapping_add(ahead)),
                }
                all = simd.xor(all, bytemuck::cast(*line));
            }
        }
        std::hint::black_box(all);
    }
}

impl Cpu {
    /// Returns the bytes per second of the fastest of several loops over about `bytes` of memory.
    pub fn read_rate(&self, bytes: usize) -> Result<f64> {
        let pieces = bytes.div_ceil(PIECE_BYTES);
        let mut memory = reserve(pieces * PIECE_BYTES)?;
        let writer = Disjoint::new(&mut memory);
        self.pool.run(pieces, |own| {
            // SAFETY: each piece belongs to one task, whose NUMA node so gets its pages.
            unsafe { writer.slice(own.start * PIECE_BYTES, own.len() * PIECE_BYTES) }.fill(1);
        });
        let rate = |(streams, ahead, level)| {
            let start = Instant::now();
            for _ in 0..2 {
                self.pool.run(pieces, |own| {
                    own.for_each(|at| {
                        read(
                            self.isa,
                            &memory[at * PIECE_BYTES..][..PIECE_BYTES],
                            streams,
                            ahead,
                            level,
                        )
                    });
                });
            }
            2.0 * memory.len() as f64 / start.elapsed().as_secs_f64()
        };
        Ok(TRIES.map(rate).into_iter().fold(0.0, f64::max))
    }
}
