//! How a model is shared by the nodes of a track group.

use std::ops::Range;

use trackyard_kernels::WeightFormat;

use crate::stored::ADVICE;
use crate::{
    AttentionSpec, BlockSpec, BodySpec, Error, ModelSpec, PartSpec, Result, Slice, TrackSpec,
};

/// Divides `count` items evenly into `shares` runs, and returns run `index`. The first run always
/// has the first item.
pub fn even_share(count: usize, shares: usize, index: usize) -> Range<usize> {
    (index * count).div_ceil(shares)..((index + 1) * count).div_ceil(shares)
}

/// Returns the attention of some KV heads and of the query heads that use them.
fn with_kv_heads(all: &AttentionSpec, kv_heads: Range<usize>) -> AttentionSpec {
    let (mut spec, shape) = (all.clone(), all.shape);
    let group = shape.heads / shape.kv_heads;
    let own =
        |first: usize, each: usize| first + kv_heads.start * each..first + kv_heads.end * each;
    let queries = own(0, group * shape.head_width);
    let [keys, values] =
        [0, shape.kv_width()].map(|after| own(shape.query_width() + after, shape.head_width));
    spec.qkv.parts = [queries.clone(), keys, values].map(|rows| all.qkv.outputs(rows)).concat();
    spec.gate.iter_mut().for_each(|gate| gate.parts = gate.outputs(queries.clone()));
    spec.output.parts.iter_mut().for_each(|part| *part = part.with_inputs(queries.clone()));
    // A share of the columns may not be whole super-blocks.
    if matches!(spec.output.format, WeightFormat::Affine(it) if !it.rounds(queries.len())) {
        spec.output.format = WeightFormat::Q8;
    }
    spec.sinks = spec.sinks.map(|sinks| sinks.with_inputs(own(0, group)));
    (spec.shape.heads, spec.shape.kv_heads) = (group * kv_heads.len(), kv_heads.len());
    spec
}

fn has_norm_across_heads(spec: &AttentionSpec) -> bool {
    spec.query_norm.iter().chain(&spec.key_norm).any(|norm| norm.width > spec.shape.head_width)
}

/// A node computes a share of attention's update, so nothing may need the whole update. An indexer
/// would have to run on every node.
fn can_be_split(part: &PartSpec) -> bool {
    part.is_plain() && part.attention().is_none_or(|spec| spec.sparse.is_none())
}

/// Refuses a share of a matrix's inputs that would divide the blocks which it is to keep.
fn check_cut(share: &Slice, nodes: usize) -> Result<()> {
    let Some(format) = share.kept_format else { return Ok(()) };
    let (unit, inputs) = (format.cut_columns().unwrap_or(1), share.inputs());
    // Shares follow each other, so all start between blocks if all are whole blocks.
    if inputs.is_multiple_of(unit) {
        return Ok(());
    }
    Err(Error::Group(format!(
        "--tracks is {nodes}, but {inputs} columns of {} cannot be cut from {format}'s blocks of \
         {unit}; choose another number, or {ADVICE}",
        share.tensor
    )))
}

/// Makes a block of one part. Attention is a sum over heads, so each track gets some of them.
fn split_by_heads(part: &PartSpec, nodes: usize) -> BlockSpec {
    let Some(attention) = part.attention() else { return BlockSpec::single(vec![part.clone()]) };
    let track = |index| {
        let body = BodySpec::Attention(Box::new(with_kv_heads(
            attention,
            even_share(attention.shape.kv_heads, nodes, index),
        )));
        TrackSpec {
            parts: vec![PartSpec { body, keeps_state: index == 0, ..part.clone() }],
            ..TrackSpec::default()
        }
    };
    BlockSpec { tracks: (0..nodes).map(track).collect(), scale: 1.0 }
}

impl ModelSpec {
    /// Gives the model at least a track for each of `nodes`, by splitting its heads if need be.
    pub fn for_group(mut self, nodes: usize) -> Result<Self> {
        let refuse = |count: usize, what: &str| {
            Err(Error::Group(format!("--tracks is {nodes}, but the model has only {count} {what}")))
        };
        let shares = || self.blocks.iter().flat_map(|block| &block.tracks);
        let kv_heads = self.attentions(0).map(|spec| spec.shape.kv_heads).min().unwrap_or(0);
        match self.tracks() {
            tracks if (1..=tracks).contains(&nodes) => return Ok(self),
            tracks if !self.splits_by_heads => return refuse(tracks, "tracks"),
            _ if !self.parts(0).all(can_be_split) => {
                let cause = "the model's layers cannot be split by heads";
                return Err(Error::Group(format!("--tracks is {nodes}, but {cause}")));
            }
            _ if !(1..=kv_heads).contains(&nodes) => return refuse(kv_heads, "KV heads"),
            _ if self.attentions(0).any(has_norm_across_heads) => {
                let cause = "the model's heads share a norm, and cannot be split";
                return Err(Error::Group(format!("--tracks is {nodes}, but {cause}")));
            }
            _ => {}
        }
        self.blocks = shares()
            .flat_map(|share| &share.parts)
            .map(|part| split_by_heads(part, nodes))
            .collect();
        let attentions = (0..nodes).flat_map(|track| self.attentions(track));
        attentions
            .flat_map(|spec| &spec.output.parts)
            .try_for_each(|part| check_cut(part, nodes))?;
        Ok(self)
    }
}
