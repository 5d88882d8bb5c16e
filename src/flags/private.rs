//! The flags of private mode, and of its commands `policy`, `proxy` and `attestation-key`.

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use trackyard_model::Weights;
use trackyard_seal::AttestationKey;

use super::access::Pages;
use super::groups::Guard;
use super::named::parse_named;
use super::tools::Server;

#[derive(Args, Default)]
pub struct PrivateMode {
    /// Accept only sealed requests, connect only to attested nodes, and keep nothing of a request
    #[arg(long, env = "TRACKYARD_PRIVATE", value_parser = BoolishValueParser::new())]
    pub private: bool,
    /// The policy that `trackyard policy` wrote
    ///
    /// Track and expert nodes also need its .checksums file beside it.
    #[arg(long, env = "TRACKYARD_POLICY", value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct TpmPath {
    /// The TPM 2.0 device, or the Unix socket of swtpm
    #[arg(long, env = "TRACKYARD_TPM", value_name = "PATH", default_value = "/dev/tpmrm0")]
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
    /// The model's Hugging Face id, folder or GGUF file
    #[arg(long, env = "TRACKYARD_MODEL")]
    pub model: String,
    /// The branch, tag or commit on the hub [default: main]
    #[arg(long, env = "TRACKYARD_REVISION")]
    pub revision: Option<String>,
    /// One of bf16, q8, q4, q4_mix or stored [default: stored, or q8]
    ///
    /// A model in GGUF, INT4, INT8 or NVFP4 defaults to stored, which keeps its quantized values.
    /// Any other format rounds them again. Floats default to q8, and a compressed model to the
    /// format that it was compressed to.
    #[arg(long, env = "TRACKYARD_WEIGHTS", value_name = "FORMAT")]
    pub weights: Option<Weights>,
    /// A LoRA adapter that requests may use
    ///
    /// The router needs the same flag.
    #[arg(long, env = "TRACKYARD_ADAPTER", value_name = "NAME=PATH")]
    #[arg(value_parser = parse_named)]
    pub adapter: Vec<(String, String)>,
    /// A trusted machine's key, from `trackyard attestation-key`
    ///
    /// Repeat the flag for each machine.
    #[arg(long, env = "TRACKYARD_KEY", required = true, value_delimiter = ',')]
    pub key: Vec<AttestationKey>,
    /// A trusted trackyard binary [default: this one]
    ///
    /// Repeat the flag for several binaries.
    #[arg(long, env = "TRACKYARD_BINARY", value_name = "FILE", value_delimiter = ',')]
    pub binary: Vec<PathBuf>,
    /// Trust only nodes whose --retire-after makes them discard their keys within this time
    #[arg(long, env = "TRACKYARD_KEY_SECONDS", value_name = "SECONDS")]
    pub key_seconds: Option<NonZeroU64>,
    /// Trust only tracks that have speculative decoding off (--draft-tokens 0)
    ///
    /// With speculative decoding, timing shows where an answer repeats earlier text.
    #[arg(long = "no-guesses", env = "TRACKYARD_NO_GUESSES")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub no_drafts: bool,
    /// The file to write the policy to
    ///
    /// The checksums of the weights go to the same name with .checksums added.
    #[arg(long, env = "TRACKYARD_OUT", value_name = "FILE", default_value = "policy.json")]
    pub out: PathBuf,
}

#[derive(Args)]
#[command(mut_arg("api_key", |it| it.help("The router's API key, which clients must send too")))]
pub struct Proxy {
    #[command(flatten)]
    pub server: Server,
    /// The policy that `trackyard policy` wrote
    #[arg(long, env = "TRACKYARD_POLICY", value_name = "FILE")]
    pub policy: PathBuf,
    /// The address that the API listens on
    ///
    /// Requests reach this address unsealed.
    #[arg(long, env = "TRACKYARD_HOST", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The API's port; 0 picks a free one
    #[arg(long, env = "TRACKYARD_PORT", default_value = "8001")]
    pub port: u16,
    /// How long requests wait for a lost track or router to be replaced before they fail
    #[arg(long, env = "TRACKYARD_REPAIR_WAIT", value_name = "SECONDS", default_value = "30")]
    pub repair_wait: u16,
    /// A host, or host:port, from which the server may fetch the images and files that requests
    /// link to [default: none]
    #[arg(long, env = "TRACKYARD_FETCH_HOST", value_name = "HOST", value_delimiter = ',')]
    pub fetch_host: Vec<String>,
    #[command(flatten)]
    pub pages: Pages,
    #[command(flatten)]
    pub guard: Guard,
}
