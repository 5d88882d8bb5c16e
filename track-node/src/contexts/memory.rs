//! The engine's own prefix cache, as a source and a target of pages.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use trackyard_engine::{CacheSizes, PrefixIndex};
use trackyard_generation::{PageName, PrefixKey};

use super::store::{self, Class, Page, Place, Source, Target};
use crate::compute::Work;

/// The most KiB that wait to leave the engine, and the most that wait to enter it. The engine copies
/// only between steps, so this is also the most that it copies for each step.
const WAITING_KIB: u32 = 256 << 10;
/// One copy takes only this much of what may leave, so that a slow one does not starve the others.
const OWN_WAITING_KIB: u32 = WAITING_KIB / 4;
/// The most pages that one copy has waiting.
const WAITING_PAGES: usize = 2048;
const SETTLE_LIMIT: Duration = Duration::from_secs(2);
const ENGINE_IS_GONE: &str = "the engine has stopped";

/// What all copies share of the engine.
pub(super) struct EngineCache {
    pub index: PrefixIndex,
    pub sizes: CacheSizes,
    work: mpsc::UnboundedSender<Work>,
    leaving: Semaphore,
    entering: Semaphore,
}

impl EngineCache {
    pub fn new(index: PrefixIndex, sizes: CacheSizes, work: mpsc::UnboundedSender<Work>) -> Self {
        let [leaving, entering] = [(); 2].map(|()| Semaphore::new(WAITING_KIB as usize));
        Self { index, sizes, work, leaving, entering }
    }

    /// Waits for the end of the current step, whose pages are named after its tokens are sent.
    pub async fn settle(&self) {
        // A step that is stuck must not hold up a drain.
        let _ = timeout(SETTLE_LIMIT, self.ask(Work::Settle)).await;
    }

    async fn ask<T>(&self, work: impl FnOnce(oneshot::Sender<T>) -> Work) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        self.work.send(work(sender)).ok().context(ENGINE_IS_GONE)?;
        answer.await.context(ENGINE_IS_GONE)
    }
}

/// Returns the permits that a page takes. One that is larger than a copy's share takes all of it.
fn permits(page_bytes: u64) -> u32 {
    page_bytes.div_ceil(1 << 10).min(OWN_WAITING_KIB.into()) as u32
}

#[derive(Clone)]
pub(super) struct Memory {
    pub cache: Arc<EngineCache>,
    pub class: Class,
}

#[async_trait]
impl Source for Memory {
    fn place(&self) -> Place {
        Place::Memory
    }

    async fn held(&mut self, keys: &[PrefixKey]) -> Result<Vec<bool>> {
        Ok(store::held(self, keys, self.cache.sizes.demand.group_count()))
    }

    fn read(&mut self, names: Vec<PageName>) -> BoxStream<'_, Result<Option<Page>>> {
        let (cache, class) = (&*self.cache, self.class);
        let own = Arc::new(Semaphore::new(OWN_WAITING_KIB as usize));
        let export = move |name: PageName| {
            let (own, permits) = (own.clone(), permits(cache.sizes.group_page_bytes(name.0)));
            async move {
                let room = (
                    own.acquire_many_owned(permits).await?,
                    cache.leaving.acquire_many(permits).await?,
                );
                anyhow::Ok((name, cache.ask(|answer| Work::Export(name, answer)).await?, room))
            }
        };
        let exported = stream::iter(names).map(export).buffered(WAITING_PAGES);
        let pages = exported.and_then(move |(name, bytes, room)| async move {
            let page = spawn_blocking(move || bytes.map(|bytes| class.page(name, bytes))).await;
            drop(room);
            Ok(page?)
        });
        pages.boxed()
    }
}

#[async_trait]
impl Target for Memory {
    fn has(&self, name: PageName) -> bool {
        self.cache.index.has(name)
    }

    async fn write(&self, pages: BoxStream<'_, Page>) -> Result<()> {
        let cache = &*self.cache;
        let admitted = pages.then(|page| async {
            Ok((cache.entering.acquire_many(permits(page.bytes.len() as u64)).await?, page))
        });
        let import = |(room, Page { name, bytes, .. })| async move {
            let imported = cache.ask(|answer| Work::Import(name, bytes, answer)).await;
            drop::<SemaphorePermit>(room);
            imported
        };
        admitted.try_for_each_concurrent(WAITING_PAGES, import).await
    }

    async fn keep(&self, names: Vec<PageName>, outdated: Vec<PageName>) {
        // An engine that has stopped keeps nothing.
        let _ = self.cache.work.send(Work::Keep { names, outdated });
    }
}
