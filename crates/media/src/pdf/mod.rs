//! Opens a PDF, and renders its pages.

mod damage;
mod form;
mod line;
mod objects;
mod text_layer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache};
use image::RgbImage;

use self::objects::catalog_entry;
pub(crate) use self::text_layer::text;
use crate::tiling::Size;
use crate::{Content, MAX_PAGES, Refusal, TileRequest};

/// How far into a file readers accept a PDF's header.
const HEADER_BYTES: usize = 1024;
/// A page counts as an image of this long an edge, before that is scaled as any other.
const PAGE_EDGE: f32 = 2048.0;

fn last_place(file: &[u8], word: &[u8]) -> Option<usize> {
    file.windows(word.len()).rposition(|it| it == word)
}

pub(crate) fn is_pdf(file: &[u8]) -> bool {
    last_place(&file[..file.len().min(HEADER_BYTES)], b"%PDF-").is_some()
}

pub(crate) fn open(file: &[u8]) -> Result<Pdf, Refusal> {
    // The library would make do with the pages that are left.
    if last_place(file, b"%%EOF") <= last_place(file, b"endobj") {
        return Err("is a damaged PDF: it is cut off".into());
    }
    let pdf = Pdf::new(file.to_vec()).map_err(|cause| match cause {
        LoadPdfError::Decryption(_) => "is an encrypted PDF; save it without a password",
        LoadPdfError::Invalid => "is a damaged PDF",
    })?;
    let pages = pdf.pages().len();
    if !(1..=MAX_PAGES).contains(&pages) {
        return Err(format!("has {pages} pages, but may have 1 to {MAX_PAGES}").into());
    }
    let listed = catalog_entry(&pdf, "Pages").and_then(|tree| tree.get::<usize>("Count"));
    if let Some(listed) = listed.filter(|&listed| listed > pages) {
        return Err(format!("is a damaged PDF: it has {pages} of its {listed} pages").into());
    }
    Ok(pdf)
}

fn size_of(page: &Page) -> Size {
    let (width, height) = page.render_dimensions();
    let pixels = |edge: f32| ((edge / width.max(height) * PAGE_EDGE).round() as u32).max(1);
    Size { width: pixels(width), height: pixels(height) }
}

pub(crate) fn render(pdf: &Pdf, request: TileRequest) -> Result<Content, Refusal> {
    request.check_tile_count(pdf.pages().iter().map(size_of))?;
    damage::check(pdf, damage::Scope::WithImages)?;
    let (cache, has_failed) = (RenderCache::new(), Arc::new(AtomicBool::new(false)));
    let noted = has_failed.clone();
    let note = move |warning| {
        noted
            .fetch_or(matches!(warning, InterpreterWarning::ImageDecodeFailure), Ordering::Relaxed);
    };
    let settings = InterpreterSettings { warning_sink: Arc::new(note), ..Default::default() };
    let mut pictures = Vec::new();
    for (page, number) in pdf.pages().iter().zip(1..) {
        let points = page.render_dimensions();
        let Size { width, height } = request.tiling.scaled(size_of(page));
        // The library rounds sizes down.
        let scale = |pixels: u32, points: f32| (pixels as f32 + 0.01) / points;
        let (x_scale, y_scale) = (scale(width, points.0), scale(height, points.1));
        let target = PixmapSettings { x_scale, y_scale, bg_color: WHITE };
        let pixmap = hayro::render(page, &cache, &settings, &Default::default(), &target);
        let pixels = pixmap.data().iter().flat_map(|it| [it.r, it.g, it.b]).collect();
        let image = RgbImage::from_raw(width, height, pixels);
        let image = image.filter(|_| !has_failed.load(Ordering::Relaxed));
        let image = image.ok_or(format!("is a damaged PDF: page {number} cannot be drawn"))?;
        pictures.push(request.cut(image, size_of(page))?);
    }
    Ok(Content { pictures, text: text_layer::undrawn_fields(pdf) })
}
