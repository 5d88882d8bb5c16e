//! How a model is shared by the nodes of a track group.

use std::ops::Range;

use crate::{AttentionSpec, BlockSpec, BodySpec, Error, ModelSpec, PartSpec, Result, TrackSpec};

/// The share of `count` things that falls to `index` of `shares`. The first gets the first thing.
pub fn dealt(count: usize, shares: usize, index: usize) -> Range<usize> {
    (index * count).div_ceil(shares)..((index + 1) * count).div_ceil(shares)
}

fn some_heads(all: &AttentionSpec, kv_heads: Range<usize>) -> AttentionSpec {
    let (mut spec, group) = (all.clone(), all.shape.heads / all.shape.kv_heads);
    let columns = |heads: usize| {
        kv_heads.start * heads * all.shape.head_width..kv_heads.end * heads * all.shape.head_width
    };
    for (part, heads) in spec.qkv.parts.iter_mut().zip([group, 1, 1]) {
        *part = part.with_outputs(columns(heads));
    }
    spec.output.parts.iter_mut().for_each(|part| *part = part.with_inputs(columns(group)));
    (spec.shape.heads, spec.shape.kv_heads) = (group * kv_heads.len(), kv_heads.len());
    spec.state.row_width = all.state.row_width / all.shape.kv_heads * kv_heads.len();
    spec
}

/// Attention is a sum over heads, so it is a block whose tracks have some heads each.
fn by_heads(part: &PartSpec, nodes: usize) -> BlockSpec {
    let Some(attention) = part.attention() else { return BlockSpec::single(vec![part.clone()]) };
    let track = |index| {
        let body = BodySpec::Attention(Box::new(some_heads(
            attention,
            dealt(attention.shape.kv_heads, nodes, index),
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
            _ if !(1..=kv_heads).contains(&nodes) => return refuse(kv_heads, "KV heads"),
            _ => {}
        }
        self.blocks =
            shares().flat_map(|share| &share.parts).map(|part| by_heads(part, nodes)).collect();
        Ok(self)
    }
}
