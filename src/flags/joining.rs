//! The flags of a cluster without etcd: those of `serve --invite`, `join` and `machines`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

use super::groups::Compute;
use super::roles::ShardCache;

#[derive(Args, Default)]
pub struct StateDir {
    /// The folder for certificates [default: ~/.local/state/trackyard]
    #[arg(long, env = "TRACKYARD_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
}

impl StateDir {
    pub fn folder(&self) -> Result<PathBuf> {
        let default = || Some(dirs::state_dir()?.join("trackyard"));
        self.state_dir.clone().or_else(default).context("there is no home folder; set --state-dir")
    }
}

#[derive(Args, Default)]
pub struct Invite {
    /// Accept other machines, and write the token that they need to FILE
    ///
    /// With -, the token is printed. Each other machine then runs `trackyard join TOKEN`.
    #[arg(long, env = "TRACKYARD_INVITE", value_name = "FILE")]
    pub invite: Option<PathBuf>,
    /// With --invite, the address at which machines join [default: port 7700 of all addresses]
    ///
    /// The track and this machine's experts take the next free UDP ports.
    #[arg(long, env = "TRACKYARD_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// With --invite, the hosts that the token names [default: this machine's addresses and name]
    #[arg(long, env = "TRACKYARD_ADVERTISE", value_name = "HOST", value_delimiter = ',')]
    pub advertise: Vec<String>,
    /// With --invite, the number of replicas of each shard, as far as memory allows [default: 2]
    #[arg(long, env = "TRACKYARD_REPLICAS", value_name = "N")]
    pub replicas: Option<NonZeroUsize>,
    /// With --invite, a version number for weights that were changed in place
    ///
    /// Any new number makes the other machines load the weights again.
    #[arg(long, env = "TRACKYARD_WEIGHTS_VERSION", value_name = "N")]
    pub weights_version: Option<u32>,
    #[command(flatten)]
    pub state: StateDir,
}

#[derive(Args)]
pub struct Join {
    /// The token that `serve --invite` wrote, or a file that holds it
    ///
    /// Other users of this machine can see a command's arguments, but not the file or the variable.
    #[arg(env = "TRACKYARD_TOKEN", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub token: String,
    /// The UDP address for other machines' traffic [default: a free port from 7701, on all
    /// addresses]
    #[arg(long, env = "TRACKYARD_LISTEN", value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// The host[:port] that other machines dial [default: the address that the first one sees]
    #[arg(long, env = "TRACKYARD_ADVERTISE", value_name = "HOST")]
    pub advertise: Option<String>,
    /// The port for health and metrics, on all addresses [default: a free one on 127.0.0.1]
    #[arg(long, env = "TRACKYARD_METRICS_PORT", value_name = "PORT")]
    pub metrics_port: Option<u16>,
    /// This machine's name in the cluster [default: its host name]
    #[arg(long, env = "TRACKYARD_MACHINE", value_name = "NAME")]
    pub machine: Option<String>,
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub compute: Compute,
    #[command(flatten)]
    pub shards: ShardCache,
}

#[derive(Args)]
pub struct Machines {
    /// Remove the machine with this name or id for good, and replace the token
    #[arg(long, env = "TRACKYARD_REMOVE", value_name = "MACHINE")]
    pub remove: Option<String>,
    /// Replace the token; the machines that have joined stay
    #[arg(long, env = "TRACKYARD_NEW_TOKEN", value_parser = BoolishValueParser::new())]
    pub new_token: bool,
    #[command(flatten)]
    pub state: StateDir,
}
