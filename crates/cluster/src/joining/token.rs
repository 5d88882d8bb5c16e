//! The one line that lets a machine join.
//!
//! After its prefix, it is the URL-safe Base64 of the CA's fingerprint, the secret, the addresses
//! with commas between them, and the start of a BLAKE3 hash of all that.

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use trackyard_wire::joining::{Fingerprint, Secret};

/// The prefix has the format's version.
const PREFIX: &str = "trackyard1_";
const CHECK_BYTES: usize = 4;

/// It has no `Debug` or `Display`, so that it cannot reach a log by accident.
#[derive(Clone, PartialEq)]
pub struct Token {
    /// The coordinator's addresses and names, each with its port.
    pub addresses: Vec<String>,
    pub fingerprint: Fingerprint,
    pub secret: Secret,
}

impl Token {
    /// Returns whether a text is meant as a token of any version.
    pub fn is_meant(text: &str) -> bool {
        let version = text.trim().strip_prefix("trackyard").and_then(|rest| rest.split_once('_'));
        version.is_some_and(|(version, _)| version.parse::<u8>().is_ok())
    }

    pub fn reveal(&self) -> String {
        let addresses = self.addresses.join(",");
        let contents = [&self.fingerprint[..], &self.secret, addresses.as_bytes()].concat();
        let check = blake3::hash(&contents);
        let bytes = [&contents, &check.as_bytes()[..CHECK_BYTES]].concat();
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    /// White space is ignored, since mail and terminals break long lines. No error quotes the text.
    pub fn parse(text: &str) -> Result<Self> {
        let joined: String = text.split_whitespace().collect();
        let encoded = match joined.strip_prefix(PREFIX) {
            Some(encoded) => encoded,
            None if Self::is_meant(text) => {
                bail!("the token is from another version of Trackyard; install that version here")
            }
            None => bail!("a token starts with {PREFIX}, and this does not"),
        };
        let decode = || {
            let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
            let (contents, check) = bytes.split_last_chunk::<CHECK_BYTES>()?;
            let (&fingerprint, rest) = contents.split_first_chunk()?;
            let (&secret, addresses) = rest.split_first_chunk()?;
            let addresses = str::from_utf8(addresses).ok()?.split(',').map(String::from).collect();
            let is_whole = blake3::hash(contents).as_bytes().starts_with(check);
            is_whole.then_some(Self { addresses, fingerprint, secret })
        };
        decode().context("the token is cut short or mistyped; copy the whole line again")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = "trackyard1_AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQECAgICAgICAgICAgICAgICMTAuMC4wLjE6NzcwMCxbZmQwMDo6MV06NzcwMLx2W4c";

    #[test]
    fn version_1_keeps_its_form_and_survives_line_breaks() {
        let addresses = vec!["10.0.0.1:7700".into(), "[fd00::1]:7700".into()];
        let token = Token { addresses, fingerprint: [1; 32], secret: [2; 16] };
        assert_eq!(token.reveal(), STORED);
        let broken = format!(" {}\r\n  {}\n", &STORED[..60], &STORED[60..]);
        assert!(Token::parse(&broken).unwrap() == token);
    }

    #[test]
    fn any_cut_or_typo_is_refused() {
        for at in 0..STORED.len() {
            let typo = if &STORED[at..=at] == "x" { "y" } else { "x" };
            assert!(Token::parse(&STORED[..at]).is_err());
            assert!(Token::parse(&[&STORED[..at], typo, &STORED[at + 1..]].concat()).is_err());
        }
        let later = Token::parse(&STORED.replacen('1', "2", 1)).err().unwrap();
        assert!(later.to_string().contains("another version"));
    }
}
