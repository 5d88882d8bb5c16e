//! A node's own weights on its device: those of its tracks, but for the routed experts.

use std::ops::Range;

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, Encoding, Norm, Rope};
use trackyard_model::{
    AttentionSpec, BodySpec, LayerId, MatrixSpec, Model, NormSpec, PartSpec, TrackSpec,
};

use crate::paging::{Paging, Slot};

pub(super) type LoadedNorm<D> = (<D as Device>::Vector, Norm);
/// With the encoding of its input.
pub(super) type Linear<D> = (<D as Device>::Matrix, Encoding);

pub(super) struct Vocabulary<D: Device> {
    pub embedding: Linear<D>,
    pub final_norm: LoadedNorm<D>,
    pub output: Option<Linear<D>>,
}

pub(super) struct Track<D: Device> {
    pub entry_norm: Option<LoadedNorm<D>>,
    pub parts: Vec<Part<D>>,
    pub exit_norm: Option<LoadedNorm<D>>,
}

pub(super) struct Part<D: Device> {
    pub pre_norm: Option<LoadedNorm<D>>,
    pub body: Body<D>,
    pub update_norm: Option<LoadedNorm<D>>,
    pub post_norm: Option<LoadedNorm<D>>,
    pub keeps_state: bool,
}

pub(super) enum Body<D: Device> {
    Attention(Attention<D>),
    Dense(D::Mlp, Encoding),
    Experts { gate: Linear<D>, layer: LayerId },
}

pub(super) struct Attention<D: Device> {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    pub query_norm: Option<LoadedNorm<D>>,
    pub key_norm: Option<LoadedNorm<D>>,
    pub qkv: Linear<D>,
    pub output: Linear<D>,
    /// Its cache is counted over all this node's tracks.
    pub slot: Slot,
    pub window: Option<usize>,
    pub appends: bool,
}

pub(super) struct Loader<'a, D> {
    pub device: &'a D,
    pub model: &'a Model,
    pub paging: &'a Paging,
}

impl<D: Device> Loader<'_, D> {
    fn norm(&self, spec: &NormSpec) -> Result<LoadedNorm<D>> {
        Ok((self.model.load_norm(self.device, spec)?, spec.norm))
    }

    fn any_norm(&self, spec: &Option<NormSpec>) -> Result<Option<LoadedNorm<D>>> {
        spec.as_ref().map(|spec| self.norm(spec)).transpose()
    }

    fn linear(&self, spec: &MatrixSpec) -> Result<Linear<D>> {
        Ok((self.model.load_matrix(self.device, spec)?, spec.format.encoding()))
    }

    pub fn vocabulary(&self) -> Result<Vocabulary<D>> {
        let spec = &self.model.spec;
        Ok(Vocabulary {
            embedding: self.linear(&spec.embedding)?,
            final_norm: self.norm(&spec.final_norm)?,
            output: spec.output.as_ref().map(|matrix| self.linear(matrix)).transpose()?,
        })
    }

    fn attention(&self, spec: &AttentionSpec, slot: Slot) -> Result<Attention<D>> {
        Ok(Attention {
            shape: spec.shape,
            rope: spec.rope,
            query_norm: self.any_norm(&spec.query_norm)?,
            key_norm: self.any_norm(&spec.key_norm)?,
            qkv: self.linear(&spec.qkv)?,
            output: self.linear(&spec.output)?,
            slot,
            window: self.paging.windows[slot.table],
            appends: spec.has_own_state(),
        })
    }

    fn part(&self, spec: &PartSpec, next_slot: &mut impl FnMut() -> Slot) -> Result<Part<D>> {
        let body = match &spec.body {
            BodySpec::Attention(spec) => Body::Attention(self.attention(spec, next_slot())?),
            BodySpec::Dense(spec) => {
                Body::Dense(self.model.load_mlp(self.device, spec)?, spec.format.encoding())
            }
            BodySpec::Experts(layer) => Body::Experts {
                gate: self.linear(&self.model.spec.experts[layer].gate)?,
                layer: *layer,
            },
        };
        Ok(Part {
            pre_norm: self.any_norm(&spec.pre_norm)?,
            body,
            update_norm: self.any_norm(&spec.update_norm)?,
            post_norm: self.any_norm(&spec.post_norm)?,
            keeps_state: spec.keeps_state,
        })
    }

    fn track(&self, spec: &TrackSpec, mut next_slot: impl FnMut() -> Slot) -> Result<Track<D>> {
        Ok(Track {
            entry_norm: self.any_norm(&spec.entry_norm)?,
            parts: spec
                .parts
                .iter()
                .map(|part| self.part(part, &mut next_slot))
                .collect::<Result<_>>()?,
            exit_norm: self.any_norm(&spec.exit_norm)?,
        })
    }

    /// For each block, those of `tracks` that it has.
    pub fn blocks(&self, tracks: Range<usize>) -> Result<Vec<Vec<Track<D>>>> {
        let (mut blocks, mut layers_so_far) = (Vec::new(), vec![0; tracks.len()]);
        for block in &self.model.spec.blocks {
            let own = block.tracks.iter().skip(tracks.start).zip(&mut layers_so_far).enumerate();
            let own = own.map(|(index, (spec, layer))| {
                self.track(spec, || {
                    let Slot { table, cache } = self.paging.slots[*layer];
                    *layer += 1;
                    Slot { table, cache: index * self.paging.caches + cache }
                })
            });
            blocks.push(own.collect::<Result<_>>()?);
        }
        Ok(blocks)
    }
}
