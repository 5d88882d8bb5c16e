//! The stream on which the leads of two track groups copy the pages of a prefix. It needs version 2.
//!
//! The side that wants pages sends `Probe` and `Ask`, and the other answers. That side is the one
//! that opened the stream, except from an `Offer` up to its `Copied`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use trackyard_generation::{PageName, PrefixKey};

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Asks which pages with these keys there are. Those of another `class` have other bits.
    Probe {
        class: [u8; 32],
        keys: Vec<PrefixKey>,
    },
    /// For each key, and then for each cache group, whether the page is there.
    Held(Vec<bool>),
    /// Asks for pages. Each is answered with `Missing`, or with `Page` and then its `Bytes`.
    Ask(Vec<PageName>),
    Missing,
    Page {
        digest: [u8; 32],
        length: u64,
    },
    Bytes(Bytes),
    /// Adds keys to the prefix that the other side is to hold a copy of. The copy at the end of a
    /// prompt or an answer `is_lasting`, and any other is outdated by the next. A sequence
    /// `is_leaving` if its track drains.
    Offer {
        keys: Vec<PrefixKey>,
        is_lasting: bool,
        is_leaving: bool,
    },
    /// The number of the offered pages that a sequence could skip, and whether any that had been
    /// copied were evicted since.
    Copied {
        pages: u32,
        has_lost_some: bool,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_in_version_2_are_fixed() {
        let key: PrefixKey = postcard::from_bytes(&[7; 32]).unwrap();
        for (message, expected) in [
            (
                Message::Probe { class: [9; 32], keys: vec![key] },
                [&[0][..], &[9; 32], &[1], &[7; 32]].concat(),
            ),
            (Message::Held(vec![true, false]), vec![1, 2, 1, 0]),
            (Message::Ask(vec![(300, key)]), [&[2, 1, 172, 2][..], &[7; 32]].concat()),
            (Message::Missing, vec![3]),
            (Message::Page { digest: [9; 32], length: 5 }, [&[4][..], &[9; 32], &[5]].concat()),
            (Message::Bytes(vec![8].into()), vec![5, 1, 8]),
            (
                Message::Offer { keys: Vec::new(), is_lasting: true, is_leaving: false },
                vec![6, 0, 1, 0],
            ),
            (Message::Copied { pages: 3, has_lost_some: false }, vec![7, 3, 0]),
        ] {
            assert_eq!(postcard::to_stdvec(&message).unwrap(), expected);
        }
    }
}
