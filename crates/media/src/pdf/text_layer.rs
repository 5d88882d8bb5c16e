//! A PDF's text, line by line in the order of drawing, with each form field beside its label.

use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, InterpreterSettings, RenderContent, SoftMask, interpret_page,
};
use hayro::hayro_syntax::Pdf;
use hayro::hayro_syntax::object::Dict;
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{Affine, BezPath, Point, Rect, Shape};

use super::damage;
use super::form::{self, Field};
use super::line::{Cluster, EM, Line};
use super::objects::text_at;
use crate::refusal::{Refusal, check_text_size};

/// A run that is drawn again within this distance is an outline, a shadow or a bold face.
const SAME_PLACE: f64 = 0.125 * EM;

/// Collects the glyphs that a page draws.
#[derive(Default)]
struct GlyphCollector {
    clusters: Vec<Cluster>,
    /// The transform from the page to the units of the last run's first glyph, and that run's
    /// codes.
    last_run: Option<(Affine, Vec<u32>)>,
    /// The first cluster's index and the `ActualText` of each open span of marked content.
    spans: Vec<(usize, Option<String>)>,
    has_images: bool,
}

impl GlyphCollector {
    fn of<'a>(page: &Page<'a>, cache: &InterpreterCache<'a>, content: RenderContent) -> Self {
        let (bounds, mut collector) = (page.intersected_crop_box(), Self::default());
        let bounds = Rect::new(bounds.x0, bounds.y0, bounds.x1, bounds.y1);
        let settings = InterpreterSettings { render_content: content, ..Default::default() };
        let mut context = Context::new(Affine::IDENTITY, bounds, cache, page.xref(), settings);
        interpret_page(page, &mut context, &mut collector);
        collector
    }

    fn add(&mut self, glyph: &Glyph, transform: Affine) {
        let text = match glyph.as_unicode() {
            Some(BfString::Char(letter)) => letter.into(),
            Some(BfString::String(letters)) => letters,
            None => String::new(),
        };
        let width = match glyph {
            Glyph::Outline(glyph) => glyph.advance_width(),
            Glyph::Type3(glyph) => glyph.advance_width(),
        };
        let width = width.map_or(EM, f64::from);
        let mut cluster = Cluster { text, transform, width, middle: width / 2.0 };
        if let Glyph::Outline(glyph) = glyph
            && cluster.is_mark()
        {
            cluster.middle = glyph.outline().bounding_box().center().x;
        }
        self.clusters.push(cluster);
    }
}

impl Device<'_> for GlyphCollector {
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

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict<'_>>) {
        let text = properties.and_then(|it| text_at(it, "ActualText"));
        self.spans.push((self.clusters.len(), text));
    }

    /// Replaces a span's glyphs with the text that the file gives for them.
    fn end_marked_content(&mut self) {
        let Some((start, Some(text))) = self.spans.pop() else { return };
        let glyphs = self.clusters.split_off(start);
        let Some(first) = glyphs.iter().find(|it| it.width > 0.0).or(glyphs.first()) else {
            return;
        };
        let edges = glyphs.iter().filter(|it| it.width > 0.0).map(|it| {
            let left = first.offset_of(it.transform).x;
            (left, left + it.width)
        });
        let (left, right) = edges
            .fold((0.0, first.width), |all: (f64, f64), it| (all.0.min(it.0), all.1.max(it.1)));
        let transform = first.transform * Affine::translate((left, 0.0));
        self.clusters.push(Cluster { text, transform, width: right - left, middle: first.middle });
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

fn lines_of(clusters: impl IntoIterator<Item = Cluster>) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for cluster in clusters.into_iter().filter(|it| !it.text.is_empty()) {
        match lines.last_mut().filter(|line| line.continues_with(&cluster)) {
            Some(line) => line.push(cluster),
            None => lines.push(Line::new(cluster)),
        }
    }
    lines
}

struct PageText {
    lines: Vec<Line>,
    /// The fields of a page that has no line to put them in.
    loose_fields: Vec<String>,
    has_images: bool,
}

impl PageText {
    fn of<'a>(page: &Page<'a>, cache: &InterpreterCache<'a>, fields: Vec<Field>) -> Self {
        let printed = GlyphCollector::of(page, cache, RenderContent::PAGE);
        let mut annotated = GlyphCollector::of(page, cache, RenderContent::ANNOTATIONS);
        let (mut lines, mut loose_fields) = (lines_of(printed.clusters), Vec::new());
        for Field { area, name, value, .. } in fields {
            let is_inside =
                |it: &mut Cluster| area.contains(it.transform * Point::new(it.middle, EM / 4.0));
            let appearance = lines_of(annotated.clusters.extract_if(.., is_inside));
            let appearance: Vec<_> = appearance.into_iter().map(Line::into_text).collect();
            let value = value.unwrap_or_else(|| appearance.join("\n")).replace("\r\n", "\n");
            let text = format!("[{name}: {}]", value.replace('\r', "\n").trim());
            let distances = lines.iter_mut().map(|line| (line.distance_to(area), line));
            match distances.min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((_, label)) => label.add_field(area, text),
                None => loose_fields.push(text),
            }
        }
        lines.extend(lines_of(annotated.clusters));
        Self { lines, loose_fields, has_images: printed.has_images || annotated.has_images }
    }

    fn into_text(self) -> String {
        let lines = self.lines.into_iter().map(Line::into_text).chain(self.loose_fields);
        lines.filter(|line| !line.is_empty()).map(|line| line + "\n").collect()
    }
}

fn xfa_section(pdf: &Pdf) -> String {
    form::xfa_data(pdf).map(|xml| format!("[form data]\n{}\n", xml.trim())).unwrap_or_default()
}

pub(crate) fn text(pdf: &Pdf, max_text_bytes: usize) -> Result<String, Refusal> {
    damage::check(pdf, damage::Scope::Text)?;
    let (cache, mut all) = (InterpreterCache::new(), xfa_section(pdf));
    let mut has_text = !all.is_empty();
    for (page, number) in pdf.pages().iter().zip(1..) {
        let page = PageText::of(page, &cache, form::fields(pdf, page));
        let (has_images, text) = (page.has_images, page.into_text());
        has_text |= !text.is_empty();
        let note = match &*text {
            "" => " has no text layer",
            _ if has_images => ", without its images",
            _ => "",
        };
        all += &format!("[page {number}{note}]\n{text}");
        check_text_size(&all, max_text_bytes)?;
    }
    let is_a_scan = "is a PDF without a text layer, such as a scan";
    if has_text { Ok(all) } else { Err(Refusal::NoText(is_a_scan.into())) }
}

/// Returns the labels and values of the fields on those pages whose pictures would not show them
/// all.
pub(super) fn undrawn_fields(pdf: &Pdf) -> String {
    let (cache, mut all) = (InterpreterCache::new(), xfa_section(pdf));
    for (page, number) in pdf.pages().iter().zip(1..) {
        let fields = form::fields(pdf, page);
        if fields.iter().any(|field| !field.is_drawn) {
            let mut page = PageText::of(page, &cache, fields);
            page.lines.retain(Line::has_fields);
            all += &format!("[form fields of page {number}]\n{}", page.into_text());
        }
    }
    all
}
