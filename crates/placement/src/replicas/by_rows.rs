//! The choice that sends each row to as few nodes as hold all its experts.

use super::demand::{Demand, Pair};

/// A node that is ahead by this share of a node's work counts as holding one expert less.
const LEAD_PER_EXPERT: f64 = 0.25;

/// Returns few nodes that together hold all of a row's experts. They are chosen greedily, and then
/// those that later ones have made needless are dropped.
fn cover(holders: &[&[usize]], penalty: impl Fn(usize) -> f64) -> Vec<usize> {
    let (mut chosen, mut left) = (Vec::new(), holders.to_vec());
    loop {
        let worth =
            |node: usize| left.iter().filter(|h| h.contains(&node)).count() as f64 - penalty(node);
        let candidates = left.iter().copied().flatten().map(|&node| (node, worth(node)));
        let best = || candidates.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(node, _)| node);
        let Some(node) = left.iter().find(|h| h.len() == 1).map(|only| only[0]).or_else(best)
        else {
            break;
        };
        chosen.push(node);
        left.retain(|holders| !holders.contains(&node));
    }
    for index in (0..chosen.len()).rev() {
        let has_other = |h: &&[usize]| h.iter().any(|n| *n != chosen[index] && chosen.contains(n));
        if holders.iter().all(has_other) {
            chosen.remove(index);
        }
    }
    chosen
}

/// Returns the node for each pair.
pub(super) fn assign(pairs: &[Pair], demands: &[Demand], speeds: &[f64]) -> Vec<usize> {
    let lead = LEAD_PER_EXPERT * pairs.len() as f64 / speeds.iter().sum::<f64>();
    let (mut times, mut nodes) = (vec![0.0; speeds.len()], Vec::with_capacity(pairs.len()));
    for row in pairs.chunk_by(|a, b| a.row == b.row) {
        let holders: Vec<_> = row.iter().map(|pair| &demands[pair.demand].holders[..]).collect();
        let chosen = cover(&holders, |node| times[node] / lead);
        for holders in holders {
            let visited = holders.iter().copied().filter(|node| chosen.contains(node));
            let node =
                visited.min_by(|&a, &b| f64::total_cmp(&times[a], &times[b])).unwrap_or(holders[0]);
            times[node] += 1.0 / speeds[node];
            nodes.push(node);
        }
    }
    nodes
}
