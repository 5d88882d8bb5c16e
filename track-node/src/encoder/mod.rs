//! The image encoder. It takes a tile through short stages, between any two of which steps can run.
//!
//! A stage works on one band of the tile's rows. No result depends on how they are cut into bands.

mod layout;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use trackyard_generation::Tile;
use trackyard_kernels::{Device, Input, PAGE_TOKENS, PageFormat};
use trackyard_model::{EncoderSpec, Model};

use self::layout::Layout;
use self::weights::{Layer, Linear, Weights};

#[derive(Clone, Copy)]
enum Stage {
    Enter {
        band: usize,
    },
    /// All bands' keys and values must be in the cache before any band attends.
    Project {
        layer: usize,
        band: usize,
    },
    Mix {
        layer: usize,
        band: usize,
    },
    Leave {
        band: usize,
    },
    Connect {
        first_token: usize,
        tokens: usize,
    },
}

/// Some patches, or all registers.
struct Band<D: Device> {
    rows: Range<usize>,
    global: D::Batch,
    windowed: D::Batch,
    state: D::Rows,
    qkv: D::Rows,
}

struct Products<D: Device> {
    device: Arc<D>,
    operand: D::Operand,
}

pub(crate) struct Encoder<D: Device> {
    spec: EncoderSpec,
    layout: Layout,
    weights: Weights<D>,
    stages: Vec<Stage>,
    bands: Vec<Band<D>>,
    /// One layer's keys and values.
    cache: D::Cache,
    products: Products<D>,
    scratch: [D::Rows; 3],
    /// The patches' last states, in order of their tokens.
    merged: Vec<f32>,
    /// Whether the buffers have anything of a tile.
    is_used: bool,
}

/// How far a tile has come. One that is begun spoils any other's.
#[derive(Default)]
pub(crate) struct Progress {
    stages: usize,
    pub rows: Vec<f32>,
}

impl<D: Device> Products<D> {
    fn multiply(&mut self, linear: &Linear<D>, input: &D::Rows, out: &mut D::Rows) -> Result<()> {
        self.device.encode(input, linear.encoding, &mut self.operand)?;
        Ok(self.device.product(&linear.packed, &self.operand, out)?)
    }
}

