//! Which track groups hold the start of a prompt.
//!
//! The groups are asked each time. So every router gets the same answer, whichever of them sent a
//! conversation's last turn, and none remembers what a group has evicted.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use trackyard_cluster::Peer;
use trackyard_generation::{Generation, PrefixKey};

use crate::choice::PrefixLookup;

/// The time limit on a lookup. A lead answers on its network thread. One that is late counts as
/// holding nothing.
const ANSWER_LIMIT: Duration = Duration::from_millis(50);

async fn ask(lead: &Peer, keys: &Vec<PrefixKey>) -> trackyard_wire::Result<Vec<bool>> {
    let mut channel = lead.link.lookup().await?;
    channel.send(keys).await?;
    channel.expect().await
}

/// Asks each lead for the prompt's prefixes, and returns its [`PrefixLookup::head_start`].
pub(crate) async fn head_starts(leads: &[Arc<Peer>], generation: &Generation) -> Vec<f64> {
    let Some(lookup) = PrefixLookup::new(generation, leads.len()) else {
        return vec![0.0; leads.len()];
    };
    let head_start =
        async |lead: &Arc<Peer>| match tokio::time::timeout(ANSWER_LIMIT, ask(lead, &lookup.keys))
            .await
        {
            Ok(Ok(held)) => lookup.head_start(&held),
            _ => 0.0,
        };
    join_all(leads.iter().map(head_start)).await
}
