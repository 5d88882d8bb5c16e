//! The types of a collective, which moves rows between devices without passing through the host.

/// What one rank of a track group tells the others, so that they can set up a collective.
pub struct Offer {
    /// The hardware's identity. Ranks on the same piece of hardware cannot form a collective.
    pub hardware: [u8; 16],
    /// The address at which the ranks meet. Only the leader's address is used.
    pub address: Vec<u8>,
}

/// One set of rows to send to another rank, or to receive from it.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// The index of the rows among the `parts` of [`crate::Collectives::transfer`].
    pub part: usize,
    pub rank: usize,
    pub sends: bool,
}
