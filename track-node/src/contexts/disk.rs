//! `--prefix-dir`, as a source and a target of pages.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use prometheus::IntCounter;
use tokio::task::spawn_blocking;
use trackyard_generation::{PageName, PrefixKey};

use super::folder::Folder;
use super::store::{self, Class, Page, Place, Source, Target};

/// The number of files that one copy reads at a time.
const READS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub(super) struct Disk {
    pub folder: Arc<Folder>,
    pub class: Class,
    pub groups: usize,
    pub damaged_pages: IntCounter,
}

impl Disk {
    /// A damaged file is removed, so that its page can be stored again.
    fn read_page(&self, name: PageName) -> Option<Page> {
        let id = Some(self.class.id(name)).filter(|&id| self.folder.has(id))?;
        let page =
            self.folder.read(id).map(|(digest, bytes)| (digest, self.class.page(name, bytes)));
        let whole = page.and_then(|(digest, page)| (page.digest == digest).then_some(page));
        if whole.is_none() {
            self.damaged_pages.inc();
            self.folder.remove(id);
        }
        whole
    }
}

#[async_trait]
impl Source for Disk {
    fn place(&self) -> Place {
        Place::Disk
    }

    async fn held(&mut self, keys: &[PrefixKey]) -> Result<Vec<bool>> {
        Ok(store::held(self, keys, self.groups))
    }

    fn read(&mut self, names: Vec<PageName>) -> BoxStream<'_, Result<Option<Page>>> {
        let disk = &*self;
        let read = move |name| {
            let disk = disk.clone();
            async move { Ok(spawn_blocking(move || disk.read_page(name)).await?) }
        };
        stream::iter(names).map(read).buffered(READS_AT_ONCE).boxed()
    }
}

#[async_trait]
impl Target for Disk {
    fn has(&self, name: PageName) -> bool {
        self.folder.has(self.class.id(name))
    }

    async fn write(&self, mut pages: BoxStream<'_, Page>) -> Result<()> {
        while let Some(Page { name, digest, bytes }) = pages.next().await {
            let (folder, id) = (self.folder.clone(), self.class.id(name));
            spawn_blocking(move || folder.write(id, digest, &bytes)).await??;
        }
        Ok(())
    }

    async fn keep(&self, names: Vec<PageName>, outdated: Vec<PageName>) {
        let Self { folder, class, .. } = self.clone();
        let keep = move || {
            outdated.into_iter().for_each(|name| folder.remove(class.id(name)));
            folder.refresh(names.into_iter().rev().map(|name| class.id(name)));
        };
        // This fails only when the process ends.
        let _ = spawn_blocking(keep).await;
    }
}
