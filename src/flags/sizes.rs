//! Parsers for flags that take a size in bytes, such as `8GiB`, or in tokens.

use std::ops::RangeInclusive;
use std::str::FromStr;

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

/// Returns a parser of token counts within a range. A `k` stands for 1,024, as in `32k`.
pub(super) fn tokens<T: FromStr>(
    range: RangeInclusive<u32>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |it| (it, 1024));
        let count = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
        let count = count.filter(|count| range.contains(count));
        count.and_then(|count| count.to_string().parse().ok()).ok_or_else(|| {
            format!("expected a count from {} to {}, such as 512 or 4k", range.start(), range.end())
        })
    }
}
