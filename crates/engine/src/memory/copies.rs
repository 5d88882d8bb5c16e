//! Decides whether a track copies experts to its own device, and with how much memory.

use std::ops::Range;

use anyhow::{Result, bail};
use trackyard_kernels::{Device, Encoding};
use trackyard_model::ModelSpec;

use crate::executor::ExpertsAt;
use crate::options::{Options, Streaming};

/// The most experts that are streamed at a time. Two batches are on the device at once.
const MOST_STREAMED: u64 = 32;
/// Streaming gets at most this part of the memory that the KV cache could have.
const STREAMING_PART: u64 = 8;

#[derive(Clone, Copy)]
pub struct CopyMemory {
    /// The memory that the KV cache and the expert cache share. The KV cache comes first.
    pub shared_bytes: u64,
    pub most_cached_bytes: u64,
    /// The number of experts that are streamed at a time, or zero.
    pub streamed_batch: usize,
}

/// The copies that a track is to make.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    most_cached_bytes: u64,
    streams: bool,
    largest_shard: u64,
}

/// Returns why a track can make no copies, if so.
fn obstacle(spec: &ModelSpec, experts: &ExpertsAt, options: &Options) -> Option<&'static str> {
    Some(match experts {
        ExpertsAt::Device(device) if !device.is_host() => {
            "the experts are on a GPU of this process"
        }
        _ if spec.experts.values().any(|layer| layer.encoding != Encoding::Int8) => {
            "bf16 experts give other bits on each kind of device; use quantized weights"
        }
        _ if !options.privacy.shares_caches() => {
            "--private keeps nothing from one request for the next"
        }
        _ => return None,
    })
}

impl Wanted {
    /// Fails if the operator has asked for copies that cannot be made.
    pub fn of(
        device: &impl Device,
        spec: &ModelSpec,
        tracks: Range<usize>,
        experts: &ExpertsAt,
        options: &Options,
    ) -> Result<Option<Self>> {
        let (is_gpu, is_beside) =
            (!device.caches_on_host(), matches!(experts, ExpertsAt::Device(_)));
        match (obstacle(spec, experts, options), options.expert_cache_bytes, options.streaming) {
            // Experts that are all on the device need no copies, whatever was asked for.
            _ if matches!(experts, ExpertsAt::Track) => return Ok(None),
            (Some(cause), Some(1..), _) => bail!("--expert-cache must be 0, since {cause}"),
            (Some(cause), _, Streaming::Always) => {
                bail!("--stream-experts cannot be always, since {cause}")
            }
            (Some(_), ..) => return Ok(None),
            (None, _, Streaming::Always) if !is_beside => {
                bail!("--stream-experts cannot be always, since the experts are on expert nodes")
            }
            (None, ..) => {}
        }
        let own = spec.shards().filter(|(layer, ..)| tracks.contains(&layer.track));
        let Some(largest_shard) = own.map(|(.., mlp)| mlp.bytes()).max() else { return Ok(None) };
        let most_cached_bytes =
            options.expert_cache_bytes.unwrap_or(if is_gpu { u64::MAX } else { 0 });
        let streams = match options.streaming {
            Streaming::Auto => is_gpu && is_beside,
            mode => mode == Streaming::Always,
        };
        Ok((most_cached_bytes > 0 || streams).then_some(Self {
            most_cached_bytes,
            streams,
            largest_shard,
        }))
    }

    /// Divides the caches' memory, of which the KV cache must get `least_kv_bytes`.
    pub fn memory(self, bytes: u64, least_kv_bytes: u64) -> CopyMemory {
        let room = if self.streams { (bytes - least_kv_bytes) / STREAMING_PART } else { 0 };
        let batch = (room / (2 * self.largest_shard)).min(MOST_STREAMED);
        CopyMemory {
            shared_bytes: bytes - 2 * batch * self.largest_shard,
            most_cached_bytes: self.most_cached_bytes,
            streamed_batch: batch as usize,
        }
    }
}
