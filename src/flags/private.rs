//! Private mode.

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use trackyard_model::Weights;
use trackyard_seal::AttestationKey;

use super::named::named;
use super::{Guard, Server};

#[derive(Args, Default)]
#[command(next_help_heading = "Private mode")]
pub struct PrivateMode {
    /// Take only sealed requests, deal only with attested nodes, and keep nothing
    #[arg(long, env = "TRACKYARD_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// As `trackyard policy` writes it; compute nodes need its .checksums beside it
    #[arg(long, env = "TRACKYARD_POLICY", value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct TpmPath {
    /// A TPM 2.0's device, or the Unix socket of swtpm
    #[arg(long, env = "TRACKYARD_TPM", default_value = "/dev/tpmrm0")]
    pub tpm: PathBuf,
}

#[derive(Args, Default)]
pub struct Attestation {
    #[command(flatten)]
    pub mode: PrivateMode,
    #[command(flatten)]
    pub tpm: TpmPath,
}

#[derive(Args)]
pub struct Policy {
    /// A hub id or a folder
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: String,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// bf16, q8 or q4 [default: q8, or what the model is compressed to]
    #[arg(long, env = "TRACKYARD_WEIGHTS")]
    pub weights: Option<Weights>,
    /// An adapter that requests may name; the router needs the same flag
    #[arg(long, env = "TRACKYARD_ADAPTER", value_name = "NAME=PATH")]
    #[arg(value_parser = named)]
    pub adapter: Vec<(String, String)>,
    /// What `trackyard attestation-key` prints on a compute node; repeat this for each machine
    #[arg(long, env = "TRACKYARD_KEY", required = true, value_delimiter = ',')]
    pub key: Vec<AttestationKey>,
    /// A trackyard program that nodes may run; repeat this for several [default: this one]
    #[arg(long, env = "TRACKYARD_BINARY", value_name = "FILE", value_delimiter = ',')]
    pub binary: Vec<PathBuf>,
    /// Trust only nodes whose --retire-after ends their keys within so many seconds
    #[arg(long, env = "TRACKYARD_KEY_SECONDS")]
    pub key_seconds: Option<NonZeroU64>,
    /// Trust only tracks with --draft-tokens 0; guesses show in timing where an answer repeats text
    #[arg(long, env = "TRACKYARD_NO_GUESSES", value_parser = BoolishValueParser::new())]
    pub no_guesses: bool,
    /// The policy; the weights' checksums go to this name with .checksums added
    #[arg(long, env = "TRACKYARD_OUT", value_name = "FILE", default_value = "policy.json")]
    pub out: PathBuf,
}

#[derive(Args)]
#[command(mut_arg("api_key", |it| it.help("The router's API key, which clients must then give too")))]
pub struct Proxy {
    #[command(flatten)]
    pub server: Server,
    /// As `trackyard policy` writes it
    #[arg(long, env = "TRACKYARD_POLICY", value_name = "FILE")]
    pub policy: PathBuf,
    /// The address that the API listens on; requests reach it unsealed
    #[arg(long, env = "TRACKYARD_HOST", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The API's port; 0 picks a free one
    #[arg(long, env = "TRACKYARD_PORT", default_value = "8001")]
    pub port: u16,
    /// Seconds that requests wait for a lost track or router to be replaced, before they fail
    #[arg(long, env = "TRACKYARD_REPAIR_WAIT", default_value = "30")]
    pub repair_wait: u16,
    /// A host, or host:port, from which requests may have images and files fetched [default: none]
    #[arg(long, env = "TRACKYARD_FETCH_HOST", value_name = "HOST", value_delimiter = ',')]
    pub fetch_host: Vec<String>,
    #[command(flatten)]
    pub guard: Guard,
}
