//! Answers another lead, which fetches pages or offers a copy of a running sequence.

use anyhow::{Result, bail, ensure};
use trackyard_generation::{PREFIX_BLOCK_TOKENS, PageName};
use trackyard_wire::pages::Message;

use super::copy::Prefix;
use super::peer::PeerStream;
use super::places::Places;
use super::replica::{Budget, Replica, Update};
use super::store::{Class, Source, Target};

/// Copies of sequences that stay on their own tracks take at most this part of the prefix cache.
const COPIES_PART: usize = 2;
/// The most pages in a prefix, which is as many as the longest context of any model has.
const MAX_PAGES: usize = 1 << 20;

/// Answers a `Probe` or an `Ask`, and returns any other message.
pub(super) async fn answer(
    places: &Places,
    peer: &mut PeerStream,
    message: Message,
) -> Result<Option<Message>> {
    let (mut memory, mut disk) = (places.memory(), places.disk());
    match message {
        Message::Probe { class, keys } => {
            ensure!(keys.len() <= MAX_PAGES, "the peer asks about {} pages", keys.len());
            let mut sources: Vec<Box<dyn Source>> = vec![Box::new(memory)];
            sources.extend(disk.map(|disk| Box::new(disk) as _));
            peer.answer_probe(Class(class), &keys, &mut sources).await?;
        }
        Message::Ask(names) => {
            let is_in_memory: Vec<(PageName, bool)> =
                names.into_iter().map(|it| (it, memory.has(it))).collect();
            for run in is_in_memory.chunk_by(|a, b| a.1 == b.1) {
                let source: &mut dyn Source = match &mut disk {
                    Some(disk) if !run[0].1 => disk,
                    _ => &mut memory,
                };
                peer.send_pages(source, run.iter().map(|it| it.0).collect()).await?;
            }
        }
        other => return Ok(Some(other)),
    }
    Ok(None)
}

/// Serves a stream until the peer drops it. Copies that it offers count towards `budget`.
pub(super) async fn serve(places: &Places, budget: Budget, mut peer: PeerStream) -> Result<()> {
    let (mut replica, mut offered) = (Replica::new(budget), Vec::new());
    while let Some(message) = peer.channel.receive().await? {
        let Some(message) = answer(places, &mut peer, message).await? else { continue };
        let Message::Offer { keys, is_lasting, is_leaving } = message else {
            bail!("the peer spoke out of turn")
        };
        replica.part = if is_leaving { 1 } else { COPIES_PART };
        offered.extend(keys);
        ensure!(offered.len() <= MAX_PAGES, "the peer offers {} pages", offered.len());
        let prefix = Prefix { demand: &places.cache.sizes.demand, keys: &offered };
        let Update { before, after, has_lost_some } =
            replica.update(prefix, is_lasting, &mut peer, &places.memory()).await?;
        let gained = after.shared_pages.saturating_sub(before.shared_pages);
        places.metrics.copied_tokens.inc_by((gained * PREFIX_BLOCK_TOKENS) as u64);
        peer.send(&Message::Copied { pages: after.pages as u32, has_lost_some }).await?;
    }
    Ok(())
}
