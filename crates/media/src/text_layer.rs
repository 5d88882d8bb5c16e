//! A PDF's text, in the order in which it is drawn. Spaces and lines come from where glyphs stand.

use std::ops::RangeInclusive;

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, SoftMask, interpret_page,
};
use hayro::hayro_syntax::Pdf;
use hayro::kurbo::{Affine, BezPath, Point, Rect};
use icu_normalizer::ComposingNormalizerBorrowed;
use unicode_bidi::ParagraphBidiInfo;

use crate::Refusal;

/// A glyph's units in its font's size.
const EM: f64 = 1000.0;
/// Wider than any kerning, and narrower than any space.
const WORD_GAP: f64 = 0.15 * EM;
/// More than a subscript drops.
const LINE_GAP: f64 = 0.6 * EM;
/// Less than a superscript rises.
const RISE: f64 = 0.2 * EM;
/// A run that is drawn again within this distance is an outline, a shadow or a bold face.
const SAME_PLACE: f64 = 0.125 * EM;
/// Ligatures, and the shapes that Arabic letters take in a word.
const PRESENTATION_FORMS: RangeInclusive<char> = '\u{fb00}'..='\u{fefc}';

#[derive(Default)]
struct Reader {
    text: String,
    /// From the page to the last glyph's units, and that glyph's width.
    last: Option<(Affine, f64)>,
    /// The same for the first glyph of the last run, and that run's codes.
    last_run: Option<(Affine, Vec<u32>)>,
    has_images: bool,
}

impl Reader {
    fn add(&mut self, glyph: &Glyph, place: Affine) {
        let Some(letters) = glyph.as_unicode() else { return };
        if let Some((to_last, width)) = self.last {
            let Point { x, y } = to_last * (place * Point::ZERO);
            if y.abs() > LINE_GAP {
                self.text.push('\n');
            } else if y > RISE && (to_last * place).determinant() < 0.9 {
                self.text.push('^');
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
        let Some(first) = run.glyphs().first() else { return };
        let start = props.transform * first.transform();
        let codes: Vec<_> = run.glyphs().iter().map(|it| it.char_code()).collect();
        let is_repeated = self.last_run.as_ref().is_some_and(|(to_last, last_codes)| {
            (*to_last * start).translation().length() < SAME_PLACE && *last_codes == codes
        });
        self.last_run = Some((start.inverse(), codes));
        if !is_repeated {
            run.glyphs().iter().for_each(|it| self.add(it, props.transform * it.transform()));
        }
    }

    fn draw_image(&mut self, _: Image<'_, '_>, _: ImageDrawProps<'_>) {
        self.has_images = true;
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'_>, _: &DrawMode) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'_>>, _: BlendMode) {}
    fn pop_transparency_group(&mut self) {}
}

/// Every script is drawn from left to right, and reordering a line again undoes that.
fn as_typed(line: &str) -> String {
    let (ordered, plain) =
        (ParagraphBidiInfo::new(line, None), ComposingNormalizerBorrowed::new_nfkc());
    let mut typed = String::new();
    for letter in ordered.reorder_line(0..line.len()).chars() {
        match PRESENTATION_FORMS.contains(&letter) {
            true => typed.extend(plain.normalize_iter(std::iter::once(letter))),
            false => typed.push(letter),
        }
    }
    typed + "\n"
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
        let note = match reader.text.trim() {
            "" => " has no text layer",
            _ if reader.has_images => ", without its images",
            _ => "",
        };
        all += &format!("[page {number}{note}]\n");
        all.extend(reader.text.trim().lines().filter(|line| !line.is_empty()).map(as_typed));
        if all.len() > room_bytes {
            return Err(format!("has more text than the {room_bytes} bytes that are left").into());
        }
    }
    let is_a_scan = "is a PDF without a text layer, such as a scan, but this model reads only text";
    if has_text { Ok(all) } else { Err(is_a_scan.into()) }
}
