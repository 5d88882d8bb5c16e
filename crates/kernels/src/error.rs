//! The crate's error type, and the checks of shapes and indices that produce it.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{operation}: expected {what} {expected}, got {got}")]
    Shape { operation: &'static str, what: &'static str, expected: usize, got: usize },
    #[error("{operation}: {what} {index} is outside 0..{len}")]
    Index { operation: &'static str, what: &'static str, index: usize, len: usize },
    #[error("expert {0} is not held")]
    Absent(usize),
    #[error("{0}")]
    Encoding(String),
    #[error("it holds a value that is infinite, not a number, or too large for {0}")]
    NonFinite(&'static str),
    #[error("cannot allocate {bytes} bytes of memory: {cause}")]
    Memory { bytes: usize, cause: std::io::Error },
    #[error("cannot export an expert: {0}")]
    Export(std::io::Error),
    #[error("{0}")]
    Device(String),
    /// The device computes nothing more, so its process must start again.
    #[error("the GPU has failed: {0}")]
    Lost(String),
}

pub(crate) fn check_shape(
    operation: &'static str,
    what: &'static str,
    expected: usize,
    got: usize,
) -> Result<()> {
    if expected == got { Ok(()) } else { Err(Error::Shape { operation, what, expected, got }) }
}

pub(crate) fn check_index(
    operation: &'static str,
    what: &'static str,
    index: usize,
    len: usize,
) -> Result<()> {
    if index < len { Ok(()) } else { Err(Error::Index { operation, what, index, len }) }
}

/// Returns how many rows of `width` the values make, or an error if some are left over.
pub(crate) fn count_rows(values: &[f32], width: usize) -> Result<usize> {
    let count = values.len().checked_div(width).unwrap_or(0);
    check_shape("upload_rows", "values", count * width, values.len()).map(|()| count)
}
