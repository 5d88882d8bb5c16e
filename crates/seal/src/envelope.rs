//! A generation on its way from a proxy to one track, which opens it once.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::hpke::DH_KEM_X25519_HKDF_SHA256_CHACHA20_POLY1305 as SUITE;
use rustls::crypto::hpke::{EncapsulatedSecret, Hpke, HpkePrivateKey, HpkePublicKey};
use serde::{Deserialize, Serialize};
use trackyard_generation::Generation;
use trackyard_wire::MAX_FRAME_BYTES;

use crate::{AnswerReader, AnswerWriter, Claims, failed};

const VERSION: u8 = 1;
const INFO: &[u8] = b"trackyard request 1";
/// The largest envelope that fits a frame.
pub const MAX_ENVELOPE_BYTES: usize = MAX_FRAME_BYTES - 16;
/// The smallest padded size, which holds a prompt of about a thousand tokens.
const LEAST_BYTES: usize = 4096;
/// How long an envelope can be opened. This lets images through a slow uplink.
const LIFETIME: Duration = Duration::from_secs(300);
/// The most opened envelopes that a track remembers. This allows thousands of requests a second.
const MAX_REMEMBERED: usize = 1 << 20;

/// What an envelope holds, in postcard. The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
struct Contents<G> {
    /// When the envelope expires, in milliseconds of the track's clock.
    expiry: u64,
    answer_key: [u8; 32],
    generation: G,
}

/// Rounds a size up to one of four sizes in each doubling.
fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(LEAST_BYTES))
}

/// A track, as a sender knows it.
#[derive(Clone)]
pub struct Recipient {
    pub(crate) key: Vec<u8>,
    /// A reading of the track's clock in milliseconds, and the moment of our clock at which it
    /// held.
    pub(crate) clock: (u64, Instant),
}

impl Recipient {
    /// Returns the recipient of claims that have just been verified.
    pub fn of(claims: Claims) -> Self {
        Self { key: claims.hpke_key, clock: (claims.age_ms, Instant::now()) }
    }

    /// Returns the time since the track's claims were verified.
    pub fn age(&self) -> Duration {
        self.clock.1.elapsed()
    }

    pub fn seal(&self, generation: &Generation) -> Result<(Vec<u8>, AnswerReader)> {
        let expiry = self.clock.0.saturating_add((self.age() + LIFETIME).as_millis() as u64);
        let answer_key = rand::random();
        let contents = Contents { expiry, answer_key, generation };
        let mut plain = postcard::to_stdvec(&contents)?;
        plain.resize(padded(plain.len()), 0);
        Ok((self.seal_bytes(&plain)?, AnswerReader::new(answer_key)?))
    }

    /// Seals any bytes. This is public for fuzzing.
    #[doc(hidden)]
    pub fn seal_bytes(&self, plain: &[u8]) -> Result<Vec<u8>> {
        let (secret, sealed) = SUITE.seal(INFO, &[], plain, &HpkePublicKey(self.key.clone()))?;
        let envelope = [&[VERSION][..], &secret.0, &sealed].concat();
        let (bytes, most) = (envelope.len(), MAX_ENVELOPE_BYTES);
        ensure!(bytes <= most, "sealed, the request has {bytes} bytes, and the limit is {most}");
        Ok(envelope)
    }
}

/// A track's key. It is made at the start, and is never anywhere but in memory.
pub struct Mailbox {
    keys: (HpkePublicKey, HpkePrivateKey),
    start: Instant,
    /// The expiry and the encapsulated secret of each envelope that has been opened, until it
    /// expires.
    opened: Mutex<BTreeSet<(u64, [u8; 32])>>,
}

impl Mailbox {
    pub fn new() -> Result<Self> {
        let (keys, start) = (SUITE.generate_key_pair()?, Instant::now());
        Ok(Self { keys, start, opened: Mutex::default() })
    }

    pub(crate) fn age_ms(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    pub fn recipient(&self) -> Recipient {
        Recipient { key: self.keys.0.0.clone(), clock: (0, self.start) }
    }

    fn unseal(&self, envelope: &[u8]) -> Result<([u8; 32], Contents<Generation>)> {
        let rest = envelope.strip_prefix(&[VERSION]).context("its version is unknown")?;
        let (secret, sealed) = rest.split_first_chunk().context("it is cut short")?;
        let plain = SUITE.open(&EncapsulatedSecret(secret.into()), INFO, &[], sealed, &self.keys.1);
        let plain = plain.ok().context("it was changed or cut, or is for another track")?;
        Ok((*secret, postcard::from_bytes(&plain).ok().context("it holds no request")?))
    }

    pub(crate) fn open_at(
        &self,
        envelope: &[u8],
        age_ms: impl Fn() -> u64,
    ) -> Result<(Generation, AnswerWriter)> {
        let (secret, Contents { expiry, answer_key, generation }) =
            self.unseal(envelope).map_err(|cause| failed("envelope", cause))?;
        // The clock is read under the lock, or an envelope could be forgotten that another thread
        // finds alive.
        let mut opened = self.opened.lock();
        let now = age_ms();
        let is_alive = (now..now + 2 * LIFETIME.as_millis() as u64).contains(&expiry);
        ensure!(is_alive, failed("replay", "the request has expired"));
        *opened = opened.split_off(&(now, [0; 32]));
        ensure!(opened.len() < MAX_REMEMBERED, failed("replay", "the track remembers too many"));
        ensure!(opened.insert((expiry, secret)), failed("replay", "the request has been seen"));
        Ok((generation, AnswerWriter::new(answer_key)?))
    }

    /// Opens an envelope, once. No error says anything of what is inside.
    pub fn open(&self, envelope: &[u8]) -> Result<(Generation, AnswerWriter)> {
        self.open_at(envelope, || self.age_ms())
    }
}
