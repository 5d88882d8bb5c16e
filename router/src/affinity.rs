//! Which track groups hold the start of a prompt.
//!
//! The groups are asked each time. So every router gets the same answer, whichever of them sent a
//! conversation's last turn, and none remembers what a group has evicted.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use trackyard_cluster::Peer;
use trackyard_generation::{Generation, PrefixKey, STEP_TOKENS};
use trackyard_wire::generation::MAX_ASKED_KEYS;

/// The time limit on a lookup. A lead answers on its network thread. One that is late counts as
/// holding nothing.
const ANSWER_LIMIT: Duration = Duration::from_millis(50);
/// The shortest prompt that is looked up. Fewer tokens are computed sooner than they are asked for.
const LEAST_TOKENS: usize = 64;

async fn ask(lead: &Peer, keys: &Vec<PrefixKey>) -> trackyard_wire::Result<Vec<bool>> {
    let mut channel = lead.link.lookup().await?;
    channel.send(keys).await?;
    channel.expect().await
}

/// Returns each lead's head start: how many more sequences than another it may have and still be
/// the better choice. That grows ever more slowly with the prefix, or a long system prompt would
/// crowd one group.
pub(crate) async fn head_starts(leads: &[Arc<Peer>], generation: &Generation) -> Vec<f64> {
    let Generation { prompt, tiles, cache_scope, score_prompt, .. } = generation;
    if leads.len() < 2 || prompt.len() < LEAST_TOKENS || *score_prompt {
        return vec![0.0; leads.len()];
    }
    let stride = (prompt.len() / STEP_TOKENS).div_ceil(MAX_ASKED_KEYS);
    let keys = cache_scope.chain(prompt, 0, tiles).skip(stride - 1).step_by(stride).collect();
    let head_start = async |lead: &Arc<Peer>| {
        let Ok(Ok(held)) = tokio::time::timeout(ANSWER_LIMIT, ask(lead, &keys)).await else {
            return 0.0;
        };
        let strides = held.iter().rposition(|&is_held| is_held).map_or(0, |last| last + 1);
        ((strides * stride * STEP_TOKENS / LEAST_TOKENS) as f64).sqrt()
    };
    join_all(leads.iter().map(head_start)).await
}
