//! A way from one device to another that does not pass through the host.

/// What a member tells the others, so that they can set one up.
pub struct Offer {
    /// Equal for members on one piece of hardware, which cannot have one.
    pub hardware: [u8; 16],
    /// Where to meet. That of the lead counts.
    pub address: Vec<u8>,
}

/// One set of rows, to or from another member.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub part: usize,
    pub rank: usize,
    pub sends: bool,
}
