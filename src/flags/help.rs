//! The layout of `-h` and `--help`: the heading of each flag, and the flags that `-h` shows.
//!
//! Headings are listed here because clap's `next_help_heading` carries over from a flattened struct
//! to the flags after it, and because a shared flag is common in one command and rare in another.

use clap::{Arg, Command};

/// The width of the text in `--help`, which clap indents by ten columns.
const TEXT_COLUMNS: usize = 90;

/// A heading and the flags under it. A command skips the flags that it does not have.
struct Section {
    heading: &'static str,
    /// The flags' long names in the order shown, separated by spaces.
    flags: &'static str,
}

const fn section(heading: &'static str, flags: &'static str) -> Section {
    Section { heading, flags }
}

const MODEL: Section =
    section("Model", "model revision weights max-model-len adapter replace-model weights-version");
const API: Section = section(
    "API",
    "host port api-key api-keys tls-cert tls-key cors-origin served-model-name admin-key fetch-host \
     vllm-metrics",
);
const CLUSTER: Section =
    section("Cluster", "invite state-dir etcd tls-dir cluster tracks expert-nodes sync");
const ETCD: Section = section(
    "etcd authentication",
    "etcd-ca etcd-server-name etcd-cert etcd-key etcd-user etcd-password",
);
const NETWORK: Section = section("Network", "listen advertise metrics-port udp-buffer");
const PLACEMENT: Section =
    section("Placement", "replicas rebalance allow-mixed-numerics machine zone preemptible");
const SHARDS: Section = section("Loading shards", "cache-dir cache-size transfer-rate");
const COMPUTE: Section =
    section("Compute", "device expert-device stream-experts threads isa kernel-cache");
const MEMORY: Section = section(
    "Memory",
    "memory kv-cache kv-format prefix-cache expert-cache adapter-memory grammar-memory",
);
const CONTEXTS: Section = section("Moving contexts", "prefix-dir prefix-dir-size share-prefixes");
const SCHEDULING: Section = section(
    "Scheduling",
    "max-running max-waiting chunk-tokens pause-limit-ms lanes replica-choice",
);
const DRAFTS: Section =
    section("Speculative decoding", "draft-tokens draft-layer draft-model draft-weights");
const FAILURES: Section =
    section("Failures and shutdown", "start-wait repair-wait expert-wait drain-limit retire-after");
const GUARD: Section = section(
    "Safety check",
    "guard-url guard-category guard-model guard-key guard-plain guard-sees-images",
);
const PRIVATE: Section = section("Private mode", "private policy tpm");
const SERVER: Section = section("Server", "url api-key");
const OUTPUT: Section = section("Output", "out json");
const LOGS: Section = section("Logs and metrics", "log log-format shard-series");

/// The sections of `serve`, `router`, `track`, `expert` and `join`.
const NODE: &[Section] = &[
    MODEL, API, CLUSTER, NETWORK, COMPUTE, MEMORY, CONTEXTS, PLACEMENT, SHARDS, SCHEDULING, DRAFTS,
    FAILURES, ETCD, GUARD, PRIVATE,
];
const PROXY: &[Section] = &[
    section("Cluster", "url policy api-key repair-wait"),
    section("Local API", "host port cors-origin fetch-host"),
    GUARD,
];
const MACHINES: &[Section] = &[section("Cluster", "remove new-token state-dir")];
const POLICY: &[Section] =
    &[MODEL, section("Trusted nodes", "key binary key-seconds no-guesses"), OUTPUT];
const CHAT: &[Section] = &[SERVER, section("Conversation", "system attach temperature max-tokens")];
const DOCTOR: &[Section] = &[
    section("Checking a cluster", "url api-key"),
    section("Checking this machine", "only config prompt-tokens"),
    COMPUTE,
    MEMORY,
    OUTPUT,
];
const BENCH: &[Section] = &[
    SERVER,
    section("Workload", "prompt-tokens output-tokens streams rounds"),
    OUTPUT,
    section("Without a server", "config weights scaling skew"),
    COMPUTE,
    MEMORY,
    CONTEXTS,
    SCHEDULING,
    DRAFTS,
    FAILURES,
];
const PLAN: &[Section] = &[
    MODEL,
    section("Cluster", "nodes replicas tracks"),
    MEMORY,
    section("Hardware", "bandwidth gops track-bandwidth track-gops link round-trip"),
    section("One machine with a GPU", "gpu-memory gpu-bandwidth gpu-gops pcie"),
    section("Workload", "streams context"),
    OUTPUT,
];
const COMPRESS: &[Section] = &[
    MODEL,
    section("Quantization", "format bits calibration calibration-tokens recovery-rank"),
    COMPUTE,
    OUTPUT,
];
const EVAL: &[Section] = &[
    section("Model", "model weights url api-key"),
    section("Reference", "reference reference-weights reference-model reference-key"),
    section("Tasks", "text gsm8k mgsm mmlu retrieval"),
    section(
        "Task settings",
        "limit max-tokens streams chunks chunk-length top-logprobs retrieval-tokens",
    ),
    OUTPUT,
    COMPUTE,
    MEMORY,
    CONTEXTS,
    SCHEDULING,
    DRAFTS,
    FAILURES,
];

