//! What a cluster stores: JSON under `/trackyard/<cluster>/`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trackyard_placement::ShardSet;

/// The version of all records. Readers skip fields that they do not know, so adding one with a
/// default needs no new version.
const VERSION: u32 = 1;

pub(crate) const MODEL_KEY: &str = "model";
pub(crate) const ADAPTERS_KEY: &str = "adapters";
pub(crate) const PLACEMENT_KEY: &str = "placement";
pub(crate) const CONTROLLER_KEY: &str = "controller";
pub(crate) const MEMBER_PREFIX: &str = "nodes/";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub(crate) fn encode(record: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(&Versioned { version: VERSION, record })?)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Versioned { version, record } =
        serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)?;
    ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}");
    Ok(serde_json::from_value(record)?)
}

/// What the cluster serves. It has no lease, so it outlives every node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelRecord {
    /// A hub id, or a folder's absolute path.
    pub source: String,
    /// The hub commit, or the folder's fingerprint.
    pub pin: String,
    /// The text of the model's `config.json`, so that a node can start without the hub.
    pub config: String,
    pub weights: String,
    /// How activations travel to experts.
    pub activations: String,
    /// The number of track nodes in a group.
    pub tracks: usize,
    pub allow_mixed_numerics: bool,
    /// A number that the operator changes to accept weights that differ from the recorded digests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_version: Option<u32>,
}

impl ModelRecord {
    /// Returns a string that is equal for nodes that compute the same thing.
    pub fn identity(&self) -> String {
        let version = self.weights_version.map_or(String::new(), |number| format!("/v{number}"));
        format!("{}/{}/{}/{}{version}", self.pin, self.weights, self.activations, self.tracks)
    }
}

impl fmt::Display for ModelRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mixed = if self.allow_mixed_numerics { ", mixed numerics" } else { "" };
        let group = if self.tracks > 1 { format!(", --tracks {}", self.tracks) } else { "".into() };
        let version = self.weights_version.map(|number| format!(", --weights-version {number}"));
        let version = version.unwrap_or_default();
        write!(f, "{} ({:.19}, {}{group}{mixed}{version})", self.source, self.pin, self.weights)
    }
}

/// The adapters that the cluster serves. The record stays when the last is removed, so a missing
/// one means that etcd has lost it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Adapters {
    /// The [`ModelRecord::pin`] of the adapters' base model.
    pub model: String,
    pub by_name: BTreeMap<String, AdapterRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterRecord {
    /// The adapter's hub id or folder. This and `pin` have the forms of a [`ModelRecord`]'s.
    pub source: String,
    pub pin: String,
    /// Whether expert nodes hold parts of the adapter.
    pub has_experts: bool,
    /// The sizes of those parts, so that an expert node that cannot reach the source can make room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parts: Option<PartSizes>,
}

/// The memory that an adapter's parts of the routed experts take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartSizes {
    pub total_bytes: u64,
    /// The most that any shard's part takes, for each MiB of that shard.
    pub bytes_per_mib: u64,
}

impl AdapterRecord {
    /// Returns the id by which requests and members name the adapter. It comes from the adapter's
    /// contents, so it never names other weights later.
    pub fn id(&self) -> u32 {
        Self::id_of(&self.pin)
    }

