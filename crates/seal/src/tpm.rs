//! The three commands of TPM 2.0 that a quote takes, so that no TPM library has to be installed.
//!
//! Names in capitals are those of the specification's part 2, whose integers are big-endian.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use bytes::Buf;
use serde::{Deserialize, Serialize};

use crate::{AttestationKey, Digest, failed};

const CC_CREATE_PRIMARY: u32 = 0x131;
const CC_QUOTE: u32 = 0x158;
const CC_FLUSH_CONTEXT: u32 = 0x165;
const RH_ENDORSEMENT: u32 = 0x4000_000b;
/// The statuses after which a command is sent again: RC_YIELDED, RC_TESTING and RC_RETRY.
const ASK_AGAIN: [u32; 3] = [0x908, 0x90a, 0x922];
const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(50);
const SOCKET_LIMIT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 4096;

/// One session, RS_PW, with the empty password.
const NO_PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
/// A TPMT_PUBLIC without its point. The key follows from this and the TPM's seed.
const TEMPLATE: [u8; 20] = [
    0, 0x23, 0, 0x0b, // ECC, SHA-256
    0, 0x05, 0x04, 0x72, // restricted signing, noDA, made in and fixed to this TPM
    0, 0, 0, 0x10, // no policy, no cipher
    0, 0x18, 0, 0x0b, // ECDSA with SHA-256
    0, 0x03, 0, 0x10, // P-256, no KDF
];
/// The SHA-256 of PCRs 0, 2, 4, 7, 8, 9 and 11: firmware, boot loader, Secure Boot, and the kernel
/// with its command line and initrd.
const BOOT_REGISTERS: [u8; 10] = [0, 0, 0, 1, 0, 0x0b, 3, 0b1001_0101, 0b0000_1011, 0];
/// GENERATED_VALUE and ST_ATTEST_QUOTE. A restricted key signs nothing else that starts so.
const QUOTE_START: [u8; 6] = [0xff, b'T', b'C', b'G', 0x80, 0x18];
/// A TPMS_CLOCK_INFO and the firmware's version.
const CLOCK_BYTES: usize = 25;

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn take<'a>(rest: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    rest.split_off(..count).context("it is cut short")
}

fn take_sized<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    let count = rest.try_get_u16()?;
    take(rest, count.into())
}

/// Reads two numbers of 32 bytes, which a TPM may send without their leading zeros.
fn take_pair(rest: &mut &[u8]) -> Result<Vec<u8>> {
    let mut pair = vec![0; 64];
    for half in pair.chunks_mut(32) {
        let number = take_sized(rest)?;
        let zeros = half.len().checked_sub(number.len()).context("a number is too long")?;
        half[zeros..].copy_from_slice(number);
    }
    Ok(pair)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Quote {
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    /// A TPMS_ATTEST.
    #[serde(with = "hex")]
    pub message: Vec<u8>,
    /// The ECDSA signature's r and s.
    #[serde(with = "hex")]
    pub signature: Vec<u8>,
}

impl Quote {
    /// Returns the signed data, and the key with the state in which its machine has booted.
    fn read(&self) -> Result<(&[u8], AttestationKey)> {
        let rest = &mut &self.message[..];
        ensure!(take(rest, QUOTE_START.len())? == QUOTE_START, "it is no quote");
        let (_signer, data, _) = (take_sized(rest)?, take_sized(rest)?, take(rest, CLOCK_BYTES)?);
        let is_whole = take(rest, BOOT_REGISTERS.len())? == BOOT_REGISTERS;
        ensure!(is_whole, "it lacks the SHA-256 registers of the boot");
        let boot = Digest(take_sized(rest)?.try_into()?);
        Ok((data, AttestationKey::Tpm2 { public: self.key.clone(), boot }))
    }

    /// Returns the data that a trusted machine has signed.
    pub fn verify(&self, trusted: &BTreeSet<AttestationKey>) -> Result<Vec<u8>> {
        let is_known =
            trusted.iter().any(|AttestationKey::Tpm2 { public, .. }| *public == self.key);
        ensure!(is_known, failed("key", "its attestation key is not in the policy"));
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &self.key)
            .verify(&self.message, &self.signature)
            .map_err(|_| failed("signature", "its TPM has not signed this quote"))?;
        let (data, key) = self.read().map_err(|cause| failed("format", cause))?;
        let cause = "its machine has booted other software than when its key was listed";
        ensure!(trusted.contains(&key), failed("boot", cause));
        Ok(data.into())
    }
}

