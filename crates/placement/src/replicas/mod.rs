//! Which replica runs each expert in one step.

mod by_load;
mod by_rows;
mod demand;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub use self::demand::READ_COST_TOKENS;
pub(crate) use self::demand::{Demand, Pair};
use crate::{ShardId, ShardSet, WeightsId};

/// An expert node, as a track sees it.
#[derive(Clone, Debug)]
pub struct Holder {
    pub id: Arc<str>,
    pub speed: f64,
    pub draining: bool,
    pub held: ShardSet,
    /// The adapters of which the node has a part for every shard in `held`.
    pub adapters: BTreeSet<u32>,
}

/// The expert nodes that a track reaches, which are known by their index here.
#[derive(Default)]
pub struct Replicas {
    pub(crate) nodes: Vec<Holder>,
    holders: HashMap<ShardId, Vec<usize>>,
}

impl Replicas {
    pub fn new(nodes: Vec<Holder>) -> Self {
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (index, node) in nodes.iter().enumerate() {
            node.held.iter().for_each(|id| holders.entry(*id).or_default().push(index));
        }
        Self { nodes, holders }
    }

    pub(crate) fn holders(&self, shard: ShardId) -> &[usize] {
        self.holders.get(&shard).map_or(&[], Vec::as_slice)
    }

    /// Returns the nodes that have the shard, and the adapter's part of it if one is named.
    pub(crate) fn holders_of(&self, weights: WeightsId) -> impl Iterator<Item = usize> + Clone {
        let WeightsId { shard, adapter } = weights;
        let has =
            move |node: &usize| adapter.is_none_or(|id| self.nodes[*node].adapters.contains(&id));
        self.holders(shard).iter().copied().filter(has)
    }

    /// Returns whether the shard has copies, and none of them has the adapter's part.
    pub fn lacks_part(&self, weights: WeightsId) -> bool {
        !self.holders(weights.shard).is_empty() && self.holders_of(weights).next().is_none()
    }

    pub(crate) fn index_of(&self, id: &str) -> Option<usize> {
        self.nodes.iter().position(|node| *node.id == *id)
    }
}

/// The pairs that one node gets.
#[derive(Clone, Default)]
pub(crate) struct Share {
    /// The indices of the pairs, in order.
    pub pairs: Vec<usize>,
    pub rows: usize,
    /// The share's predicted time, in tokens on a median node.
    pub cost: f64,
}

fn shares(pairs: &[Pair], nodes: Vec<usize>, demands: usize, speeds: &[f64]) -> Vec<Share> {
    let (mut shares, mut readers) =
        (vec![Share::default(); speeds.len()], vec![Vec::new(); demands]);
    for (index, (pair, node)) in pairs.iter().zip(nodes).enumerate() {
        let (share, readers) = (&mut shares[node], &mut readers[pair.demand]);
        if !readers.contains(&node) {
            readers.push(node);
            share.cost += READ_COST_TOKENS as f64 / speeds[node];
        }
        share.rows +=
            usize::from(share.pairs.last().is_none_or(|&last| pairs[last].row != pair.row));
        share.pairs.push(index);
        share.cost += 1.0 / speeds[node];
    }
    shares
}

/// Returns each node's share, by whichever choice should be done sooner. All rows pass through the
/// track's one link, once for each node that they visit, and a visit takes as long as `visit_cost`
/// tokens.
pub(crate) fn choose(
    pairs: &[Pair],
    demands: &[Demand],
    speeds: &[f64],
    visit_cost: f64,
) -> Vec<Share> {
    let time = |shares: &[Share]| {
        let visits: usize = shares.iter().map(|share| share.rows).sum();
        shares.iter().map(|share| share.cost).fold(0.0, f64::max) + visit_cost * visits as f64
    };
    let by_load = shares(pairs, by_load::assign(pairs, demands, speeds), demands.len(), speeds);
    if visit_cost == 0.0 || demands.iter().all(|demand| demand.holders.len() == 1) {
        return by_load;
    }
    let by_rows = shares(pairs, by_rows::assign(pairs, demands, speeds), demands.len(), speeds);
    if time(&by_rows) < time(&by_load) { by_rows } else { by_load }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// Places rows that take 8 of 128 experts, each on two nodes. Returns their visits to nodes,
    /// and the balance of pairs.
    fn visits(rows: usize, nodes: usize, visit_cost: f64) -> (usize, f64) {
        let mut random = SmallRng::seed_from_u64(1);
        let mut some = |of, count| rand::seq::index::sample(&mut random, of, count).into_vec();
        let mut demands: Vec<_> =
            (0..128).map(|_| Demand { tokens: 0, holders: some(nodes, 2) }).collect();
        let row = |row| some(128, 8).into_iter().map(move |demand| Pair { row, demand });
        let pairs: Vec<_> = (0..rows).flat_map(row).collect();
        pairs.iter().for_each(|pair| demands[pair.demand].tokens += 1);
        let shares = choose(&pairs, &demands, &vec![1.0; nodes], visit_cost);
        for (node, share) in shares.iter().enumerate() {
            assert!(share.pairs.iter().all(|&p| demands[pairs[p].demand].holders.contains(&node)));
        }
        let counts = shares.iter().map(|share| share.pairs.len());
        assert_eq!(counts.clone().sum::<usize>(), pairs.len());
        let balance = (pairs.len() / nodes) as f64 / counts.max().unwrap() as f64;
        (shares.iter().map(|share| share.rows).sum(), balance)
    }

    #[test]
    fn on_a_slow_link_rows_visit_a_quarter_fewer_nodes_in_balance() {
        for nodes in [2, 3, 4, 8] {
            let ((by_load, _), (by_rows, balance)) =
                (visits(256, nodes, 0.0), visits(256, nodes, 8.0));
            assert!(
                4 * by_rows <= 3 * by_load && balance > 0.85,
                "{nodes}: {by_rows} of {by_load}, {balance}"
            );
        }
    }

    #[test]
    fn few_rows_on_a_fast_link_go_by_load() {
        assert_eq!([1, 16].map(|rows| visits(rows, 2, 0.5).0), [2, visits(16, 2, 0.0).0]);
    }
}