    pub fn id_of(pin: &str) -> u32 {
        let digits = pin.chars().filter_map(|digit| digit.to_digit(16));
        digits.fold(0, |id, digit| id << 4 | digit)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Router,
    Track,
    Expert,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Router => "router",
            Self::Track => "track",
            Self::Expert => "expert",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The node is waiting for the model, or loading it. It accepts no links yet.
    Starting,
    Serving,
    /// The node is finishing its work, and takes nothing new.
    Draining,
}

/// What a node says of itself, under its lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    pub role: Role,
    pub state: State,
    /// The node's host name, which in Kubernetes is the pod's name.
    pub name: String,
    pub release: String,
    /// The host and port of the node's QUIC endpoint.
    pub address: String,
    /// The host and port of the node's health and metrics routes.
    pub http_address: String,
    pub host: String,
    pub zone: String,
    pub preemptible: bool,
    pub device: String,
    pub numerics: String,
    /// The [`ModelRecord::identity`] of what the node has loaded; empty until then.
    pub model: String,
    /// The memory that an expert node may use for shards, or a track for all that it holds.
    pub memory_bytes: u64,
    /// A track node's rank in a group, once it has taken one.
    pub rank: Option<usize>,
    /// While a node leads a complete group, the ids of all its members, by rank.
    pub group: Vec<String>,
    /// The longest sequence that the node's group can hold.
    pub context_tokens: usize,
    /// The shards that the node has loaded.
    pub shards: ShardSet,
    /// The stamp of the assignment that `shards` obeys.
    pub stamp: u64,
    /// The shards in the node's disk cache. Once it has an assignment, only those yet to be loaded.
    pub cached: ShardSet,
    /// Why an expert node cannot load what it was given, or why a track node cannot run.
    pub trouble: Option<String>,
    /// The expert nodes that a track reaches, if it dispatches.
    pub links: Option<BTreeSet<String>>,
    /// The adapters of which the node has all its parts. An expert node has a part for each of
    /// `shards`.
    pub adapters: BTreeSet<u32>,
    /// The adapters that the node cannot load, and why.
    pub adapter_troubles: Vec<(u32, String)>,
    /// The expert nodes whose replies keep reaching this track much later than the others'.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub late_nodes: BTreeSet<String>,
    /// A counter that changes about once a second while the node loads weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<u64>,
    /// If the node sends shards from the checkpoint on its disk, the numerics class in their checksums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seeds: Option<String>,
}

impl Member {
    /// Returns the record as etcd has it. Once a node takes links, its progress travels over them
    /// alone.
    pub fn stored(&self) -> Self {
        Self { progress: self.progress.filter(|_| self.state == State::Starting), ..self.clone() }
    }
}

/// Whoever created this record, under its lease, is the controller.
#[derive(Serialize, Deserialize)]
pub(crate) struct Controller {
    pub id: String,
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    // These are records as version 1 stores them. Every later release must read these.
    pub const MODEL: &str = r#"{"version":1,"source":"a/b","pin":"abc","config":"{}","weights":"q8","activations":"int8","tracks":1,"allow_mixed_numerics":false}"#;
    pub const MEMBER: &str = r#"{"version":1,"id":"e","role":"expert","state":"serving","name":"n","release":"0.1.0","address":"h:1","http_address":"h:2","host":"h","zone":"","preemptible":false,"device":"cpu","numerics":"cpu/v1","model":"abc/q8/int8/1","memory_bytes":9,"rank":null,"group":[],"context_tokens":0,"shards":[{"track":0,"layer":1,"experts":[2]}],"stamp":7,"cached":[],"trouble":null,"links":null,"adapters":[3],"adapter_troubles":[]}"#;
    const ADAPTERS: &str = r#"{"version":1,"model":"abc","by_name":{"n":{"source":"a/c","pin":"def","has_experts":true}}}"#;
    const PLACEMENT: &str = r#"{"version":1,"nodes":{"e":{"planned":[],"kept":[{"track":0,"layer":1,"experts":[2]}],"keeps_all":false,"stamp":7,"speed":1.0}}}"#;

    fn check<T: Serialize + DeserializeOwned>(stored: &str) {
        let record: T = decode(stored.as_bytes()).unwrap();
        assert_eq!(encode(&record).unwrap(), stored);
        assert!(decode::<T>(stored.replacen('{', r#"{"later":1,"#, 1).as_bytes()).is_ok());
        let newer = decode::<T>(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes());
        assert!(newer.err().unwrap().to_string().contains("version 2"));
    }

    #[test]
    fn version_1_records_keep_their_form() {
        check::<ModelRecord>(MODEL);
        check::<Adapters>(ADAPTERS);
        check::<Member>(MEMBER);
        check::<trackyard_placement::Placement>(PLACEMENT);
        check::<Controller>(r#"{"version":1,"id":"r"}"#);
    }
}
