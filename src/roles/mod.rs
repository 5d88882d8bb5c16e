//! The commands that run nodes. Each turns its flags into the options of a role's crate.
//!
//! Each command makes one [`trackyard_privacy::Privacy`] from its flags, and passes it down.

mod expert;
mod invite;
mod join;
mod membership;
mod options;
mod process;
mod router;
mod serve;
mod track;

pub use self::expert::expert;
pub use self::join::join;
pub use self::router::router;
pub use self::serve::{serve, serve_until};
pub use self::track::track;
