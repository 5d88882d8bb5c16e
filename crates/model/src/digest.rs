//! Digests of the stored bytes that loading has used, by which nodes detect a damaged copy.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::files::{Extent, Location, read_extents};

/// A BLAKE3 hash. Cluster records hold it, so what it covers must not change between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; blake3::OUT_LEN]);

impl Digest {
    pub fn as_bytes(&self) -> &[u8; blake3::OUT_LEN] {
        &self.0
    }
}

impl From<[u8; blake3::OUT_LEN]> for Digest {
    fn from(bytes: [u8; blake3::OUT_LEN]) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(f)
    }
}

impl FromStr for Digest {
    type Err = blake3::HexError;

    fn from_str(digits: &str) -> Result<Self, Self::Err> {
        Ok(Self(blake3::Hash::from_hex(digits)?.into()))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = blake3::HexError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        digits.parse()
    }
}

/// Reads extents of tensors and keeps a hash of each. The hashes form a set, so the order of the
/// reads does not matter, and neither does reading the same bytes twice.
#[derive(Default)]
pub(crate) struct HashingReader {
    hashes: BTreeSet<[u8; blake3::OUT_LEN]>,
    is_off: bool,
}

/// The bytes of some extents, to be taken in the order in which they were asked for.
pub(crate) struct ExtentBytes(std::vec::IntoIter<Vec<u8>>);

impl ExtentBytes {
    pub fn take(&mut self) -> Vec<u8> {
        self.0.next().unwrap_or_default()
    }
}

impl HashingReader {
    /// Returns a reader for bytes whose digest nobody compares. Hashing is a third of their cost.
    pub fn off() -> Self {
        Self { is_off: true, ..Self::default() }
    }

    pub fn read(&mut self, extents: &[Extent]) -> Result<ExtentBytes> {
        let stored = read_extents(extents)?;
        for (Extent { location, bytes: range }, bytes) in
            extents.iter().zip(&stored).filter(|_| !self.is_off)
        {
            let Location { name, dtype, shape, .. } = location;
            let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
            let label = format!("{name} {dtype} {} {}\n", shape.join("x"), range.start);
            self.hashes.insert(
                blake3::Hasher::new().update(label.as_bytes()).update(bytes).finalize().into(),
            );
        }
        Ok(ExtentBytes(stored.into_iter()))
    }

    pub fn merge(&mut self, other: Self) {
        self.hashes.extend(other.hashes);
    }

