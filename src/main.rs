//! The `trackyard` binary: flags and wiring.
//!
//! `flags` defines the command line, and [`run`] hands each command to its module. Start with
//! `roles/serve.rs`, which puts a router, track nodes and expert nodes together in one process.

mod bench;
mod chat;
mod client;
mod compress;
mod devices;
mod diagnosis;
mod doctor;
mod eval;
mod flags;
mod front_end;
mod link_limit;
mod machines;
mod memory;
mod outline;
mod plan;
mod policy;
mod private;
mod proxy;
mod roles;
mod status;
mod table;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use trackyard_kernels::WipingAllocator;
use trackyard_service::REQUEST_LOG;
use trackyard_wire::Credentials;

use crate::flags::{Cli, Command, LogFormat};

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator;

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(flags) => roles::serve(flags).await,
        Command::Join(flags) => roles::join(flags).await,
        Command::Machines(flags) => machines::run(flags),
        Command::Router(flags) => roles::router(flags).await,
        Command::Track(flags) => roles::track(flags).await,
        Command::Expert(flags) => roles::expert(flags).await,
        Command::Proxy(flags) => proxy::run(flags).await,
        Command::Policy(flags) => policy::write(flags).await,
        Command::AttestationKey(flags) => policy::print_key(flags),
        Command::Status(flags) => status::run(flags).await,
        Command::Chat(flags) => chat::run(flags).await,
        Command::Doctor(flags) => match flags.cluster() {
            Some(server) => diagnosis::run(server, flags.json).await,
            None => doctor::run(flags),
        },
        Command::Bench(flags) => bench::run(flags).await,
        Command::Plan(flags) => plan::run(flags).await,
        Command::Compress(flags) => compress::run(flags).await,
        Command::Eval(flags) => eval::run(flags).await,
        Command::Completions { shell } => {
            // The generator would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "trackyard", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::ReadAttachment => Ok(trackyard_media::serve_one()?),
        Command::TryGrammar { private } => {
            private.then(private::harden).transpose()?;
            Ok(trackyard_grammar::serve_one()?)
        }
        Command::Certs { dir } => {
            Credentials::generate()?.write(&dir)?;
            eprintln!("wrote ca.crt, tls.crt and tls.key to {}", dir.display());
            Ok(())
        }
    }
}

fn start(cli: Cli) -> Result<()> {
    // One thread serves the network. Compute has threads of its own, and more network threads
    // would only add hand-overs.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(cli.command));
    // Compute threads may still be using the runtime, and end with the process.
    std::mem::forget(runtime);
    result
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    trackyard_service::trim_memory_with(trackyard_kernels::trim_heap);
    let json = cli.log_format == LogFormat::Json;
    let filter = match cli.command {
        // Lines for each request would bury the progress bar.
        Command::Eval(_) => format!("{REQUEST_LOG}=off,{}", cli.log),
        _ => cli.log.clone(),
    };
    let logs = trackyard_service::init_logs(&filter, json).context("--log");
    let logs_json = json && logs.is_ok();
    match logs.and_then(|()| start(cli)) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if logs_json => tracing::error!("{error:#}"),
        Err(error) => eprintln!("error: {error:#}"),
    }
    ExitCode::FAILURE
}
