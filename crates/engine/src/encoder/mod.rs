//! The image encoder. It takes a tile through short stages, so that steps can run in between.
//!
//! A stage works on one band of the tile's rows. No result depends on how they are cut into bands.

mod layout;
mod parts;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use trackyard_generation::Tile;
use trackyard_kernels::{Device, Input, PAGE_TOKENS, PageFormat};
use trackyard_model::{EncoderSpec, Model};

use self::layout::TileLayout;
use self::parts::{GLOBAL, WINDOWED, load_layer, load_norm};
use crate::cache::{CacheLayout, CacheSlot, CacheStore};
use crate::executor::Divider;
use crate::layers::{Driver, Linear, MicroBatch, Normalization, Part, WeightLoader, Workspace};
use crate::step::Capacity;

#[derive(Clone)]
enum Stage {
    /// Embeds a band's patches, or the registers.
    Embed { band: usize },
    /// Runs some of the layer parts on a band.
    Parts { band: usize, parts: Range<usize> },
    /// Normalises a band's last states, and puts them in the order of their tokens.
    Merge { band: usize },
    /// Projects some tokens' merged patches to the language model's width.
    Connect { tokens: Range<usize> },
}

/// Some of a tile's patches, or all its registers.
struct Band<D: Device> {
    rows: Range<usize>,
    batch: MicroBatch<D>,
}

pub(crate) struct Encoder<D: Device> {
    spec: EncoderSpec,
    layout: TileLayout,
    patches: Linear<D>,
    positions: Linear<D>,
    registers: Option<Linear<D>>,
    parts: Vec<Part<D>>,
    final_norm: Normalization<D>,
    connector: Linear<D>,
    stages: Vec<Stage>,
    bands: Vec<Band<D>>,
    driver: Driver<D>,
    /// All layers use this one cache in turn.
    slot: CacheSlot,
    /// The patches' last states, in the order of their tokens.
    merged: Vec<f32>,
    /// Whether the buffers have anything of a tile.
    is_used: bool,
}

/// How far a tile has come. Beginning another tile spoils it.
#[derive(Default)]
pub(crate) struct Progress {
    stages: usize,
    pub rows: Vec<f32>,
}

/// Cuts `0..count` into ranges of at most this length.
fn ranges(count: usize, length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(length).map(move |first| first..count.min(first + length))
}

fn stages(spec: &EncoderSpec, patches: usize, bands: usize, band_rows: usize) -> Vec<Stage> {
    let mut stages: Vec<_> = (0..bands).map(|band| Stage::Embed { band }).collect();
    // All bands project before any attends.
    let runs = (0..spec.layers.len()).flat_map(|it| [3 * it..3 * it + 1, 3 * it + 1..3 * it + 3]);
    for parts in runs {
        stages.extend((0..bands).map(|band| Stage::Parts { band, parts: parts.clone() }));
    }
    stages.extend((0..patches.div_ceil(band_rows)).map(|band| Stage::Merge { band }));
    let tokens = ranges(spec.tile_tokens(), band_rows.div_ceil(spec.merged_side.pow(2)));
    stages.extend(tokens.map(|tokens| Stage::Connect { tokens }));
    stages
}

impl<D: Device> Encoder<D> {
    pub fn load(
        device: Arc<D>,
        model: &Model,
        spec: &EncoderSpec,
        band_rows: usize,
    ) -> Result<Self> {
        let layout = TileLayout::of(spec);
        let band = |rows: Range<usize>| {
            let mut batch = MicroBatch::default();
            batch.context.set_group(&*device, GLOBAL, &[layout.global(rows.clone())])?;
            batch.context.set_group(&*device, WINDOWED, &layout.windowed(rows.clone()))?;
            Ok(Band { rows, batch })
        };
        let registers = Some(layout.patches..layout.rows()).filter(|rows| !rows.is_empty());
        let bands = ranges(layout.patches, band_rows).chain(registers).map(band);
        let bands = bands.collect::<Result<Vec<_>>>()?;

        let cache_layout = CacheLayout::single(PageFormat::attention(spec.shape))?;
        let slot = cache_layout.slots(0)[0];
        let pages = layout.rows().div_ceil(PAGE_TOKENS);
        let mut caches =
            CacheStore::new(cache_layout, &[Capacity { pages, ..Capacity::default() }]);
        caches.allocate_all(&*device)?;

        let loader = &mut WeightLoader::new(&*device, model);
        let mut parts = Vec::new();
        for layer in &spec.layers {
            parts.extend(load_layer(loader, spec, layer, slot)?);
        }
        Ok(Self {
            patches: loader.linear(&spec.patches)?,
            positions: loader.linear(&spec.positions)?,
            registers: loader.optional_linear(&spec.registers)?,
            parts,
            final_norm: load_norm(loader, &spec.final_norm, spec.epsilon)?,
            connector: loader.linear(&spec.connector)?,
            stages: stages(spec, layout.patches, bands.len(), band_rows),
            bands,
            driver: Driver::new(Workspace::new(device.clone(), caches, Divider::new(Vec::new()))),
            slot,
            merged: vec![0.0; layout.patches * spec.shape.query_width()],
            is_used: false,
            spec: spec.clone(),
            layout,
        })
    }

