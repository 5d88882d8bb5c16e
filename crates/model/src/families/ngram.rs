//! Qwen4's embeddings of n-grams, which its config calls per-layer embeddings (PLE).

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;
use trackyard_kernels::Filter;

use super::decoder::Decoder;
use super::layer::Layer;
use crate::config::{check_divides, check_size};
use crate::{
    BodySpec, MAX_NGRAM_TOKENS, Multipliers, NgramHash, NgramSpec, PartSpec, Slice, TableSpec,
};

const MODULE: &str = "ple.ple_embedding";
/// Each table's multipliers come from a seed that is this much further on.
const SEED_STEP: u64 = 10_007;
const MAX_TABLES: usize = 16;

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Ngrams {
    /// The layers that have a table, counted from one.
    ple_layer_ids: BTreeSet<usize>,
    ple_embed_dim: Option<usize>,
    ple_conv_kernel_size: usize,
    ngram_size: usize,
    heads_per_ngram: usize,
    ngram_vocab_size_base: usize,
    make_ngram_vocab_size_divisible_by: usize,
    split_ngram_parts: usize,
    seed: u64,
    eos_token_id: Value,
    /// A GGUF file gives these two in place of the seed and the base.
    ngram_multipliers: Option<Vec<u64>>,
    ngram_head_rows: Option<Vec<u64>>,
}

impl Default for Ngrams {
    fn default() -> Self {
        Self {
            ple_layer_ids: BTreeSet::new(),
            ple_embed_dim: None,
            ple_conv_kernel_size: 4,
            ngram_size: 3,
            heads_per_ngram: 8,
            ngram_vocab_size_base: 20_000_000,
            make_ngram_vocab_size_divisible_by: 128,
            split_ngram_parts: 512,
            seed: 1234,
            eos_token_id: Value::Null,
            ngram_multipliers: None,
            ngram_head_rows: None,
        }
    }
}

/// Returns the numbers of the SplitMix64 generator.
fn split_mix(seed: u64) -> impl Iterator<Item = u64> {
    (1_u64..).map(move |step| {
        let state = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    })
}

fn primes_from(least: u64) -> impl Iterator<Item = u64> {
    (least.max(2)..).filter(|&number| (2..=number.isqrt()).all(|it| !number.is_multiple_of(it)))
}

impl Ngrams {
    pub fn read(decoder: &Decoder) -> Result<Self, String> {
        let own: Self = decoder.options()?;
        let layers = decoder.config.num_hidden_layers;
        own.ple_layer_ids
            .iter()
            .try_for_each(|&id| check_size("each of ple_layer_ids", id, layers))?;
        check_size("the number of ple_layer_ids", own.ple_layer_ids.len().max(1), MAX_TABLES)?;
        check_size("ngram_size less one", own.ngram_size.saturating_sub(1), MAX_NGRAM_TOKENS - 1)?;
        check_size("heads_per_ngram", own.heads_per_ngram, 32)?;
        check_size("ple_embed_dim", own.ple_embed_dim.unwrap_or(1), 1 << 16)?;
        check_size("ple_conv_kernel_size", own.ple_conv_kernel_size, 64)?;
        check_size("ngram_vocab_size_base", own.ngram_vocab_size_base, 1 << 28)?;
        check_size("split_ngram_parts", own.split_ngram_parts, 1 << 14)?;
        let divisor = own.make_ngram_vocab_size_divisible_by;
        check_size("make_ngram_vocab_size_divisible_by", divisor, 1 << 36).map(|()| own)
    }

    /// Returns the hash of the model's table with this index.
    fn hash(&self, layer: &Layer, index: usize) -> Result<NgramHash<Multipliers>, String> {
        let (heads, name) = (self.heads(), format!("{MODULE}.layer_multipliers"));
        // A token times its multiplier fits a signed number.
        let limit = i64::MAX as u64 / layer.config.vocab_size as u64;
        let random = split_mix(self.seed.wrapping_add(SEED_STEP * index as u64));
        let odd = random.map(|number| 2 * (number % (limit / 2)) + 1).take(self.ngram_size);
        let multipliers = match &self.ngram_multipliers {
            Some(given) if given.len() == self.ngram_size => Multipliers::Given(given.clone()),
            Some(_) => return Err("there must be ngram_size of ngram_multipliers".into()),
            None if layer.has(&name) => Multipliers::Stored(Slice::whole_numbers(
                layer.name(&name),
                &[self.ngram_size],
                limit + 1,
            )),
            None => Multipliers::Given(odd.collect()),
        };
        let primes = primes_from(self.ngram_vocab_size_base as u64).skip(index * heads).take(heads);
        let head_rows = self.ngram_head_rows.clone().unwrap_or_else(|| primes.collect());
        if head_rows.len() != heads || head_rows.iter().any(|rows| !(1..1 << 32).contains(rows)) {
            return Err(format!("ngram_head_rows must be {heads} numbers of rows"));
        }
        let boundary = self.eos_token_id.get(0).unwrap_or(&self.eos_token_id).as_u64();
        let boundary = boundary.filter(|&token| token < layer.config.vocab_size as u64);
        let boundary = boundary.ok_or("ple_layer_ids needs a token as eos_token_id")? as u32;
        Ok(NgramHash { multipliers, head_rows, boundary })
    }

    fn heads(&self) -> usize {
        (self.ngram_size - 1) * self.heads_per_ngram
    }

    fn table(&self, layer: &Layer, rows: usize, width: usize) -> TableSpec {
        let tensor = |name: String, rows: usize| {
            layer.tensor(&format!("{MODULE}.ngram_embedding.{name}"), &[rows, width])
        };
        let rows = rows.next_multiple_of(self.make_ngram_vocab_size_divisible_by);
        if !layer.has(&format!("{MODULE}.ngram_embedding.shard_0.weight")) {
            return TableSpec { parts: vec![tensor("weight".into(), rows)] };
        }
        let each = rows.div_ceil(self.split_ngram_parts);
        let shard = |index| tensor(format!("shard_{index}.weight"), each.min(rows - index * each));
        TableSpec { parts: (0..rows.div_ceil(each)).map(shard).collect() }
    }

    /// Returns the part that comes first in this layer, if it has a table.
    pub fn part(&self, layer: &Layer, streams: usize) -> Result<Option<PartSpec>, String> {
        let Some(index) = self.ple_layer_ids.iter().position(|&id| id == layer.index + 1) else {
            return Ok(None);
        };
        let (width, taps) = (layer.config.hidden_size, self.ple_conv_kernel_size);
        let inputs = self.ple_embed_dim.unwrap_or(width);
        check_divides("the number of n-gram heads", self.heads(), "ple_embed_dim", inputs)?;
        let hash = self.hash(layer, index)?;
        let matrix = |name, outputs| layer.matrix([layer.linear(name, [outputs, inputs], false)]);
        let norm = |name| layer.decoder.norm_of_streams(&layer.name(name), streams);
        let weights = layer.tensor("ple.conv1d.weight", &[streams * width, 1, taps]).transposed();
        Ok(Some(PartSpec::without_norm(BodySpec::Ngram(Box::new(NgramSpec {
            table: self.table(
                layer,
                hash.head_rows.iter().sum::<u64>() as usize,
                inputs / self.heads(),
            ),
            hash,
            key: matrix("ple.key_proj", streams * width),
            value: matrix("ple.value_proj", width),
            key_norm: norm("ple.norm_key"),
            query_norm: norm("ple.norm_query"),
            value_norm: norm("ple.norm_conv"),
            convolution: Filter::Convolution { taps, dilation: self.ngram_size, weights },
        })))))
    }
}
