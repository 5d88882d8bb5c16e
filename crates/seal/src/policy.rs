//! The policy file: the machines, releases, model and settings that requests may be trusted to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use hex::FromHex;
use serde::{Deserialize, Serialize};

use crate::{Digest, Settings, failed};

const VERSION: u32 = 1;

/// A policy file. Unknown fields are refused everywhere: one may be a check that this release would
/// not make.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    version: u32,
    pub keys: BTreeSet<AttestationKey>,
    pub releases: BTreeSet<Release>,
    pub model: ModelPolicy,
    pub limits: Limits,
}

/// A machine's attestation key, with the state in which the machine must have booted.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum AttestationKey {
    /// An uncompressed point of P-256, and the digest of the boot's registers.
    Tpm2 { public: Vec<u8>, boot: Digest },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub binary: Digest,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelPolicy {
    /// The weight format.
    pub weights: String,
    /// The digest of the file with the weight format, and the checksums of the weights and the
    /// adapters.
    pub checksums: Digest,
    /// The digests of the files that a proxy reads: the config, the tokenizer, the template and
    /// their settings.
    pub files: BTreeMap<String, Digest>,
    /// The pin of each adapter, by name.
    pub adapters: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// The longest that a node may keep its keys.
    pub key_seconds: Option<u64>,
    /// Whether tracks may propose draft tokens, which shows in the timing of tokens. The field's
    /// name is part of the file format.
    #[serde(rename = "guesses")]
    pub draft_tokens: bool,
}

impl fmt::Display for AttestationKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self::Tpm2 { public, boot } = self;
        write!(f, "tpm2:{}:{boot}", hex::encode(public))
    }
}

impl FromStr for AttestationKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (public, boot) = text.trim().strip_prefix("tpm2:")?.split_once(':')?;
            let public = <[u8; 65]>::from_hex(public).ok()?.into();
            Some(Self::Tpm2 { public, boot: Digest(FromHex::from_hex(boot).ok()?) })
        };
        parse().context("it is not a key as `trackyard attestation-key` prints one")
    }
}

impl TryFrom<String> for AttestationKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<AttestationKey> for String {
    fn from(key: AttestationKey) -> Self {
        key.to_string()
    }
}

impl Policy {
    pub fn new(
        keys: BTreeSet<AttestationKey>,
        releases: BTreeSet<Release>,
        model: ModelPolicy,
        limits: Limits,
    ) -> Self {
        Self { version: VERSION, keys, releases, model, limits }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot read the policy {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // Some editors start a file with a byte order mark.
        let text = text.trim_start_matches('\u{feff}');
        let Versioned { version } = serde_json::from_str(text)?;
        ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}");
        let policy: Self = serde_json::from_str(text)?;
        let is_inside = |name: &str| name.split('/').all(|part| !["", ".", ".."].contains(&part));
        if let Some(name) = policy.model.files.keys().find(|name| !is_inside(name)) {
            bail!("{name:?} is outside the model's folder");
        }
        Ok(policy)
    }

    /// Returns the digest of what the policy says, however its file was formatted.
    pub fn digest(&self) -> Digest {
        Digest::of(serde_json::to_vec(self).unwrap_or_default())
    }

    /// Checks a binary, a model and settings. A node checks its own at its start, and its peers
    /// check its claims.
    pub fn admits(&self, binary: Digest, model: Digest, settings: &Settings) -> Result<()> {
        let is_released = self.releases.contains(&Release { binary });
        ensure!(is_released, failed("binary", format!("{binary} is no release in the policy")));
        let cause = "its weights, their format or its adapters are not the policy's";
        ensure!(model == self.model.checksums, failed("weights", cause));
        let cause = "the policy allows no draft tokens; start tracks with --draft-tokens 0";
        ensure!(self.limits.draft_tokens || !settings.draft_tokens, failed("settings", cause));
        if let Some(most) = self.limits.key_seconds {
            let cause = format!(
                "the policy allows keys for {most} s, which must hold 1.25 × --retire-after \
                 and --drain-limit"
            );
            ensure!(settings.key_seconds.is_some_and(|it| it <= most), failed("settings", cause));
        }
        Ok(())
    }

    /// Checks a router's weight format, which would otherwise make all compute nodes fail their
    /// checks.
    pub fn check_format(&self, weights: &str) -> Result<()> {
        let cause =
            format!("they are served in {weights}, and the policy has {}", self.model.weights);
        ensure!(weights == self.model.weights, failed("weights", cause));
        Ok(())
    }

    pub fn check_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let is_listed = self.model.files.get(name) == Some(&Digest::of(bytes));
        ensure!(is_listed, failed("file", format!("{name} is not the policy's")));
        Ok(())
    }
}
