//! Bodies of requests and answers, charged to their client as they grow.

use std::io::{self, Write};

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use trackyard_service::{Charge, NoRoom};

use crate::error::{ApiError, no_room_for_answer};

/// Bytes, with the charge for their memory.
pub struct Buffer {
    pub bytes: Vec<u8>,
    pub charge: Charge,
}

impl Buffer {
    pub(crate) fn new(charge: Charge) -> Self {
        Self { bytes: Vec::new(), charge }
    }

    pub(crate) fn push(&mut self, more: &[u8]) -> Result<(), NoRoom> {
        let (length, capacity) = (self.bytes.len(), self.bytes.capacity());
        if length + more.len() > capacity {
            // Growing by an eighth, not by doubling, keeps the charge close to the content.
            let grown = (length + more.len()).max(capacity + capacity / 8 + 1024);
            self.charge.grow(grown - capacity)?;
            self.bytes.reserve_exact(grown - length);
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

struct Writer {
    buffer: Buffer,
    refusal: Option<NoRoom>,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.refusal = self.buffer.push(bytes).err();
        self.refusal.map_or(Ok(bytes.len()), |_| Err(io::ErrorKind::OutOfMemory.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns `value` as a JSON response, or the error that says why `charge` cannot grow by its size.
pub fn json_response(value: &impl Serialize, charge: Charge) -> Response {
    let mut writer = Writer { buffer: Buffer::new(charge), refusal: None };
    match (serde_json::to_writer(&mut writer, value), writer.refusal) {
        (Ok(()), _) => ([(CONTENT_TYPE, "application/json")], writer.buffer.bytes).into_response(),
        (_, Some(refusal)) => ApiError::from(no_room_for_answer(refusal)).into_response(),
        (Err(cause), None) => ApiError::internal(cause.to_string()).into_response(),
    }
}

/// A list whose items are made one at a time while it is written.
pub struct LazyList<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for LazyList<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
