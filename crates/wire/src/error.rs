//! The errors of links and frames.

use crate::limits::MAX_FRAME_BYTES;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Tls(String),
    #[error("cannot listen on UDP {address}: {cause}")]
    Bind { address: std::net::SocketAddr, cause: std::io::Error },
    #[error("{0}")]
    Link(String),
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    Oversized(usize),
    #[error("the stream ended inside a frame, after {0} of its bytes")]
    Truncated(usize),
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("{0}")]
    Unattested(String),
}

impl Error {
    /// Makes an [`Error::Link`] with all of an error's sources, where libraries put the useful
    /// part.
    pub(crate) fn link(error: impl std::error::Error) -> Self {
        let mut message = error.to_string();
        for source in std::iter::successors(error.source(), |error| error.source()) {
            message = format!("{message}: {source}");
        }
        Self::Link(message)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::link(error)
    }
}