/// Returns the sections of a subcommand in order. A flag in none of them stands under "Options".
fn sections(command: &str) -> impl Iterator<Item = &'static Section> {
    let own: &[Section] = match command {
        "serve" | "router" | "track" | "expert" | "join" => NODE,
        "machines" => MACHINES,
        "proxy" => PROXY,
        "policy" => POLICY,
        "status" => &[SERVER, OUTPUT],
        "chat" => CHAT,
        "doctor" => DOCTOR,
        "bench" => BENCH,
        "plan" => PLAN,
        "compress" => COMPRESS,
        "eval" => EVAL,
        _ => &[PRIVATE],
    };
    own.iter().chain(&[LOGS])
}

/// Returns the flags that a subcommand's `-h` shows, separated by spaces.
fn common_flags(command: &str) -> &'static str {
    match command {
        "serve" => {
            "model weights max-model-len host port api-key api-keys served-model-name invite \
             expert-nodes device expert-device threads memory"
        }
        "join" => "machine device threads memory cache-dir",
        "machines" => "remove new-token state-dir",
        "router" => {
            "model weights max-model-len replace-model host port api-key served-model-name etcd \
             tls-dir tracks replicas"
        }
        "track" => "etcd tls-dir listen advertise metrics-port device threads memory",
        "expert" => {
            "etcd tls-dir listen advertise metrics-port device threads memory zone preemptible \
             cache-dir"
        }
        "proxy" => "url policy api-key host port",
        "policy" => "model revision weights adapter key binary out",
        "attestation-key" => "tpm",
        "status" => "url api-key json",
        "chat" => "url api-key system attach temperature max-tokens",
        "doctor" => "url api-key only config device threads json",
        "bench" => "url api-key prompt-tokens output-tokens streams rounds json config device",
        "plan" => "model nodes replicas memory link streams context json",
        "compress" => "model format bits calibration threads out json",
        "eval" => "model weights url api-key reference text gsm8k mgsm mmlu retrieval limit json",
        _ => "",
    }
}

/// Puts a subcommand's flags under their headings, and hides the rare ones from `-h`.
pub(super) fn lay_out(mut command: Command) -> Command {
    let name = command.get_name().to_owned();
    let mut position = 0;
    for Section { heading, flags } in sections(&name) {
        for long in flags.split(' ') {
            let found = command.get_arguments().find(|flag| flag.get_long() == Some(long));
            let Some(id) = found.map(|flag| flag.get_id().clone()) else { continue };
            let is_common = common_flags(&name).split(' ').any(|common| common == long);
            position += 1;
            // `mut_arg` moves the flag to the end, which puts the headings in order too.
            command = command.mut_arg(id, |flag| {
                let flag = flag.help_heading(*heading).display_order(position);
                with_long_help(flag).hide_short_help(!is_common)
            });
        }
    }
    command
        .mut_args(|it| if it.is_positional() { with_long_help(it) } else { it })
        .after_help("These are the common flags. Use --help to see all flags and their variables.")
        .after_long_help("Each flag can also be set with the environment variable shown below it.")
}

/// Wraps a flag's text for `--help`, and names its variable only there, since `-h` has no room.
fn with_long_help(flag: Arg) -> Arg {
    let text = flag.get_long_help().or(flag.get_help()).map(ToString::to_string);
    let mut lines: Vec<_> = text.unwrap_or_default().lines().map(wrap).collect();
    lines.extend(flag.get_env().map(|variable| format!("\n[env: {}]", variable.display())));
    flag.long_help(lines.join("\n")).hide_env(true)
}

/// Breaks a paragraph into lines of at most [`TEXT_COLUMNS`].
fn wrap(paragraph: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in paragraph.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < TEXT_COLUMNS => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines.join("\n")
}
