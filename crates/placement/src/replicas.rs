//! Which replica runs each expert in one step.

/// Reading an expert's weights takes about as long as running this many tokens through them.
const READ_COST_TOKENS: usize = 6;

pub struct Demand {
    pub tokens: usize,
    /// The nodes that hold the expert.
    pub holders: Vec<usize>,
}

/// Picks a node, out of `nodes`, for each demand, so that the busiest finishes early.
/// `None` for a demand without holders.
pub fn choose_replicas(demands: &[Demand], nodes: usize) -> Vec<Option<usize>> {
    let mut order: Vec<usize> = (0..demands.len()).collect();
    // Those without a choice go first, so that the others can even things out.
    order.sort_by_key(|&i| (demands[i].holders.len(), std::cmp::Reverse(demands[i].tokens)));
    let mut costs = vec![0; nodes];
    let mut chosen = vec![None; demands.len()];
    for index in order {
        let Demand { tokens, holders } = &demands[index];
        chosen[index] = holders.iter().copied().min_by_key(|&node| costs[node]);
        if let Some(node) = chosen[index] {
            costs[node] += READ_COST_TOKENS + tokens;
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(demands: &[(usize, &[usize])]) -> Vec<Option<usize>> {
        let demands =
            demands.iter().map(|&(tokens, holders)| Demand { tokens, holders: holders.into() });
        choose_replicas(&demands.collect::<Vec<_>>(), 2)
    }

    #[test]
    fn free_choices_make_up_for_forced_ones() {
        let chosen = choose(&[(1, &[0, 1]), (1, &[0]), (1, &[0, 1]), (1, &[0]), (1, &[])]);
        assert_eq!(chosen, [Some(1), Some(0), Some(1), Some(0), None]);
    }

    #[test]
    fn a_crowded_expert_gets_a_node_to_itself() {
        let chosen = choose(&[(10, &[0, 1]), (100, &[0, 1]), (10, &[0, 1])]);
        assert_eq!(chosen, [Some(1), Some(0), Some(1)]);
    }
}
