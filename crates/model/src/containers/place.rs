//! The folder or the hub repository that holds a model's files.

use std::path::PathBuf;
use std::sync::Arc;

use crate::files::WeightsFile;
use crate::hub::{HubFile, Snapshot};

pub(crate) struct Place {
    /// A folder's absolute path, or the repository's snapshot in the hub's cache.
    pub folder: PathBuf,
    pub hub: Option<Arc<Snapshot>>,
}

impl Place {
    pub fn local(folder: PathBuf) -> Self {
        Self { folder, hub: None }
    }

    pub fn on_hub(snapshot: Snapshot) -> Self {
        Self { folder: snapshot.folder.clone(), hub: Some(Arc::new(snapshot)) }
    }

    /// Returns a weights file. `keeps_ranges` says whether what is fetched of it stays on disk.
    pub fn file(&self, name: &str, keeps_ranges: bool) -> WeightsFile {
        let on_hub = |snapshot| HubFile { snapshot, name: name.into(), keeps_ranges };
        WeightsFile::new(self.folder.join(name), self.hub.clone().map(on_hub))
    }
}
