//! Which weights go into which file. A file is built in memory, and is the unit of resumption.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;
use trackyard_engine::FeedForward;
use trackyard_kernels::WeightFormat;
use trackyard_model::{MlpSpec, Model, ModelSpec, PieceFile, Slice};

use crate::block::Block;
use crate::progress::Progress;
use crate::widths::weights_of;

/// Unless one piece or one expert has more.
const FILE_WEIGHTS: usize = 1 << 29;

type Other<'a> = (&'a Slice, Option<WeightFormat>);

pub(crate) struct Files<'a> {
    model: &'a Model,
    folder: &'a Path,
    /// For each of the first files, what is not a feed-forward layer's matrix.
    others: Vec<Vec<Other<'a>>>,
    layers: Vec<&'a [MlpSpec]>,
    /// For each of the rest, a layer and some of its blocks.
    runs: Vec<(usize, Range<usize>)>,
}

fn runs(weights: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut runs, mut room) = (Vec::<Range<usize>>::new(), 0);
    for (index, weights) in weights.enumerate() {
        if let Some(run) = runs.last_mut().filter(|_| weights <= room) {
            run.end += 1;
        } else {
            runs.push(index..index + 1);
            room = FILE_WEIGHTS;
        }
        room = room.saturating_sub(weights);
    }
    runs
}

/// With the rounding that it would get as it loads.
fn add_plainly(model: &Model, (slice, format): Other, file: &mut PieceFile) -> Result<()> {
    for band in model.bands(slice) {
        let band = match format.filter(|format| *format != WeightFormat::Bf16) {
            Some(format) => band?.rounded(format),
            None => band.map(|band| band.to_floats().map(|_| band))?,
        };
        file.add(slice, band.with_context(|| format!("tensor {}", slice.tensor))?);
    }
    Ok(())
}

impl<'a> Files<'a> {
    /// `spec` is that of the result.
    pub fn new(model: &'a Model, spec: &'a ModelSpec, folder: &'a Path) -> Self {
        let layers: Vec<_> = spec.feed_forwards().collect();
        let own: BTreeSet<_> =
            layers.iter().copied().flatten().flat_map(MlpSpec::parts).map(Slice::name).collect();
        let others: BTreeMap<_, _> = spec
            .slices()
            .map(|it| (it.0.name(), it))
            .filter(|(name, _)| !own.contains(name))
            .collect();
        let others: Vec<_> = others.into_values().collect();
        let cuts = runs(others.iter().map(|(slice, _)| weights_of(&[slice])));
        let of_layer = |(layer, mlps): (usize, &&[MlpSpec])| {
            runs(mlps.iter().map(|mlp| weights_of(&mlp.parts())))
                .into_iter()
                .map(move |run| (layer, run))
        };
        let runs = layers.iter().enumerate().flat_map(of_layer).collect();
        Self {
            model,
            folder,
            others: cuts.into_iter().map(|cut| others[cut].into()).collect(),
            layers,
            runs,
        }
    }

    pub fn names(&self) -> Vec<String> {
        let count = self.others.len() + self.runs.len();
        (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect()
    }

    pub fn other_weights(&self) -> usize {
        self.others.iter().flatten().map(|(slice, _)| weights_of(&[slice])).sum()
    }

    pub fn are_written(&self) -> bool {
        self.names().iter().all(|name| self.folder.join(name).exists())
    }

    fn write(
        &self,
        (file, items): (usize, Range<usize>),
        progress: &Progress,
        add: impl Fn(usize, &mut PieceFile) -> Result<()> + Sync,
    ) -> Result<()> {
        let path = self.folder.join(&self.names()[file]);
        let is_there = path.exists();
        if !is_there {
            let made = items.into_par_iter().with_max_len(1).map(|item| {
                let mut pieces = PieceFile::default();
                add(item, &mut pieces).map(|()| pieces)
            });
            made.try_reduce(PieceFile::default, |a, b| Ok(a.join(b)))?.save(&path)?;
        }
        progress.step(if is_there { ", done before" } else { "" });
        Ok(())
    }

    pub fn write_others(&self, progress: &Progress) -> Result<()> {
        self.others.iter().enumerate().try_for_each(|(file, others)| {
            self.write((file, 0..others.len()), progress, |at, out| {
                add_plainly(self.model, others[at], out)
            })
        })
    }

    /// `seen` is empty without calibration.
    pub fn write_layer(
        &self,
        layer: usize,
        seen: &[FeedForward],
        progress: &Progress,
    ) -> Result<()> {
        let add = |expert: usize, out: &mut PieceFile| {
            let mlp @ &MlpSpec { formats: [format, _], recovery_rank, .. } =
                &self.layers[layer][expert];
            let has_nothing_to_fit =
                seen.is_empty() && recovery_rank == 0 && !format.has_row_scales();
            if has_nothing_to_fit || (format == WeightFormat::Mxfp4) {
                return mlp
                    .parts()
                    .into_iter()
                    .try_for_each(|part| add_plainly(self.model, (part, Some(format)), out));
            }
            Block::read(self.model, mlp)?.compress(seen, expert, out)
        };
        let mut own = (self.others.len()..).zip(&self.runs).filter(|(_, run)| run.0 == layer);
        own.try_for_each(|(file, (_, experts))| self.write((file, experts.clone()), progress, add))
    }
}
