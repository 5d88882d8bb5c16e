//! A PDF's text, in the order in which it is drawn. Spaces and lines come from where glyphs stand.

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, SoftMask, interpret_page,
};
use hayro::hayro_syntax::Pdf;
use hayro::kurbo::{Affine, BezPath, Point, Rect};

use crate::Refusal;

/// A glyph's units in its font's size.
const EM: f64 = 1000.0;
/// Wider than any kerning, and narrower than any space.
const WORD_GAP: f64 = 0.15 * EM;
/// More than a subscript drops.
const LINE_GAP: f64 = 0.6 * EM;

#[derive(Default)]
struct Reader {
    text: String,
    /// From the page to the last glyph's units, and that glyph's width.
    last: Option<(Affine, f64)>,
    /// Where the last run began, and its length.
    last_run: Option<(Affine, usize)>,
}

impl Reader {
    fn add(&mut self, glyph: &Glyph, place: Affine) {
        let Some(letters) = glyph.as_unicode() else { return };
        if let Some((to_last, width)) = self.last {
            let Point { x, y } = to_last * (place * Point::ZERO);
            if y.abs() > LINE_GAP {
                self.text.push('\n');
            } else if (x - width > WORD_GAP || x < -EM) && !self.text.ends_with(' ') {
                self.text.push(' ');
            }
        }
        match letters {
            BfString::Char(' ') if self.text.ends_with(' ') => {}
            BfString::Char(letter) => self.text.push(letter),
            BfString::String(letters) => self.text.push_str(&letters),
        }
        let width = match glyph {
            Glyph::Outline(glyph) => glyph.advance_width(),
            Glyph::Type3(glyph) => glyph.advance_width(),
        };
        self.last = Some((place.inverse(), width.map_or(EM, f64::from)));
    }
}

impl Device<'_> for Reader {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, '_>, props: DrawProps<'_>, _: &DrawMode) {
        let start = run.glyphs().first().map(|it| props.transform * it.transform());
        let this = start.map(|start| (start, run.glyphs().len()));
        // Outlined text comes twice.
        if std::mem::replace(&mut self.last_run, this) != this {
            run.glyphs().iter().for_each(|it| self.add(it, props.transform * it.transform()));
        }
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'_>, _: &DrawMode) {}
    fn draw_image(&mut self, _: Image<'_, '_>, _: ImageDrawProps<'_>) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'_>>, _: BlendMode) {}
    fn pop_transparency_group(&mut self) {}
}

pub(crate) fn of(pdf: &Pdf, room_bytes: usize) -> Result<String, Refusal> {
    let (cache, mut all, mut has_text) = (InterpreterCache::new(), String::new(), false);
    for (page, number) in pdf.pages().iter().zip(1..) {
        let (bounds, mut reader) = (page.intersected_crop_box(), Reader::default());
        let bounds = Rect::new(bounds.x0, bounds.y0, bounds.x1, bounds.y1);
        let mut context =
            Context::new(Affine::IDENTITY, bounds, &cache, pdf.xref(), Default::default());
        interpret_page(page, &mut context, &mut reader);
        has_text |= !reader.text.trim().is_empty();
        all += &match reader.text.trim() {
            "" => format!("[page {number} has no text layer]\n"),
            text => format!("[page {number}]\n{text}\n"),
        };
        if all.len() > room_bytes {
            return Err(format!("has more text than the {room_bytes} bytes that are left").into());
        }
    }
    let is_a_scan = "is a PDF without a text layer, such as a scan, but this model reads only text";
    if has_text { Ok(all) } else { Err(is_a_scan.into()) }
}
