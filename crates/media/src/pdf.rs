//! Opens a PDF, and renders its pages.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use flate2::bufread::ZlibDecoder;
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::{Array, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{Filter, LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache};
use image::RgbImage;

use crate::tiling::Size;
use crate::{Picture, Refusal, Tiling, check_room};

const MAX_PAGES: usize = 500;
/// Readers accept a header that starts this far in.
const HEADER_BYTES: usize = 1024;
/// A page counts as an image of this long an edge, before that is scaled as any other.
const PAGE_EDGE: f32 = 2048.0;

fn last_place(file: &[u8], word: &[u8]) -> Option<usize> {
    file.windows(word.len()).rposition(|it| it == word)
}

pub(crate) fn is_pdf(file: &[u8]) -> bool {
    last_place(&file[..file.len().min(HEADER_BYTES)], b"%PDF-").is_some()
}

/// The library passes over what it cannot unpack, and ignores a wrong checksum.
fn is_damaged(page: &Page) -> bool {
    let several = page.raw().get::<Array>(b"Contents");
    let several = several.iter().flat_map(|all| all.iter::<Stream>());
    page.raw().get::<Stream>(b"Contents").into_iter().chain(several).any(|stream| {
        let packed = stream.raw_data();
        let unpack = || io::copy(&mut ZlibDecoder::new(&packed[..]), &mut io::sink());
        match stream.filters().first() {
            _ if packed.is_empty() => false,
            Some(Filter::FlateDecode) => unpack().is_err(),
            _ => stream.decoded().is_err(),
        }
    })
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
    match pdf.pages().iter().position(is_damaged) {
        Some(index) => Err(format!("is a damaged PDF: page {} does not unpack", index + 1).into()),
        None => Ok(pdf),
    }
}

fn size_of(page: &Page) -> Size {
    let (width, height) = page.render_dimensions();
    let pixels = |edge: f32| ((edge / width.max(height) * PAGE_EDGE).round() as u32).max(1);
    (pixels(width), pixels(height))
}

pub(crate) fn render(pdf: &Pdf, tiling: Tiling, room: usize) -> Result<Vec<Picture>, Refusal> {
    check_room(pdf.pages().iter().map(|page| tiling.count(size_of(page))).sum(), room)?;
    let (cache, has_failed) = (RenderCache::new(), Arc::new(AtomicBool::new(false)));
    let noted = has_failed.clone();
    let note = move |warning| {
        noted
            .fetch_or(matches!(warning, InterpreterWarning::ImageDecodeFailure), Ordering::Relaxed);
    };
    let settings = InterpreterSettings { warning_sink: Arc::new(note), ..Default::default() };
    let mut pictures = Vec::new();
    for (page, number) in pdf.pages().iter().zip(1..) {
        let (points, (width, height)) = (page.render_dimensions(), tiling.scaled(size_of(page)));
        // The library rounds sizes down.
        let scale = |pixels: u32, points: f32| (pixels as f32 + 0.01) / points;
        let (x_scale, y_scale) = (scale(width, points.0), scale(height, points.1));
        let target = PixmapSettings { x_scale, y_scale, bg_color: WHITE };
        let pixmap = hayro::render(page, &cache, &settings, &Default::default(), &target);
        let pixels = pixmap.data().iter().flat_map(|it| [it.r, it.g, it.b]).collect();
        let image = RgbImage::from_raw(width, height, pixels);
        let image = image.filter(|_| !has_failed.load(Ordering::Relaxed));
        let image = image.ok_or(format!("is a damaged PDF: page {number} cannot be drawn"))?;
        pictures.push(tiling.cut(image, size_of(page))?);
    }
    Ok(pictures)
}
