//! Fuzzes the loading of the tests' GGUF files with another header.

use std::fs;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use tokio::runtime::{Builder, Runtime};
use trackyard_model::{Checkpoint, Fetch};

use crate::Target;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/gguf");
/// The most bytes of a header after its last tensor's name: the rest of that entry, and padding.
const TAIL_BYTES: usize = 96;

struct Original {
    header: Vec<u8>,
    data: Vec<u8>,
}

impl Original {
    fn of(mut header: Vec<u8>) -> Result<Self> {
        let is_suffix = |bytes: &[u8]| bytes == b".weight" || bytes.starts_with(b".bias");
        let last_name =
            header.windows(".weight".len()).rposition(is_suffix).context("no tensor")?;
        let data = header.split_off(header.len().min(last_name + TAIL_BYTES));
        Ok(Self { header, data })
    }
}

/// The target for GGUF files. An input is the number of a file, and a header for its tensors.
pub(crate) struct GgufFiles {
    originals: Vec<Original>,
    file: NamedTempFile,
    runtime: Runtime,
}

impl GgufFiles {
    pub fn new() -> Result<Self> {
        let paths = fs::read_dir(FIXTURES)?.map(|it| Ok(it?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|it| it == "gguf"));
        paths.sort();
        let originals = paths.iter().map(|path| Original::of(fs::read(path)?));
        Ok(Self {
            originals: originals.collect::<Result<_>>()?,
            file: NamedTempFile::new()?,
            runtime: Builder::new_current_thread().build()?,
        })
    }
}

impl Target for GgufFiles {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let seed = |(it, number): (&Original, u8)| [&[number], &it.header[..]].concat();
        Ok(self.originals.iter().zip(0..).map(seed).collect())
    }

    fn feed(&self, input: &[u8]) -> Result<()> {
        let (&number, header) = input.split_first().context("no number")?;
        let original = self.originals.get(usize::from(number)).context("no such file")?;
        fs::write(&self.file, [header, &original.data].concat())?;
        let (model, text) = self.runtime.block_on(async {
            let found = Checkpoint::find(&self.file.path().to_string_lossy(), None, None).await?;
            std::hint::black_box(found.spec.bytes_per_token());
            // Tracks load the weights whether or not a router could make the tokenizer.
            let text = found.text_files().await;
            let model = found.weights(Fetch::WholeFiles).await?;
            anyhow::Ok((model, text))
        })?;
        for (slice, _) in model.spec.slices() {
            let tensor = model.read_weights(&[slice])?.remove(0);
            assert_eq!((tensor.rows(), tensor.columns()), (slice.outputs(), slice.inputs()));
        }
        Ok(text.map(drop)?)
    }
}
