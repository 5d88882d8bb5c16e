//! A cluster without etcd: `serve --invite` coordinates it, and other machines `join` it.
//!
//! - `token.rs` is the line that an operator copies, and `roster.rs` what the first machine keeps.
//! - `coordinator.rs` admits machines and sends them the records. `writes.rs` limits what they write.
//! - `machine.rs` is the other end, which gets a certificate once and keeps it.

mod coordinator;
mod files;
mod machine;
mod roster;
mod token;
mod writes;

pub use self::coordinator::{Coordinator, Invitation};
pub use self::machine::{Joined, join};
pub use self::roster::{Machine, Roster};
pub use self::token::Token;
