//! A node's own weights on its device: those of its tracks, but for the routed experts.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;
use trackyard_kernels::{AttentionShape, DeltaWeights, Device, Encoding, Norm, Rope};
use trackyard_model::{
    AttentionSpec, BodySpec, DeltaSpec, LatentSpec, LayerId, MatrixSpec, MlpSpec, Model, NormSpec,
    PartSpec, SharedSpec, Slice, Target, TrackSpec,
};

use crate::paging::{Paging, Slot, state_layouts};

pub(super) type LoadedNorm<D> = (<D as trackyard_kernels::Backend>::Vector, Norm);
pub(super) type Linear<D> = Weights<<D as trackyard_kernels::Backend>::Matrix>;
pub(super) type Dense<D> = Weights<<D as trackyard_kernels::Backend>::Mlp>;

pub(super) struct Weights<T> {
    pub packed: T,
    /// Of its input.
    pub encoding: Encoding,
    /// Its place among [`Loader::targets`].
    pub target: usize,
}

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
    Attention(Box<Attention<D>>),
    Delta(Box<Delta<D>>),
    Dense(Dense<D>),
    Experts(Box<Sparse<D>>),
}

pub(super) struct Attention<D: Device> {
    pub shape: AttentionShape,
    pub rope: Option<Rope>,
    pub query_norm: Option<LoadedNorm<D>>,
    pub key_norm: Option<LoadedNorm<D>>,
    pub norms_last: bool,
    pub qkv: Linear<D>,
    pub latent: Option<Latent<D>>,
    pub sinks: Option<D::Vector>,
    pub gate: Option<Linear<D>>,
    pub output: Linear<D>,
    /// Its cache is counted over all this node's tracks.
    pub slot: Slot,
    pub window: Option<usize>,
    pub appends: bool,
}

pub(super) struct Latent<D: Device> {
    pub norm: LoadedNorm<D>,
    pub query_bottleneck: Option<(Linear<D>, LoadedNorm<D>)>,
    pub nope_queries: Linear<D>,
    pub rope_queries: Linear<D>,
    pub absorb: Linear<D>,
    pub expand: Linear<D>,
    pub value_width: usize,
}

pub(super) struct Delta<D: Device> {
    pub input: Linear<D>,
    pub weights: DeltaWeights<D::Vector>,
    pub norm: LoadedNorm<D>,
    pub gate: Linear<D>,
    pub output: Linear<D>,
    pub output_width: usize,
    /// Among this node's recurrent layers.
    pub cache: usize,
}

/// All of an expert layer that stays with the track.
pub(super) struct Sparse<D: Device> {
    pub layer: LayerId,
    pub gate: Linear<D>,
    pub choice_bias: Option<D::Vector>,
    pub shared: Option<Shared<D>>,
}

pub(super) struct Shared<D: Device> {
    pub mlp: Dense<D>,
    pub gate: Option<Linear<D>>,
}

/// One track's layers of each kind that have been loaded, and where its caches start.
#[derive(Default)]
pub(super) struct Counts {
    pub attentions: usize,
    first_cache: usize,
    next_state: usize,
}

pub(super) struct Loader<'a, D> {
    pub device: &'a D,
    pub model: &'a Model,
    pub paging: &'a Paging,
    /// All that has been loaded and that adapters may change.
    pub targets: RefCell<Vec<Target>>,
}

