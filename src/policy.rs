//! `trackyard policy` and `trackyard attestation-key`: prepare a private cluster.

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::path::{PathBuf, absolute};
use std::sync::Arc;

use anyhow::{Result, ensure};
use trackyard_api::ModelNames;
use trackyard_model::{Adapter, Checkpoint, Manifest, write_whole};
use trackyard_router::check_adapter_name;
use trackyard_seal::{Digest, Limits, ModelPolicy, Policy, Release, Tpm};

use crate::flags;
use crate::front_end::text_files;
use crate::private::{THIS_PROGRAM, checksums_path, read_file};

pub fn print_key(flags: flags::TpmPath) -> Result<()> {
    Ok(writeln!(stdout(), "{}", Tpm(flags.tpm).key()?)?)
}

pub async fn write(flags: flags::Policy) -> Result<()> {
    let out = absolute(&flags.out)?;
    let checksums_out = absolute(checksums_path(&flags.out))?;
    // Another policy would lock out every node and proxy that has this one.
    ensure!(!out.exists(), "{} exists already; nothing was written", flags.out.display());
    let binaries = if flags.binary.is_empty() { vec![THIS_PROGRAM.into()] } else { flags.binary };
    let release = |path: &PathBuf| Ok(Release { binary: Digest::of(read_file(path)?) });
    let releases = binaries.iter().map(release).collect::<Result<_>>()?;

    let checkpoint =
        Checkpoint::find(&flags.model, flags.revision.as_deref(), flags.weights).await?;
    let spec = Arc::new(checkpoint.spec.clone());
    let mut adapters = Vec::new();
    let mut pins = BTreeMap::new();
    for (name, path) in flags::split_pairs(&flags.adapter, ',') {
        check_adapter_name(&name, &ModelNames::new(&[], &flags.model))?;
        let adapter = Adapter::find(&path, &checkpoint.source, spec.clone()).await?;
        ensure!(
            pins.insert(name.clone(), adapter.pin.clone()).is_none(),
            "--adapter has {name} twice"
        );
        adapters.push(adapter);
    }
    let files = text_files(&checkpoint, &checkpoint.text_files().await?)?;
    let files = files.into_iter().map(|(name, bytes)| (name, Digest::of(bytes))).collect();
    tracing::info!("reading all of {}", checkpoint.source);
    let checksums = Manifest::of(&checkpoint, adapters).await?.to_bytes();

    let weights = checkpoint.spec.weights.name().into();
    let model = ModelPolicy { weights, checksums: Digest::of(&checksums), files, adapters: pins };
    let limits =
        Limits { key_seconds: flags.key_seconds.map(Into::into), draft_tokens: !flags.no_drafts };
    let policy = Policy::new(flags.key.into_iter().collect(), releases, model, limits);
    write_whole(&checksums_out, &checksums)?;
    write_whole(&out, (serde_json::to_string_pretty(&policy)? + "\n").as_bytes())?;
    eprintln!("wrote {}, and beside it the checksums that compute nodes need", flags.out.display());
    Ok(())
}
