//! The trait that separates a checkpoint from the form of its files.

use std::path::PathBuf;

use super::place::Place;
use super::text_folder::TextFolder;
use crate::files::{WeightsFile, WeightsFiles};
use crate::sources::TensorSource;
use crate::stored::StoredFormats;
use crate::{Error, Result};

/// What a container needs to open its tensors.
pub(crate) struct Opening<'a> {
    pub files: WeightsFiles,
    /// The config that the cluster serves.
    pub config: &'a str,
    pub formats: StoredFormats,
    /// The fingerprint that the files must have, unless something else vouches for them.
    pub fingerprint: Option<&'a str>,
}

/// A model's files, in a folder or on the hub. The methods that return a `Result` may read files
/// and ask the hub, so they must not run on the network thread.
pub(crate) trait Container: Send + Sync {
    fn place(&self) -> &Place;

    /// Returns the name by which any node finds these files again.
    fn source(&self) -> String;

    /// Returns the file that errors in the config are blamed on.
    fn config_path(&self) -> PathBuf;

    /// Returns the text of the model's `config.json`. It needs no weights.
    fn config(&self) -> Result<String>;

    /// Returns what tells this model from every other, given its [`Container::config`].
    fn pin(&self, config: &str) -> Result<String>;

    /// Returns the folder with the tokenizer and the chat template.
    fn text_files(&self, config: &str) -> Result<TextFolder>;

    /// Returns whether this machine has all the weights files.
    fn is_on_disk(&self) -> bool;

    /// Returns the names of the weights files in the place.
    fn file_names(&self) -> Result<Vec<String>>;

    /// Returns the length of a weights file, which may be on the hub.
    fn file_bytes(&self, file: &WeightsFile) -> Result<u64>;

    fn open(&self, opening: Opening) -> Result<Box<dyn TensorSource>>;
}

impl Opening<'_> {
    /// Refuses files that are not the pinned ones. It calls `found` only if there is a fingerprint.
    pub fn check_fingerprint(
        &self,
        source: &str,
        found: impl FnOnce() -> Result<String>,
    ) -> Result<()> {
        let Some(pin) = self.fingerprint else { return Ok(()) };
        let found = found()?;
        let cause = format!("this copy is {found}, but the cluster serves {pin}");
        (found == pin).then_some(()).ok_or_else(|| Error::model(source, cause))
    }
}
