//! The `trackyard` binary: flags and wiring.

mod bench;
mod chat;
mod client;
mod devices;
mod doctor;
mod flags;
mod plan;
mod roles;
mod status;
mod table;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use trackyard_wire::Credentials;

use crate::flags::{Cli, Command};

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(flags) => roles::serve(flags).await,
        Command::Router(flags) => roles::router(flags).await,
        Command::Track(flags) => roles::track(flags).await,
        Command::Expert(flags) => roles::expert(flags).await,
        Command::Status(flags) => status::show(flags).await,
        Command::Chat(flags) => chat::talk(flags).await,
        Command::Doctor(flags) => doctor::run(flags),
        Command::Bench(flags) => bench::run(flags),
        Command::Plan(flags) => plan::run(flags).await,
        Command::Certs { dir } => {
            Credentials::generate()?.write(&dir)?;
            eprintln!("wrote ca.crt, tls.crt and tls.key to {}", dir.display());
            Ok(())
        }
    }
}

fn start(cli: Cli) -> Result<()> {
    trackyard_service::init_logs(&cli.log).context("--log")?;
    // One network thread: compute has threads of its own, and more would only add hand-overs.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(cli.command));
    // Compute threads may still be using the runtime, and end with the process.
    std::mem::forget(runtime);
    result
}

fn main() -> ExitCode {
    match start(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
