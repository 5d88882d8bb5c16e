//! The stream to another group's lead: that group as a source of pages, and the answers to it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use bytes::BytesMut;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use prometheus::IntCounter;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use trackyard_generation::{PageName, PrefixKey};
use trackyard_wire::Channel;
use trackyard_wire::pages::Message;

use super::store::{Class, Page, Place, Source};

/// A peer that is silent for this long within a copy is given up. It copies between its steps.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// A page travels in frames of this size, since a snapshot may be larger than any frame.
const FRAME_BYTES: usize = 256 << 10;
const OUT_OF_TURN: &str = "the peer spoke out of turn";

pub(super) struct PeerStream {
    pub channel: Channel<Message, Message>,
    pub class: Class,
    /// No page of this model is longer.
    pub most_page_bytes: u64,
    pub damaged_pages: IntCounter,
}

impl PeerStream {
    pub async fn send(&mut self, message: &Message) -> Result<()> {
        Ok(timeout(SILENCE_LIMIT, self.channel.send(message)).await?.map(drop)?)
    }

    /// Receives a message that the peer owes.
    pub async fn expect(&mut self) -> Result<Message> {
        Ok(timeout(SILENCE_LIMIT, self.channel.expect()).await??)
    }

    async fn receive_page(&mut self, name: PageName) -> Result<Option<Page>> {
        let (digest, length) = match self.expect().await? {
            Message::Missing => return Ok(None),
            Message::Page { digest, length } if length <= self.most_page_bytes => {
                (digest, length as usize)
            }
            _ => bail!(OUT_OF_TURN),
        };
        let mut bytes = BytesMut::with_capacity(length);
        while bytes.len() < length {
            let Message::Bytes(more) = self.expect().await? else { bail!(OUT_OF_TURN) };
            ensure!(!more.is_empty(), OUT_OF_TURN);
            bytes.extend_from_slice(&more);
        }
        let class = self.class;
        let page = spawn_blocking(move || class.page(name, bytes.into())).await?;
        self.damaged_pages.inc_by((page.digest != digest).into());
        Ok((page.digest == digest).then_some(page))
    }

    /// Says which pages any of the sources has, if the peer computes the same bits.
    pub async fn answer_probe(
        &mut self,
        class: Class,
        keys: &[PrefixKey],
        sources: &mut [Box<dyn Source>],
    ) -> Result<()> {
        let mut all = Vec::new();
        for source in sources.iter_mut().filter(|_| class == self.class) {
            let held = source.held(keys).await?;
            all.resize(held.len(), false);
            all.iter_mut().zip(held).for_each(|(all, held)| *all |= held);
        }
        self.send(&Message::Held(all)).await
    }

    pub async fn send_pages(
        &mut self,
        source: &mut dyn Source,
        names: Vec<PageName>,
    ) -> Result<()> {
        let mut pages = source.read(names);
        while let Some(page) = pages.try_next().await? {
            let Some(Page { digest, bytes, .. }) = page else {
                self.send(&Message::Missing).await?;
                continue;
            };
            self.send(&Message::Page { digest, length: bytes.len() as u64 }).await?;
            for frame in bytes.chunks(FRAME_BYTES) {
                self.send(&Message::Bytes(bytes.slice_ref(frame))).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Source for PeerStream {
    fn place(&self) -> Place {
        Place::Peer
    }

    async fn held(&mut self, keys: &[PrefixKey]) -> Result<Vec<bool>> {
        self.send(&Message::Probe { class: self.class.0, keys: keys.into() }).await?;
        let Message::Held(held) = self.expect().await? else { bail!(OUT_OF_TURN) };
        Ok(held)
    }

    fn read(&mut self, names: Vec<PageName>) -> BoxStream<'_, Result<Option<Page>>> {
        let asked = async move {
            self.send(&Message::Ask(names.clone())).await?;
            anyhow::Ok(stream::try_unfold(
                (self, names.into_iter()),
                |(peer, mut names)| async move {
                    let Some(name) = names.next() else { return Ok(None) };
                    anyhow::Ok(Some((peer.receive_page(name).await?, (peer, names))))
                },
            ))
        };
        stream::once(asked).try_flatten().boxed()
    }
}