    pub fn digest(&self) -> Digest {
        let mut hasher = blake3::Hasher::new_derive_key("trackyard stored weights 1");
        for hash in &self.hashes {
            hasher.update(hash);
        }
        Digest(hasher.finalize().into())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::num::NonZeroUsize;
    use std::path::Path;

    use trackyard_kernels::cpu::{Cpu, Isa};

    use super::Digest;
    use crate::files::{WeightsFile, read_header};
    use crate::folder::SINGLE_FILE;
    use crate::{Checkpoint, Fetch, LayerId, Model, Result, Weights, weights_progress};

    const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

    #[derive(Debug, PartialEq)]
    struct Digests {
        track: Digest,
        shards: BTreeMap<(LayerId, usize), Digest>,
    }

    fn open(folder: &Path, weights: Option<Weights>, nodes: usize) -> Result<Model> {
        let open = async {
            let checkpoint = Checkpoint::find(folder.to_str().unwrap(), None, weights).await?;
            checkpoint.for_group(nodes)?.weights(Fetch::Ranges).await
        };
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(open)
    }

    fn digests(folder: &Path, weights: Weights, is_reversed: bool) -> Digests {
        let model = open(folder, Some(weights), 1).unwrap();
        let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
        let mut matrices: Vec<_> = model.spec.matrices(0).collect();
        if is_reversed {
            matrices.reverse();
        }
        let before = weights_progress();
        matrices.iter().for_each(|matrix| drop(model.load_matrix(&cpu, matrix).unwrap()));
        assert!(weights_progress() > before);
        let mut shards = BTreeMap::new();
        for (layer, expert, _) in model.spec.shards() {
            let (_, digest) = model.load_shard(&cpu, layer, expert).unwrap();
            assert_eq!(digest.to_string().parse::<Digest>().unwrap(), digest);
            shards.insert((layer, expert), digest);
        }
        Digests { track: model.track_digest(), shards }
    }

    #[test]
    fn digests_are_those_that_clusters_have_recorded_whatever_the_order_and_format() {
        let folder = Path::new(FIXTURES).join("granitemoe-bf16");
        let Digests { track, shards } = digests(&folder, Weights::Q4, false);
        assert_eq!(
            track.to_string(),
            "9718bc844d69ca9b0de76d6c6118483d6a9f56bde9802c91e5d66c3912d5b138"
        );
        assert_eq!(
            shards.values().next().unwrap().to_string(),
            "39d9db796b8391026473287c817578febd359159ad6244628bdf747835f2f4a6"
        );
        assert_eq!(digests(&folder, Weights::Bf16, true), Digests { track, shards });
    }

    /// Hashes all that a checkpoint yields: its digests, and the values of each of its slices.
    fn hash_of_loaded(model: &Model) -> String {
        let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
        let mut hasher = blake3::Hasher::new();
        for track in 0..model.spec.tracks() {
            model.spec.matrices(track).for_each(|it| drop(model.load_matrix(&cpu, it).unwrap()));
            model.spec.dense_mlps(track).for_each(|it| drop(model.load_mlp(&cpu, it).unwrap()));
        }
        hasher.update(model.track_digest().as_bytes());
        for (layer, expert, _) in model.spec.shards() {
            hasher.update(model.load_shard(&cpu, layer, expert).unwrap().1.as_bytes());
        }
        let slices: Vec<_> = model.spec.slices().map(|(slice, _)| slice).collect();
        for tensor in model.read_weights(&slices).unwrap() {
            hasher.update(&tensor.into_bytes());
        }
        hasher.finalize().to_hex()[..16].into()
    }

    #[test]
    fn every_stored_format_keeps_its_digests_and_its_values() {
        for (fixture, nodes, expected) in [
            ("llama-f16-sharded", 1, "2654e04a1a598552"),
            ("families/deepseek_v3", 1, "ae299a14b10a4731"),
            ("families/qwen3_moe-fp8", 1, "9db86f6e42beee59"),
            ("families/gpt_oss-mxfp4", 2, "dc2d96570c64f5c9"),
            ("../stored/astc", 1, "7ec564deee6558b6"),
            ("../stored/palette", 2, "25c82c6fc6ba1bbd"),
        ] {
            let model = open(&Path::new(FIXTURES).join(fixture), None, nodes).unwrap();
            assert_eq!(hash_of_loaded(&model), expected, "{fixture}");
        }
    }

    #[test]
    fn a_flipped_bit_changes_the_digest_of_its_owner_alone() {
        for (fixture, ending, is_routed) in [
            ("granitemoe-bf16", "output_linear.weight", true),
            ("granitemoe-bf16", "embed_tokens.weight", false),
            ("families/qwen3_moe-fp8", "experts.1.up_proj.weight_scale_inv", true),
            ("families/gpt_oss-mxfp4", "down_proj_scales", true),
            ("families/gpt_oss-mxfp4", "down_proj_bias", true),
            ("families/gpt_oss-mxfp4", "q_proj.bias", false),
        ] {
            let (source, copy) = (Path::new(FIXTURES).join(fixture), tempfile::tempdir().unwrap());
            let file = WeightsFile::new(source.join(SINGLE_FILE), None);
            let (data_start, header) = read_header(&file).unwrap();
            let tensors = BTreeMap::from_iter(header.tensors());
            let (_, info) = tensors.iter().find(|(name, _)| name.ends_with(ending)).unwrap();
            let mut bytes = std::fs::read(&file.path).unwrap();
            bytes[data_start as usize + info.data_offsets.0] ^= 1;
            std::fs::write(copy.path().join(SINGLE_FILE), bytes).unwrap();
            std::fs::copy(source.join("config.json"), copy.path().join("config.json")).unwrap();

            let [good, bad] = [&source, copy.path()].map(|it| digests(it, Weights::Q8, false));
            let changed =
                good.shards.iter().filter(|(shard, digest)| bad.shards[shard] != **digest).count();
            assert_eq!(
                (changed, good.track == bad.track),
                (usize::from(is_routed), is_routed),
                "{ending}"
            );
        }
    }
}
