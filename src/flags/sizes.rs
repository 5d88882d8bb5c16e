//! Parsers for flags that take a size in bytes, such as `8GiB`.

use bytesize::ByteSize;

/// Parses a size that must not be zero.
pub fn positive_size(text: &str) -> Result<ByteSize, String> {
    text.parse().and_then(|size: ByteSize| (size.0 > 0).then_some(size).ok_or("it is zero".into()))
}

/// Parses the size of a socket's buffer.
pub(super) fn buffer_size(text: &str) -> Result<usize, String> {
    let size = Some(text.parse::<ByteSize>()?.0).filter(|size| (64 << 10..=1 << 30).contains(size));
    size.map(|size| size as usize).ok_or("it must be from 64KiB to 1GiB".into())
}
