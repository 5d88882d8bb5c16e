//! The input to a choice of replicas: which tokens need which experts.

/// Reading an expert's weights takes about as long as running this many tokens through them.
pub const READ_COST_TOKENS: usize = 6;

/// The tokens that one expert must run in a step.
pub(crate) struct Demand {
    pub tokens: usize,
    /// The nodes that may run the expert. There is at least one.
    pub holders: Vec<usize>,
}

/// One pair of token and expert. A row's pairs stand together.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub row: usize,
    pub demand: usize,
}
