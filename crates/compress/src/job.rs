//! Locks the output folder, and records what a stopped compression needs to resume.
//!
//! The folder does not load as a model for as long as it holds the job's file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use trackyard_model::{Compression, UNFINISHED_PREFIX, write_index, write_whole};

use crate::inputs::{Recipe, Source};

/// The contents of the job's file.
#[derive(Serialize, Deserialize)]
struct Record {
    /// A hash of the release, the model and the calibration's tokens.
    inputs: String,
    recipe: Recipe,
    widths: Vec<String>,
}

pub(crate) struct Job {
    folder: PathBuf,
    record: Record,
    _lock: File,
}

impl Job {
    pub fn open(folder: &Path, source: &Source, recipe: Recipe) -> Result<Self> {
        Self::claim(folder, source, recipe)
            .with_context(|| format!("cannot write to {}", folder.display()))
    }

    fn claim(folder: &Path, source: &Source, recipe: Recipe) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let lock = File::open(folder)?;
        lock.try_lock().context("another process is compressing into it")?;
        let inputs = (env!("CARGO_PKG_VERSION"), &source.checkpoint.pin, &source.calibration);
        let inputs = blake3::hash(&serde_json::to_vec(&inputs)?).to_string();
        let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
        let names = names.collect::<Result<Vec<_>>>()?;

        let mut job = Self {
            folder: folder.into(),
            record: Record { inputs, recipe, widths: Vec::new() },
            _lock: lock,
        };
        if !names.iter().any(|name| name == Compression::JOB_FILE) {
            let is_empty = names.iter().all(|name| name.starts_with('.') || name == "lost+found");
            ensure!(is_empty, "it is not empty, and holds no unfinished compression");
            return job.save().map(|()| job);
        }
        let found: Record = serde_json::from_slice(&fs::read(folder.join(Compression::JOB_FILE))?)
            .context(Compression::JOB_FILE)?;
        ensure!(
            (&found.inputs, found.recipe) == (&job.record.inputs, recipe),
            "it holds unfinished work with another model, text or flags; repeat those, or empty it"
        );
        tracing::info!("going on with the unfinished work in {}", folder.display());
        for name in names.iter().filter(|name| name.starts_with(UNFINISHED_PREFIX)) {
            fs::remove_file(folder.join(name))?;
        }
        job.record = found;
        Ok(job)
    }

    fn save(&self) -> Result<()> {
        Ok(write_whole(
            &self.folder.join(Compression::JOB_FILE),
            &serde_json::to_vec(&self.record)?,
        )?)
    }

    pub fn widths(&self) -> &[String] {
        &self.record.widths
    }

    pub fn set_widths(&mut self, widths: Vec<String>) -> Result<()> {
        self.record.widths = widths;
        self.save()
    }

    /// Writes the index, the text files and the config, and removes the job's file. Returns the
    /// total bytes of the weights `files`.
    pub fn finish(
        self,
        source: &Source,
        mut compression: Compression,
        files: &[String],
    ) -> Result<usize> {
        let folder = &self.folder;
        compression.digest =
            write_index(folder, files).context("remove this file, and run the command again")?;
        for (path, name) in &source.text_files {
            write_whole(
                &folder.join(name),
                &fs::read(path).with_context(|| path.display().to_string())?,
            )?;
        }
        write_whole(
            &folder.join("config.json"),
            compression.added_to(&source.checkpoint.config)?.as_bytes(),
        )?;
        // The other files' names must be on disk before the job's file is removed.
        File::open(folder)?.sync_all()?;
        fs::remove_file(folder.join(Compression::JOB_FILE))?;
        files.iter().map(|name| Ok(folder.join(name).metadata()?.len() as usize)).sum()
    }
}
