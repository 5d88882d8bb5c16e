//! `trackyard machines`: lists and removes the machines that have joined, and replaces the token.

use std::io::{Write, stdout};

use anyhow::Result;
use trackyard_cluster::Roster;

use crate::client::printable;
use crate::flags::Machines;
use crate::table::table;

const REPLACED: &str =
    "The token is replaced. `serve --invite` writes the new one now, or at its next start.";

pub fn run(flags: Machines) -> Result<()> {
    let folder = flags.state.folder()?;
    let text = if let Some(named) = &flags.remove {
        let removed = Roster::change(&folder, |roster| roster.remove(named))?;
        format!("{} is removed. {REPLACED}", removed.name)
    } else if flags.new_token {
        Roster::change(&folder, |roster| {
            roster.replace_token();
            Ok(REPLACED.into())
        })?
    } else {
        let roster = Roster::read(&folder)?;
        let rows = roster.machines().map(|(id, machine)| {
            let state = if machine.is_removed { "removed" } else { "admitted" };
            [machine.name.clone(), id.into(), machine.address.to_string(), state.into()]
        });
        table(["MACHINE", "ID", "JOINED FROM", "STATE"], rows)
    };
    Ok(writeln!(stdout(), "{}", printable(&text))?)
}