fn runs(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

impl<D: Device> Encoder<D> {
    pub fn load(
        device: Arc<D>,
        model: &Model,
        spec: &EncoderSpec,
        band_rows: usize,
    ) -> Result<Self> {
        let layout = Layout::of(spec);
        let band = |rows: Range<usize>| {
            let (mut global, mut windowed, state, qkv) = Default::default();
            device.set_batch(&[layout.global(rows.clone())], &mut global)?;
            device.set_batch(&layout.windowed(rows.clone()), &mut windowed)?;
            Ok(Band { rows, global, windowed, state, qkv })
        };
        let registers = Some(layout.patches..layout.rows()).filter(|rows| !rows.is_empty());
        let bands = runs(layout.patches, band_rows).chain(registers).map(band);
        let bands = bands.collect::<Result<Vec<_>>>()?;

        let mut stages: Vec<_> = (0..bands.len()).map(|band| Stage::Enter { band }).collect();
        for layer in 0..spec.layers.len() {
            stages.extend((0..bands.len()).map(|band| Stage::Project { layer, band }));
            stages.extend((0..bands.len()).map(|band| Stage::Mix { layer, band }));
        }
        stages.extend((0..layout.patches.div_ceil(band_rows)).map(|band| Stage::Leave { band }));
        let tokens = runs(spec.tile_tokens(), band_rows.div_ceil(spec.merged_side.pow(2)));
        stages
            .extend(tokens.map(|run| Stage::Connect { first_token: run.start, tokens: run.len() }));
        let pages = layout.rows().div_ceil(PAGE_TOKENS);
        Ok(Self {
            weights: Weights::load(&*device, model, spec)?,
            cache: device.new_cache(PageFormat::attention(spec.shape), pages)?,
            products: Products { device, operand: Default::default() },
            scratch: Default::default(),
            merged: vec![0.0; layout.patches * spec.shape.query_width()],
            is_used: false,
            spec: spec.clone(),
            layout,
            stages,
            bands,
        })
    }

    /// While no tile is begun. Each tile overwrites all of the one before.
    pub fn wipe(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_used) {
            return Ok(());
        }
        self.bands.iter_mut().for_each(|band| (band.state, band.qkv) = Default::default());
        (self.products.operand, self.scratch) = Default::default();
        self.merged.fill(0.0);
        let last_page = (self.layout.rows() - 1) / PAGE_TOKENS;
        Ok(self.products.device.wipe_pages(&mut self.cache, 0..=last_page as u32)?)
    }

    /// Runs one stage to its end. True if that was the last.
    pub fn advance(&mut self, tile: &Tile, progress: &mut Progress) -> Result<bool> {
        self.is_used = true;
        match self.stages[progress.stages] {
            Stage::Enter { band } => self.enter(tile, band)?,
            Stage::Project { layer, band } => self.project(layer, band)?,
            Stage::Mix { layer, band } => {
                self.attend(layer, band)?;
                self.update(layer, band)?;
            }
            Stage::Leave { band } => self.leave(band)?,
            Stage::Connect { first_token, tokens } => {
                progress.rows.extend(self.connect(first_token..first_token + tokens)?);
            }
        }
        self.products.device.finish()?;
        progress.stages += 1;
        Ok(progress.stages == self.stages.len())
    }

    fn enter(&mut self, tile: &Tile, band: usize) -> Result<()> {
        let Self { layout, weights, products, scratch: [pixels, update, _], .. } = self;
        let (device, Band { rows, state, .. }) = (products.device.clone(), &mut self.bands[band]);
        if let Some(table) = weights.registers.as_ref().filter(|_| rows.start == layout.patches) {
            let all: Vec<_> = (0..layout.registers as u32).map(Input::Token).collect();
            return Ok(device.embed(&table.packed, &all, 1.0, state)?);
        }
        let own: Vec<_> = rows.clone().map(|row| Input::Token(layout.patch(row) as u32)).collect();
        device.embed(&weights.positions.packed, &own, 1.0, state)?;
        let (values, width) = layout.pixels(tile, rows.clone());
        device.upload_rows(&values, width, pixels)?;
        products.multiply(&weights.patches, pixels, update)?;
        Ok(device.add(state, update, 1.0)?)
    }

    fn project(&mut self, layer: usize, band: usize) -> Result<()> {
        let Self { spec, cache, products, scratch: [normed, ..], .. } = self;
        let (layer, band) = (&self.weights.layers[layer], &mut self.bands[band]);
        products.device.layer_norm(&band.state, &layer.attention_norm, spec.epsilon, normed)?;
        products.multiply(&layer.qkv, normed, &mut band.qkv)?;
        Ok(products.device.append(cache, &band.qkv, &band.global)?)
    }

    /// Leaves the heads' results in the first scratch.
    fn attend(&mut self, layer: usize, band: usize) -> Result<()> {
        let Self { spec, layout, cache, scratch: [attended, some, all], .. } = self;
        let (device, band) = (&*self.products.device, &mut self.bands[band]);
        let is_global = self.weights.layers[layer].is_global;
        if is_global || band.rows.start < layout.patches {
            let batch = if is_global { &mut band.global } else { &mut band.windowed };
            return Ok(device.attend(cache, &band.qkv, None, None, batch, attended)?);
        }
        // The registers attend in each window, and are merged by their mean.
        let (count, windows) = (layout.registers, layout.windows());
        let copies: Vec<_> = (0..count * windows).map(|copy| copy % count).collect();
        device.select(&band.qkv, &copies, some)?;
        device.attend(cache, some, None, None, &mut band.windowed, all)?;
        device.zeros(count, spec.shape.query_width(), attended)?;
        for own in runs(count * windows, count) {
            device.select(all, &own.collect::<Vec<_>>(), some)?;
            device.add(attended, some, 1.0 / windows as f32)?;
        }
        Ok(())
    }

    /// Adds what attention has found, and then the feed-forward.
    fn update(&mut self, layer: usize, band: usize) -> Result<()> {
        let Self { spec, products, scratch: [input, update, inner], .. } = self;
        let Layer { output, feed_forward_norm, up, down, .. } = &self.weights.layers[layer];
        let (device, state) = (products.device.clone(), &mut self.bands[band].state);
        products.multiply(output, input, update)?;
        device.add(state, update, 1.0)?;
        device.layer_norm(state, feed_forward_norm, spec.epsilon, input)?;
        products.multiply(up, input, inner)?;
        device.gelu(inner)?;
        products.multiply(down, inner, update)?;
        Ok(device.add(state, update, 1.0)?)
    }

    fn leave(&mut self, band: usize) -> Result<()> {
        let Self { spec, layout, weights, merged, scratch: [normed, ..], .. } = self;
        let (device, band) = (&*self.products.device, &self.bands[band]);
        device.layer_norm(&band.state, &weights.final_norm, spec.epsilon, normed)?;
        let width = spec.shape.query_width();
        for (row, values) in band.rows.clone().zip(device.download_rows(normed)?.chunks(width)) {
            merged[layout.merged_place(row) * width..][..width].copy_from_slice(values);
        }
        Ok(())
    }

    fn connect(&mut self, tokens: Range<usize>) -> Result<Vec<f32>> {
        let Self { spec, weights, products, merged, scratch: [input, out, _], .. } = self;
        let width = merged.len() / spec.tile_tokens();
        let values = &merged[tokens.start * width..tokens.end * width];
        products.device.upload_rows(values, width, input)?;
        products.multiply(&weights.connector, input, out)?;
        Ok(products.device.download_rows(out)?)
    }
}
