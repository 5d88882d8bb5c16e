//! What `--private` does to a process and to its nodes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use trackyard_cluster::NodeOptions;
use trackyard_model::Manifest;
use trackyard_privacy::Privacy;
use trackyard_seal::{Digest, Identity, Policy, Settings, Swap, Tpm};
use trackyard_service::{forbid_inspection, has_swap, lock_memory};
use trackyard_track_node::PrivateKeys;

use crate::flags::{Attestation, PrivateMode, Scheduling};

pub fn checksums_path(policy: &Path) -> PathBuf {
    policy.with_added_extension("checksums")
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The running binary. Its own path may lead to another file by now.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// Keeps this process's memory from debuggers and swap, and wipes what it frees.
pub fn harden() -> Result<Swap> {
    forbid_inspection().context("--private")?;
    let swap = match lock_memory() {
        Ok(()) => Swap::Locked,
        Err(_) if !has_swap() => Swap::Absent,
        Err(cause) => bail!(
            "--private cannot keep memory out of swap ({cause}): turn swap off, or give the \
                 node CAP_IPC_LOCK or `ulimit -l unlimited`"
        ),
    };
    trackyard_kernels::start_wiping();
    Ok(swap)
}

impl PrivateMode {
    /// This is the only place that makes a [`Privacy`] from flags.
    pub fn privacy(&self) -> Privacy {
        if self.private { Privacy::Private } else { Privacy::Plain }
    }

    fn policy_path(&self) -> Result<Option<&Path>> {
        match (self.private, &self.policy) {
            (true, None) => bail!("--private needs --policy"),
            (false, Some(_)) => bail!("--policy does nothing without --private"),
            (_, path) => Ok(path.as_deref()),
        }
    }

    /// Returns the policy's limit on the age of a node's keys, if it has one.
    pub fn key_seconds(&self) -> Result<Option<u64>> {
        Ok(self
            .policy_path()?
            .map(Policy::read)
            .transpose()?
            .and_then(|policy| policy.limits.key_seconds))
    }

    /// Reads the policy and hardens the process, which must not hold a secret yet. Without
    /// `--private`, it does nothing and returns `None`.
    pub fn enter(&self) -> Result<Option<(Policy, Swap)>> {
        let Some(policy) = self.policy_path()?.map(Policy::read).transpose()? else {
            return Ok(None);
        };
        Ok(Some((policy, harden()?)))
    }
}

/// The policy and the measurements with which each compute node of a private process is attested.
pub struct Attested {
    pub policy: Policy,
    pub manifest: Arc<Manifest>,
    tpm: Tpm,
    binary: Digest,
    checksums: Digest,
    settings: Settings,
}

impl Attestation {
    /// Enters private mode if the flags ask for it, and measures the binary and the checksums.
    ///
    /// `scheduling` is given if the process runs a track. `key_seconds` is the most that the
    /// process will run.
    pub fn enter(
        &self,
        scheduling: Option<&Scheduling>,
        key_seconds: Option<u64>,
    ) -> Result<Option<Attested>> {
        let Some(((policy, swap), path)) = self.mode.enter()?.zip(self.mode.policy_path()?) else {
            return Ok(None);
        };
        let keeps_prefixes = scheduling.and_then(|it| it.prefix_cache).is_some_and(|it| it.0 > 0);
        ensure!(!keeps_prefixes, "--private shares no cache, and so takes no --prefix-cache");
        let stores_prefixes = scheduling.is_some_and(|it| it.prefix_dir.is_some());
        ensure!(!stores_prefixes, "--private stores nothing, and so takes no --prefix-dir");
        let draft_tokens = scheduling.is_some_and(|it| it.draft_tokens > 0);
        let settings = Settings { swap, draft_tokens, key_seconds };
        let path = checksums_path(path);
        let checksums = read_file(&path)?;
        let manifest = Manifest::from_bytes(&checksums)
            .with_context(|| format!("{} is damaged, or of a later release", path.display()))?;
        Ok(Some(Attested {
            policy,
            manifest: manifest.into(),
            tpm: Tpm(self.tpm.tpm.clone()),
            binary: Digest::of(read_file(THIS_PROGRAM.as_ref())?),
            checksums: Digest::of(checksums),
            settings,
        }))
    }
}

/// Gives a private node attested keys of its own, and returns the mailbox and the manifest that a
/// track needs. Any other node keeps its options.
pub fn attest(
    attested: Option<&Attested>,
    options: &mut NodeOptions,
) -> Result<Option<PrivateKeys>> {
    let Some(Attested { policy, manifest, tpm, binary, checksums, settings }) = attested else {
        return Ok(None);
    };
    let made = Identity::new(
        policy.clone(),
        tpm.clone(),
        *binary,
        *checksums,
        settings.clone(),
        options.credentials.clone(),
    );
    let (identity, credentials) = made.context("this node cannot be attested")?;
    let private = PrivateKeys { mailbox: identity.mailbox.clone(), manifest: manifest.clone() };
    options.credentials = credentials;
    options.endpoint.attestor = Some(Arc::new(identity));
    Ok(Some(private))
}