    /// Clears what the last tile has left. No tile may be under way. Each tile overwrites all of
    /// the one before, so this is needed only when no other follows.
    pub fn wipe(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_used) {
            return Ok(());
        }
        for Band { batch, .. } in &mut self.bands {
            (batch.state, batch.context.carried) = Default::default();
        }
        self.driver.free_buffers();
        self.merged.fill(0.0);
        let Workspace { device, caches, .. } = &mut self.driver.work;
        let last_page = (self.layout.rows() - 1) / PAGE_TOKENS;
        Ok(device.wipe_pages(caches.get(self.slot)?, 0..=last_page as u32)?)
    }

    /// Runs one stage to its end. Returns whether that was the last.
    pub fn advance(&mut self, tile: &Tile, progress: &mut Progress) -> Result<bool> {
        self.is_used = true;
        match self.stages[progress.stages].clone() {
            Stage::Embed { band } => self.embed(tile, band)?,
            Stage::Parts { band, parts } => {
                self.driver.run(&self.parts[parts], &mut [&mut self.bands[band].batch], &mut ())?;
            }
            Stage::Merge { band } => self.merge(band)?,
            Stage::Connect { tokens } => progress.rows.extend(self.connect(tokens)?),
        }
        self.driver.work.device.finish()?;
        progress.stages += 1;
        Ok(progress.stages == self.stages.len())
    }

    fn embed(&mut self, tile: &Tile, band: usize) -> Result<()> {
        let Driver { work, normed: pixels, update } = &mut self.driver;
        let Band { rows, batch: MicroBatch { state, .. } } = &mut self.bands[band];
        let layout = &self.layout;
        if let Some(table) = self.registers.as_ref().filter(|_| rows.start == layout.patches) {
            let all: Vec<_> = (0..layout.registers as u32).map(Input::Token).collect();
            return Ok(work.device.embed(&table.whole()?.weights, &all, 1.0, state)?);
        }
        let own: Vec<_> = rows.clone().map(|row| Input::Token(layout.patch(row) as u32)).collect();
        work.device.embed(&self.positions.whole()?.weights, &own, 1.0, state)?;
        let values = layout.pixels(tile, rows.clone());
        work.device.upload_rows(&values, values.len() / rows.len(), pixels)?;
        work.products.linear(&self.patches, pixels, update)?;
        Ok(work.device.add(state, update, 1.0)?)
    }

    fn merge(&mut self, band: usize) -> Result<()> {
        let (Driver { work, normed, .. }, band) = (&mut self.driver, &self.bands[band]);
        self.final_norm.apply(&work.device, &band.batch.state, normed)?;
        let (states, width) = (work.device.download_rows(normed)?, self.spec.shape.query_width());
        for (row, values) in band.rows.clone().zip(states.chunks(width)) {
            self.merged[self.layout.merged_place(row) * width..][..width].copy_from_slice(values);
        }
        Ok(())
    }

    fn connect(&mut self, tokens: Range<usize>) -> Result<Vec<f32>> {
        let Driver { work, normed: input, update: out } = &mut self.driver;
        let width = self.merged.len() / self.spec.tile_tokens();
        let values = &self.merged[tokens.start * width..tokens.end * width];
        work.device.upload_rows(values, width, input)?;
        work.products.linear(&self.connector, input, out)?;
        Ok(work.device.download_rows(out)?)
    }
}
