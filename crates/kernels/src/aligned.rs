//! A buffer that starts on a cache line. A vector that straddles two lines takes twice as long to
//! load or store, and the allocator aligns only to 16 bytes.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

#[derive(Clone)]
pub(crate) struct Aligned<T> {
    lines: Vec<Line>,
    bytes: usize,
    elements: PhantomData<T>,
}

impl<T> Default for Aligned<T> {
    fn default() -> Self {
        Self { lines: Vec::new(), bytes: 0, elements: PhantomData }
    }
}

impl<T: Pod> Aligned<T> {
    pub fn zeros(len: usize) -> Self {
        let mut buffer = Self::default();
        buffer.resize(len);
        buffer
    }

    /// Sets the length. Elements are zero until they are first written, and keep their values even
    /// while they are past the end.
    pub fn resize(&mut self, len: usize) {
        self.bytes = len * size_of::<T>();
        let lines = self.bytes.div_ceil(size_of::<Line>());
        self.lines.resize(self.lines.len().max(lines), Line::zeroed());
    }
}

impl<T: Pod> Deref for Aligned<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.lines)[..self.bytes])
    }
}

impl<T: Pod> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.lines)[..self.bytes])
    }
}
