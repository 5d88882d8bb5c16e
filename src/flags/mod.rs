//! The command line. Every flag is also a `TRACKYARD_*` variable.
//!
//! `cli` lists the subcommands, and `help` says under which heading each flag is shown. The doc
//! comment of a flag is its help text: `-h` shows the first paragraph, and `--help` all of it.

mod access;
mod cli;
mod compress;
mod device;
mod drafting;
mod eval;
mod groups;
mod help;
mod joining;
mod named;
mod plan;
mod private;
mod roles;
mod sizes;
mod tools;

pub use self::cli::{Cli, Command, LogFormat};
pub use self::compress::Compress;
pub use self::device::DeviceName;
pub use self::named::split_pairs;
pub use self::plan::Plan;
pub use self::{access::*, eval::*, groups::*, joining::*, private::*, roles::*, tools::*};
