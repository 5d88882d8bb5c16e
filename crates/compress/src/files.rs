//! Divides the weights among files, and writes them.
//!
//! A file is built in memory, and a stopped job resumes after its last whole file.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use trackyard_engine::FeedForward;
use trackyard_kernels::WeightFormat;
use trackyard_model::{MlpSpec, Model, ModelSpec, PieceFile, Slice};

use crate::mlp::FloatMlp;
use crate::progress::Progress;
use crate::sizes::weight_count;

/// The most weights in a file, unless one tensor or one expert has more.
const FILE_WEIGHTS: usize = 1 << 29;

/// A tensor that is stored without calibration.
#[derive(Clone, Copy)]
struct PlainTensor<'a> {
    slice: &'a Slice,
    /// The format to quantize to. Vectors have none.
    format: Option<WeightFormat>,
}

/// The contents of a file that holds some of one layer's MLPs.
struct LayerFile {
    layer: usize,
    experts: Range<usize>,
}

pub(crate) struct Files<'a> {
    model: &'a Model,
    folder: &'a Path,
    /// The contents of the first files, which hold every tensor but the feed-forward matrices.
    others: Vec<Vec<PlainTensor<'a>>>,
    layers: Vec<&'a [MlpSpec]>,
    /// The contents of the remaining files.
    layer_files: Vec<LayerFile>,
}

/// Cuts items with these numbers of weights into runs that each fit a file.
fn cut_into_files(weights: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut runs, mut spare) = (Vec::<Range<usize>>::new(), 0);
    for (index, weights) in weights.enumerate() {
        if let Some(run) = runs.last_mut().filter(|_| weights <= spare) {
            run.end += 1;
        } else {
            runs.push(index..index + 1);
            spare = FILE_WEIGHTS;
        }
        spare = spare.saturating_sub(weights);
    }
    runs
}

/// Adds a tensor with the same rounding that it would get when the original model loads.
fn add_plainly(model: &Model, tensor: PlainTensor, file: &mut PieceFile) -> Result<()> {
    let PlainTensor { slice, format } = tensor;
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
    /// Plans the files. `spec` describes the compressed model, and `model` is the original.
    pub fn new(model: &'a Model, spec: &'a ModelSpec, folder: &'a Path) -> Result<Self> {
        if let Some(table) = spec.tables().find(|&table| weight_count(&[table]) > FILE_WEIGHTS) {
            bail!(
                "the table {} is too large for one file; compress the original model",
                table.tensor
            );
        }
        let layers: Vec<_> = spec.feed_forwards().collect();
        let in_layers: BTreeSet<_> =
            layers.iter().copied().flatten().flat_map(MlpSpec::parts).map(Slice::name).collect();
        let others: BTreeMap<_, _> = spec
            .slices()
            .map(|(slice, format)| (slice.name(), PlainTensor { slice, format }))
            .filter(|(name, _)| !in_layers.contains(name))
            .collect();
        let others: Vec<_> = others.into_values().collect();
        let cuts = cut_into_files(others.iter().map(|other| weight_count(&[other.slice])));
        let of_layer = |(layer, mlps): (usize, &&[MlpSpec])| {
            cut_into_files(mlps.iter().map(|mlp| weight_count(&mlp.parts())))
                .into_iter()
                .map(move |experts| LayerFile { layer, experts })
        };
        let layer_files = layers.iter().enumerate().flat_map(of_layer).collect();
        Ok(Self {
            model,
            folder,
            others: cuts.into_iter().map(|cut| others[cut].into()).collect(),
            layers,
            layer_files,
        })
    }

    pub fn names(&self) -> Vec<String> {
        let count = self.others.len() + self.layer_files.len();
        (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect()
    }

    pub fn other_weights(&self) -> usize {
        self.others.iter().flatten().map(|other| weight_count(&[other.slice])).sum()
    }

    pub fn are_written(&self) -> bool {
        self.names().iter().all(|name| self.folder.join(name).exists())
    }

    /// Writes one file unless it exists. `add` is called in parallel for each of `items`.
    fn write(
        &self,
        file: usize,
        items: Range<usize>,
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
            self.write(file, 0..others.len(), progress, |at, out| {
                add_plainly(self.model, others[at], out)
            })
        })
    }

    /// Writes the files of one feed-forward layer. `activations` is empty without calibration.
    pub fn write_layer(
        &self,
        layer: usize,
        activations: &[FeedForward],
        progress: &Progress,
    ) -> Result<()> {
        let add = |expert: usize, out: &mut PieceFile| {
            let mlp @ &MlpSpec { formats: [format, ..], recovery_rank, .. } =
                &self.layers[layer][expert];
            let has_nothing_to_fit =
                activations.is_empty() && recovery_rank == 0 && !format.has_row_scales();
            if has_nothing_to_fit || (format == WeightFormat::Mxfp4) {
                return mlp.parts().into_iter().try_for_each(|part| {
                    add_plainly(self.model, PlainTensor { slice: part, format: Some(format) }, out)
                });
            }
            FloatMlp::read(self.model, mlp)?.compress(activations, expert, out)
        };
        let mut own = (self.others.len()..)
            .zip(&self.layer_files)
            .filter(|(_, contents)| contents.layer == layer);
        own.try_for_each(|(file, contents)| {
            self.write(file, contents.experts.clone(), progress, add)
        })
    }
}
