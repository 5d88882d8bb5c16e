//! A shard on its way to an expert node, from another one or from a node that has the checkpoint.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A request for one shard. A stream carries one request at a time.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub track: u16,
    pub layer: u16,
    pub expert: u16,
    /// With an adapter, the request is for that adapter's part of the shard instead.
    pub adapter: Option<u32>,
}

/// The answer is any `Bytes` and then `End`, or one `Refused`.
#[derive(Serialize, Deserialize)]
pub enum Piece {
    Bytes(Bytes),
    End,
    Refused(String),
}
