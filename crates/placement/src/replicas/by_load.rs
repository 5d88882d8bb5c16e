//! The choice that reads each expert on as few nodes as balance allows.

use std::cmp::Reverse;

use super::demand::{Demand, Pair, READ_COST_TOKENS};

/// Some of a demand's tokens, and the node that runs them.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Portion {
    demand: usize,
    node: usize,
    tokens: usize,
}

/// Returns the node for each pair.
pub(super) fn assign(pairs: &[Pair], demands: &[Demand], speeds: &[f64]) -> Vec<usize> {
    let mut nodes = vec![Vec::new(); demands.len()];
    for Portion { demand, node, tokens } in choose(demands, speeds) {
        nodes[demand].extend(std::iter::repeat_n(node, tokens));
    }
    pairs.iter().filter_map(|pair| nodes[pair.demand].pop()).collect()
}

/// Shares out the demands so that the busiest node finishes early.
fn choose(demands: &[Demand], speeds: &[f64]) -> Vec<Portion> {
    let mut order: Vec<usize> = (0..demands.len()).collect();
    // Demands without a choice go first, so that the others can even things out.
    order.sort_by_key(|&i| (demands[i].holders.len().min(2), Reverse(demands[i].tokens)));
    let (mut times, mut portions) = (vec![0.0; speeds.len()], Vec::new());
    for demand in order {
        let Demand { tokens, ref holders } = demands[demand];
        let end = |node: usize| times[node] + (READ_COST_TOKENS + tokens) as f64 / speeds[node];
        if let Some(&node) = holders.iter().min_by(|&&a, &&b| end(a).total_cmp(&end(b))) {
            times[node] = end(node);
            portions.push(Portion { demand, node, tokens });
        }
    }
    for _ in 0..2 * speeds.len() {
        if split(demands, speeds, &mut times, &mut portions).is_none() {
            break;
        }
    }
    portions
}

/// Gives tokens of a busy node to another replica, if that is worth a second read of the expert.
/// The busiest node that can give does, which may make room for one that is busier.
fn split(
    demands: &[Demand],
    speeds: &[f64],
    times: &mut [f64],
    portions: &mut Vec<Portion>,
) -> Option<()> {
    let crowded = portions.iter().enumerate().filter(|(_, p)| p.tokens > READ_COST_TOKENS);
    let offers = crowded.flat_map(|(index, portion)| {
        let (from, times) = (portion.node, &*times);
        demands[portion.demand].holders.iter().map(move |&to| {
            let lead = times[from] - times[to] - READ_COST_TOKENS as f64 / speeds[to];
            let even = lead / (1.0 / speeds[from] + 1.0 / speeds[to]);
            (times[from], (even as usize).min(portion.tokens), index, to)
        })
    });
    let offers = offers.filter(|&(_, tokens, ..)| tokens >= READ_COST_TOKENS);
    let (_, tokens, index, to) = offers.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
    let Portion { demand, node: from, .. } = portions[index];
    portions[index].tokens -= tokens;
    let unread = if portions[index].tokens == 0 { READ_COST_TOKENS } else { 0 };
    times[from] -= (tokens + unread) as f64 / speeds[from];
    times[to] += (tokens + READ_COST_TOKENS) as f64 / speeds[to];
    portions.push(Portion { demand, node: to, tokens });
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks how many tokens of each demand go to each of two nodes.
    fn check(demands: &[(usize, &[usize])], speeds: [f64; 2], expected: &[[usize; 2]]) {
        let demand =
            |&(tokens, holders): &(usize, &[usize])| Demand { tokens, holders: holders.into() };
        let mut tokens = vec![[0; 2]; demands.len()];
        for portion in choose(&demands.iter().map(demand).collect::<Vec<_>>(), &speeds) {
            tokens[portion.demand][portion.node] += portion.tokens;
        }
        assert_eq!(tokens, expected);
    }

    #[test]
    fn free_choices_make_up_for_forced_ones() {
        let demands: [(usize, &[usize]); 4] = [(1, &[0, 1]), (1, &[0]), (1, &[0, 1]), (1, &[0])];
        check(&demands, [1.0; 2], &[[0, 1], [1, 0], [0, 1], [1, 0]]);
    }

    #[test]
    fn a_crowded_expert_is_split_where_that_pays() {
        check(&[(100, &[0, 1]), (20, &[1])], [1.0; 2], &[[63, 37], [0, 20]]);
        check(&[(11, &[0, 1])], [1.0; 2], &[[11, 0]]);
    }

    #[test]
    fn a_faster_node_gets_more() {
        let each: (usize, &[usize]) = (1, &[0, 1]);
        check(&[each; 4], [1.0, 3.1], &[[0, 1], [0, 1], [0, 1], [1, 0]]);
    }
}
