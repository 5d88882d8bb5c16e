//! The command line. Every flag is also a `TRACKYARD_*` variable.
//!
//! `cli` lists the subcommands, and `help` says under which heading each flag is shown. The doc
//! comment of a flag is its help text: `-h` shows the first paragraph, and `--help` all of it.

mod cli;
mod eval;
mod groups;
mod help;
mod named;
mod private;
mod roles;
mod sizes;
mod tools;

pub use self::cli::{Cli, Command, LogFormat};
pub use self::named::{named, split_pairs};
pub use self::sizes::positive_size;
pub use self::{eval::*, groups::*, private::*, roles::*, tools::*};
