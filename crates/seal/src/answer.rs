//! A track's reports to a proxy: one chunk each, all of one size, and numbered by their nonces.
//!
//! The last event of a generation is in a chunk like any other, so nobody else can end an answer.

use anyhow::{Context, Result};
use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use trackyard_generation::{Event, Failure};
use trackyard_wire::generation::Report;

use crate::failed;

/// The size of a chunk before sealing. It holds a token with all its alternatives, and any message
/// that is not quoting a grammar.
const PLAIN_BYTES: usize = 496;
pub const CHUNK_BYTES: usize = PLAIN_BYTES + 16;
/// The longest error message. This leaves room for the tags and the length before it.
const MESSAGE_BYTES: usize = PLAIN_BYTES - 8;

/// One answer's key and count of chunks. Nonces never repeat, since the key is a request's own, and
/// a track answers a request once.
struct Chunks {
    key: LessSafeKey,
    count: u128,
}

impl Chunks {
    fn new(key: [u8; 32]) -> Result<Self> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &key).ok().context("no cipher")?;
        Ok(Self { key: LessSafeKey::new(key), count: 0 })
    }

    fn next_nonce(&mut self) -> Nonce {
        let [_, _, _, _, nonce @ ..] = self.count.to_be_bytes();
        self.count += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// Seals a track's reports for one request.
pub struct AnswerWriter(Chunks);

impl AnswerWriter {
    pub(crate) fn new(key: [u8; 32]) -> Result<Self> {
        Chunks::new(key).map(Self)
    }

    pub fn seal(&mut self, mut report: Report) -> Result<Vec<u8>> {
        use Failure::*;
        if let Report::Event(Event::Failed(
            Invalid(text) | Overloaded(text) | Unavailable(text) | Internal(text)
            | Interrupted(text),
        )) = &mut report
        {
            text.truncate(text.floor_char_boundary(MESSAGE_BYTES));
        }
        let (mut chunk, nonce) = (vec![0; PLAIN_BYTES], self.0.next_nonce());
        postcard::to_slice(&report, &mut chunk)?;
        let sealed = self.0.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut chunk);
        sealed.ok().map(|()| chunk).context("no cipher")
    }
}

/// Opens the chunks of one answer, in order.
pub struct AnswerReader(Chunks);

impl AnswerReader {
    pub(crate) fn new(key: [u8; 32]) -> Result<Self> {
        Chunks::new(key).map(Self)
    }

    pub fn open(&mut self, chunk: &mut [u8]) -> Result<Report> {
        let (number, nonce) = (self.0.count, self.0.next_nonce());
        let plain = self.0.key.open_in_place(nonce, Aad::empty(), chunk).map_err(|_| {
            failed("answer", format!("chunk {number} was changed, moved or replayed"))
        })?;
        postcard::from_bytes(plain).map_err(|cause| failed("answer", cause))
    }
}