impl<D: Device> Loader<'_, D> {
    fn norm(&self, spec: &NormSpec) -> Result<LoadedNorm<D>> {
        Ok((self.model.load_norm(self.device, spec)?, spec.norm))
    }

    pub fn any_norm(&self, spec: &Option<NormSpec>) -> Result<Option<LoadedNorm<D>>> {
        spec.as_ref().map(|spec| self.norm(spec)).transpose()
    }

    fn listed<T>(&self, packed: T, encoding: Encoding, target: Target) -> Weights<T> {
        let mut targets = self.targets.borrow_mut();
        targets.push(target);
        Weights { packed, encoding, target: targets.len() - 1 }
    }

    fn linear(&self, spec: &MatrixSpec) -> Result<Linear<D>> {
        let packed = self.model.load_matrix(self.device, spec)?;
        Ok(self.listed(packed, spec.format.encoding(), Target::Matrix(spec.clone())))
    }

    fn any_linear(&self, spec: &Option<MatrixSpec>) -> Result<Option<Linear<D>>> {
        spec.as_ref().map(|spec| self.linear(spec)).transpose()
    }

    fn any_vector(&self, slice: &Option<Slice>) -> Result<Option<D::Vector>> {
        Ok(slice.as_ref().map(|slice| self.model.load_vector(self.device, slice)).transpose()?)
    }

    fn dense(&self, spec: &MlpSpec) -> Result<Dense<D>> {
        let packed = self.model.load_mlp(self.device, spec)?;
        Ok(self.listed(packed, spec.formats[0].encoding(), Target::Mlp(spec.clone().into())))
    }

    pub fn vocabulary(&self) -> Result<Vocabulary<D>> {
        let spec = &self.model.spec;
        Ok(Vocabulary {
            embedding: self.linear(&spec.embedding)?,
            final_norm: self.norm(&spec.final_norm)?,
            output: self.any_linear(&spec.output)?,
        })
    }

    fn attention(&self, spec: &AttentionSpec, counts: &mut Counts) -> Result<Attention<D>> {
        let Slot { table, cache } = self.paging.slots[counts.attentions];
        counts.attentions += 1;
        Ok(Attention {
            shape: spec.shape,
            rope: spec.rope,
            query_norm: self.any_norm(&spec.query_norm)?,
            key_norm: self.any_norm(&spec.key_norm)?,
            norms_last: spec.norms_last,
            qkv: self.linear(&spec.qkv)?,
            latent: spec.latent.as_ref().map(|spec| self.latent(spec)).transpose()?,
            sinks: self.any_vector(&spec.sinks)?,
            gate: self.any_linear(&spec.gate)?,
            output: self.linear(&spec.output)?,
            slot: Slot { table, cache: counts.first_cache + cache },
            window: self.paging.windows[table],
            appends: spec.shares_cache.is_none(),
        })
    }

    fn latent(&self, spec: &LatentSpec) -> Result<Latent<D>> {
        let bottleneck = |(matrix, norm): &_| anyhow::Ok((self.linear(matrix)?, self.norm(norm)?));
        Ok(Latent {
            norm: self.norm(&spec.norm)?,
            query_bottleneck: spec.query_bottleneck.as_ref().map(bottleneck).transpose()?,
            nope_queries: self.linear(&spec.nope_queries)?,
            rope_queries: self.linear(&spec.rope_queries)?,
            absorb: self.linear(&spec.absorb)?,
            expand: self.linear(&spec.expand)?,
            value_width: spec.expand.parts[0].outputs(),
        })
    }

    fn delta(&self, spec: &DeltaSpec, counts: &mut Counts) -> Result<Delta<D>> {
        let vector = |slice| self.model.load_vector(self.device, slice);
        counts.next_state += 1;
        Ok(Delta {
            input: self.linear(&spec.input)?,
            weights: DeltaWeights {
                convolution: vector(&spec.weights.convolution)?,
                log_rates: vector(&spec.weights.log_rates)?,
                biases: vector(&spec.weights.biases)?,
            },
            norm: self.norm(&spec.norm)?,
            gate: self.linear(&spec.gate)?,
            output: self.linear(&spec.output)?,
            output_width: spec.shape.output_width(),
            cache: counts.next_state - 1,
        })
    }

    fn sparse(&self, layer: LayerId) -> Result<Sparse<D>> {
        let spec = &self.model.spec.experts[&layer];
        let shared = |SharedSpec { mlp, gate }: &_| {
            anyhow::Ok(Shared { mlp: self.dense(mlp)?, gate: self.any_linear(gate)? })
        };
        Ok(Sparse {
            layer,
            gate: self.linear(&spec.gate)?,
            choice_bias: self.any_vector(&spec.choice_bias)?,
            shared: spec.shared.as_ref().map(shared).transpose()?,
        })
    }

    pub fn part(&self, spec: &PartSpec, counts: &mut Counts) -> Result<Part<D>> {
        let body = match &spec.body {
            BodySpec::Attention(spec) => Body::Attention(self.attention(spec, counts)?.into()),
            BodySpec::Delta(spec) => Body::Delta(self.delta(spec, counts)?.into()),
            BodySpec::Dense(spec) => Body::Dense(self.dense(spec)?),
            BodySpec::Experts(layer) => Body::Experts(self.sparse(*layer)?.into()),
        };
        Ok(Part {
            pre_norm: self.any_norm(&spec.pre_norm)?,
            body,
            update_norm: self.any_norm(&spec.update_norm)?,
            post_norm: self.any_norm(&spec.post_norm)?,
            keeps_state: spec.keeps_state,
        })
    }

    fn track(&self, spec: &TrackSpec, counts: &mut Counts) -> Result<Track<D>> {
        Ok(Track {
            entry_norm: self.any_norm(&spec.entry_norm)?,
            parts: spec.parts.iter().map(|part| self.part(part, counts)).collect::<Result<_>>()?,
            exit_norm: self.any_norm(&spec.exit_norm)?,
        })
    }

    /// For each block, those of `tracks` that it has.
    pub fn blocks(&self, tracks: Range<usize>) -> Result<Vec<Vec<Track<D>>>> {
        let counts = tracks.clone().map(|track| Counts {
            attentions: 0,
            first_cache: (track - tracks.start) * self.paging.caches,
            next_state: state_layouts(&self.model.spec, tracks.start..track).len(),
        });
        let (mut blocks, mut counts) = (Vec::new(), counts.collect::<Vec<_>>());
        for block in &self.model.spec.blocks {
            let own = block.tracks.iter().skip(tracks.start).zip(&mut counts);
            blocks.push(own.map(|(spec, counts)| self.track(spec, counts)).collect::<Result<_>>()?);
        }
        Ok(blocks)
    }
}