trait Port: Read + Write {}
impl<T: Read + Write> Port for T {}

/// Sends a command, and returns the response without its header. A device takes and gives a message
/// in one call.
fn call(port: &mut dyn Port, code: u32, handle: u32, parameters: &[&[u8]]) -> Result<Vec<u8>> {
    let (tag, session) = match code {
        CC_FLUSH_CONTEXT => ([0x80, 1], &[][..]),
        _ => ([0x80, 2], &NO_PASSWORD[..]),
    };
    let body = [&code.to_be_bytes(), &handle.to_be_bytes(), session, &parameters.concat()].concat();
    let command = [&tag[..], &(6 + body.len() as u32).to_be_bytes(), &body].concat();
    for _ in 0..ATTEMPTS {
        port.write_all(&command)?;
        let mut buffer = [0; MAX_RESPONSE_BYTES];
        let count = port.read(&mut buffer)?;
        let mut response = &buffer[..count];
        let (_tag, size) = (response.try_get_u16()?, response.try_get_u32()?);
        ensure!(size as usize == count, "it sent {count} of {size} bytes");
        match response.try_get_u32()? {
            0 => return Ok(response.into()),
            status if ASK_AGAIN.contains(&status) => std::thread::sleep(PAUSE),
            status => bail!("it answered command {code:#x} with {status:#x} (see tpm2_rc_decode)"),
        }
    }
    bail!("it stays busy")
}

/// A device such as `/dev/tpmrm0`, or the Unix socket of swtpm.
#[derive(Clone)]
pub struct Tpm(pub PathBuf);

impl Tpm {
    fn open(&self) -> Result<Box<dyn Port>> {
        let kind = self.0.metadata()?.file_type();
        if kind.is_socket() {
            let socket = UnixStream::connect(&self.0)?;
            socket.set_read_timeout(Some(SOCKET_LIMIT))?;
            return Ok(Box::new(socket));
        }
        ensure!(kind.is_char_device(), "it is neither a device nor a socket");
        Ok(Box::new(OpenOptions::new().read(true).write(true).open(&self.0)?))
    }

    /// Has the TPM sign `data`, and blocks meanwhile. The key is made again each time, so that
    /// nothing stays in the TPM.
    pub(crate) fn quote(&self, data: Digest) -> Result<Quote> {
        let quote = || {
            let (port, public) = (&mut *self.open()?, sized(&[&TEMPLATE[..], &[0; 4]].concat()));
            let creation: [&[u8]; 3] = [&sized(&[0; 4]), &public, &[0; 6]];
            let created = &mut &call(port, CC_CREATE_PRIMARY, RH_ENDORSEMENT, &creation)?[..];
            let (handle, _size) = (created.try_get_u32()?, created.try_get_u32()?);
            let own_scheme = [0, 0x10];
            let quoted =
                call(port, CC_QUOTE, handle, &[&sized(&data.0), &own_scheme, &BOOT_REGISTERS]);
            call(port, CC_FLUSH_CONTEXT, handle, &[])?;

            let point = take_sized(created)?.strip_prefix(&TEMPLATE);
            let key = [vec![4], take_pair(&mut point.context("it made another key")?)?].concat();
            let quoted = &mut &quoted?[..];
            let (_size, message, _scheme) =
                (take(quoted, 4)?, take_sized(quoted)?, take(quoted, 4)?);
            anyhow::Ok(Quote { key, message: message.into(), signature: take_pair(quoted)? })
        };
        quote().with_context(|| format!("cannot get a quote from the TPM {}", self.0.display()))
    }

    /// Returns this machine's key, as a policy lists it.
    pub fn key(&self) -> Result<AttestationKey> {
        Ok(self.quote(Digest([0; 32]))?.read().context("cannot use the TPM's quote")?.1)
    }
}
