//! The command line. Every flag is also a `TRACKYARD_*` variable.

mod eval;
mod groups;
mod named;
mod private;
mod roles;
mod tools;

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Parser, Subcommand, ValueEnum};

pub use self::named::{named, split_pairs};
pub use self::{eval::*, groups::*, private::*, roles::*, tools::*};

pub fn positive_size(text: &str) -> Result<ByteSize, String> {
    text.parse().and_then(|size: ByteSize| (size.0 > 0).then_some(size).ok_or("it is zero".into()))
}

/// An inference cluster for mixture-of-experts models
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// What to log, such as `warn` or `info,trackyard_cluster=debug`
    #[arg(long, global = true, env = "TRACKYARD_LOG", default_value = "error,trackyard=info")]
    pub log: String,
    /// With json, each line is an object
    #[arg(long, global = true, env = "TRACKYARD_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the whole cluster in one process, without etcd
    Serve(Serve),
    /// Write a cluster CA and a node certificate
    Certs {
        /// Gets ca.crt, tls.crt and tls.key
        dir: PathBuf,
    },
    /// The router runs this for each image or PDF
    #[command(name = trackyard_media::READER_COMMAND, hide = true)]
    ReadAttachment,
    /// Routers, proxies and tracks run this for each grammar
    #[command(name = trackyard_grammar::TRIAL_COMMAND, hide = true)]
    TryGrammar {
        #[arg(long, env = "TRACKYARD_PRIVATE")]
        private: bool,
    },
    /// Run the API and the placement controller
    Router(Router),
    /// Run a track node: attention, the KV cache and sampling
    Track(Track),
    /// Run an expert node
    Expert(Expert),
    /// Offer a private cluster's API on this machine: verify its nodes, and seal requests to them
    Proxy(Proxy),
    /// Write the policy of a private cluster: its machines, releases and model
    Policy(Policy),
    /// Print this machine's key, as a policy lists it
    AttestationKey(TpmPath),
    /// Show a cluster as a table
    Status(Status),
    /// Talk to a cluster's model
    Chat(Chat),
    /// Check and time this machine's kernels, or with --url find why a cluster is slow
    Doctor(Doctor),
    /// Load a server and time it, or with --config time a model's shape on this machine
    Bench(Bench),
    /// Predict the nodes that a model needs, and its speed on them
    Plan(crate::plan::Flags),
    /// Write a smaller copy of a model, which --model then serves as it is
    Compress(crate::compress::Flags),
    /// Measure the quality of a model or a server, alone or against a reference
    Eval(Eval),
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_has_its_variable() {
        let cli = Cli::command();
        for flag in cli.get_subcommands().flat_map(clap::Command::get_arguments) {
            let expected = flag.get_long().map(|long| format!("TRACKYARD_{long}"));
            let expected = expected.map(|name| name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().and_then(|name| name.to_str()), expected.as_deref());
        }
        cli.debug_assert();
    }
}
