//! The subcommands, and the flags that all of them take.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};

use super::eval::Eval;
use super::help::lay_out;
use super::joining::{Join, Machines};
use super::private::{Policy, Proxy, TpmPath};
use super::roles::{Expert, Router, Serve, Track};
use super::tools::{Bench, Chat, Doctor, Status};

/// An inference cluster for mixture-of-experts models
#[derive(Parser)]
#[command(version, mut_subcommands(|command| command.defer(lay_out)))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// What to log, such as `warn` or `info,trackyard_cluster=debug`
    #[arg(long, global = true, env = "TRACKYARD_LOG", default_value = "error,trackyard=info")]
    #[arg(value_name = "FILTER", hide_short_help = true)]
    pub log: String,
    /// The format of the log; with json, each line is one object
    #[arg(long, global = true, env = "TRACKYARD_LOG_FORMAT", default_value = "text")]
    #[arg(value_name = "FORMAT", hide_short_help = true)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a model from this machine, and with --invite from others too
    Serve(Serve),
    /// Lend this machine to the cluster of a `serve --invite`
    Join(Join),
    /// List or remove the machines that have joined this one, or replace the token
    Machines(Machines),
    /// Create the TLS certificates that a cluster's nodes share
    Certs {
        /// The folder to write ca.crt, tls.crt and tls.key to
        dir: PathBuf,
    },
    /// Decode one image or PDF; a router or proxy runs this as a child process
    #[command(name = trackyard_media::READER_COMMAND, hide = true)]
    ReadAttachment,
    /// Compile one grammar; routers, proxies and tracks run this as a child process
    #[command(name = trackyard_grammar::TRIAL_COMMAND, hide = true)]
    TryGrammar {
        /// Harden the process as a private node does
        #[arg(long, env = "TRACKYARD_PRIVATE")]
        private: bool,
    },
    /// Run a router: the HTTP API and the placement of shards
    Router(Router),
    /// Run a track node: attention, the KV cache and sampling
    Track(Track),
    /// Run an expert node: a share of the model's experts
    Expert(Expert),
    /// Serve a private cluster's API here, verifying its nodes and sealing requests
    Proxy(Proxy),
    /// Write the policy of a private cluster: its machines, releases and model
    Policy(Policy),
    /// Print this machine's TPM key, for a private cluster's policy
    AttestationKey(TpmPath),
    /// Show a cluster's nodes and the losses that it would survive
    Status(Status),
    /// Chat with a served model in the terminal
    Chat(Chat),
    /// Check and time this machine's kernels, or with --url find why a cluster is slow
    Doctor(Doctor),
    /// Benchmark a server, or with --config a model's shape on this machine
    Bench(Bench),
    /// Predict the nodes that a model needs, and its speed on them
    Plan(super::plan::Plan),
    /// Quantize a model and save it as a smaller checkpoint
    Compress(super::compress::Compress),
    /// Measure the quality of a model or a server, alone or against a reference
    Eval(Eval),
    /// Print a shell's completions for this program
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_has_its_variable() {
        let cli = Cli::command();
        for flag in cli.get_subcommands().flat_map(flags) {
            let expected = flag.get_long().map(|long| format!("TRACKYARD_{long}"));
            let expected = expected.map(|name| name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env().and_then(|name| name.to_str()), expected.as_deref());
        }
        cli.debug_assert();
    }

    /// Returns the subcommands that users see, with their help laid out.
    fn subcommands() -> Vec<clap::Command> {
        let mut cli = Cli::command();
        cli.build();
        let shown =
            |command: &&clap::Command| !command.is_hide_set() && command.get_name() != "help";
        cli.get_subcommands().filter(shown).cloned().collect()
    }

    fn flags(command: &clap::Command) -> impl Iterator<Item = &clap::Arg> {
        command.get_arguments().filter(|flag| flag.get_long().is_some_and(|long| long != "help"))
    }

    #[test]
    fn short_help_fits_a_screen() {
        for mut command in subcommands().into_iter().chain([Cli::command()]) {
            let help = command.render_help().to_string();
            assert!(help.lines().count() <= 40, "too many lines:\n{help}");
            for line in help.lines() {
                assert!(line.chars().count() <= 100, "{}: too wide:\n{line}", command.get_name());
            }
        }
    }

    #[test]
    fn short_help_has_the_required_flags_and_long_help_has_all() {
        for mut command in subcommands() {
            let short = command.render_help().to_string();
            let long = command.render_long_help().to_string();
            assert!(short.contains("Use --help"), "{short}");
            for flag in flags(&command) {
                assert!(!(flag.is_required_set() && flag.is_hide_short_help_set()), "{flag}");
                let variable = flag.get_env().unwrap().display();
                assert_eq!(long.matches(&format!("[env: {variable}]")).count(), 1, "{flag}");
            }
        }
    }

    #[test]
    fn every_flag_has_a_heading_of_its_own() {
        // A heading from a derive attribute could carry over to the flags that follow it.
        for flag in Cli::command().get_subcommands().flat_map(flags) {
            assert_eq!(
                flag.get_help_heading(),
                None,
                "set the heading of {} in help.rs",
                flag.get_id()
            );
        }
        for command in subcommands() {
            for flag in flags(&command) {
                let name = command.get_name();
                let heading = flag.get_help_heading();
                assert!(heading.is_some(), "list {flag} of `{name}` in a section of help.rs");
                let long = flag.get_long().unwrap();
                assert_eq!(heading == Some("Safety check"), long.starts_with("guard-"), "{flag}");
            }
        }
    }
}
