//! `trackyard bench`: times a server under load, or a model's shape on this machine.

mod load;
mod local;

use anyhow::Result;

use crate::flags::Bench;

pub async fn run(flags: Bench) -> Result<()> {
    match &flags.config {
        Some(config) => local::run(config, &flags),
        None => load::run(&flags).await,
    }
}
