//! A line of a PDF's text: from glyphs where they stand to characters as they were typed.

use std::ops::RangeInclusive;

use hayro::kurbo::{Affine, Point, Rect};
use icu_normalizer::ComposingNormalizerBorrowed;
use unicode_bidi::{BidiClass, Level, ParagraphBidiInfo, bidi_class};

/// The size of a font, in a glyph's units.
pub(super) const EM: f64 = 1000.0;
/// The gap that separates words. It is wider than any kerning, and narrower than any space.
const WORD_GAP: f64 = 0.15 * EM;
/// The vertical distance that starts a new line. It is more than a subscript drops.
const LINE_GAP: f64 = 0.6 * EM;
/// The rise that marks a superscript. It is less than a superscript rises.
const RISE: f64 = 0.2 * EM;
/// The height of the middle of a line's letters.
const MIDDLE: f64 = 0.35 * EM;
/// A label may stand this many times further beside its field than above or below it.
const ROW_PREFERENCE: f64 = 20.0;
/// Ligatures, and the shapes that Arabic letters take in a word.
const PRESENTATION_FORMS: RangeInclusive<char> = '\u{fb00}'..='\u{fefc}';
const BRACKETS: [(&str, &str); 3] = [("(", ")"), ("[", "]"), ("{", "}")];

/// The text of one glyph, or of several that the file spells out together.
pub(super) struct Cluster {
    pub text: String,
    /// The transform from the glyph's units to the page.
    pub transform: Affine,
    pub width: f64,
    /// Where the middle of the glyph's ink lies along its baseline.
    pub middle: f64,
}

fn is_right_to_left(letter: char) -> bool {
    matches!(bidi_class(letter), BidiClass::R | BidiClass::AL)
}

impl Cluster {
    /// Returns whether this is an accent or a vowel sign, which stands on another glyph.
    pub fn is_mark(&self) -> bool {
        !self.text.is_empty() && self.text.chars().all(|it| bidi_class(it) == BidiClass::NSM)
    }

    /// Returns where `next` starts, in this cluster's units.
    pub fn offset_of(&self, next: Affine) -> Point {
        self.transform.inverse() * (next * Point::ZERO)
    }

    fn separator(&self, next: &Self) -> Option<&'static str> {
        let Point { x, y } = self.offset_of(next.transform);
        if y > RISE && (self.transform.inverse() * next.transform).determinant() < 0.9 {
            return Some("^");
        }
        (x - self.width > WORD_GAP || x < -EM).then_some(" ")
    }
}

pub(super) struct Line {
    /// The transform from the page to the units of the line's first glyph, in which the line is
    /// measured.
    frame: Affine,
    /// The line's clusters, in the order of drawing.
    clusters: Vec<Cluster>,
    extent: (f64, f64),
    /// Form fields as text, each with the middle of its box.
    fields: Vec<(f64, String)>,
}

impl Line {
    pub fn new(first: Cluster) -> Self {
        let (frame, extent) = (first.transform.inverse(), (0.0, first.width));
        Self { frame, clusters: vec![first], extent, fields: Vec::new() }
    }

    fn along(&self, cluster: &Cluster, x: f64) -> f64 {
        (self.frame * (cluster.transform * Point::new(x, 0.0))).x
    }

    pub fn continues_with(&self, next: &Cluster) -> bool {
        let last = self.clusters.iter().rfind(|it| !it.is_mark());
        let reach = if next.is_mark() { EM } else { LINE_GAP };
        last.or(self.clusters.last())
            .is_some_and(|it| it.offset_of(next.transform).y.abs() <= reach)
    }

    pub fn push(&mut self, cluster: Cluster) {
        let (start, end) = (self.along(&cluster, 0.0), self.along(&cluster, cluster.width));
        self.extent = (self.extent.0.min(start), self.extent.1.max(end));
        self.clusters.push(cluster);
    }

    /// Returns how badly this line fits as the label of a field with that area.
    pub fn distance_to(&self, area: Rect) -> f64 {
        let area = self.frame.transform_rect_bbox(area);
        let beside = (area.x0 - self.extent.1).max(self.extent.0 - area.x1).max(0.0);
        let across = (area.y0 - MIDDLE).max(MIDDLE - area.y1).max(0.0);
        (beside + ROW_PREFERENCE * across) / self.frame.determinant().abs().sqrt()
    }

    pub fn add_field(&mut self, area: Rect, text: String) {
        let middle = (self.frame * area.center()).x;
        self.fields.insert(self.fields.partition_point(|it| it.0 <= middle), (middle, text));
    }

    pub fn has_fields(&self) -> bool {
        !self.fields.is_empty()
    }

    /// Sorts the clusters from left to right, and joins each mark to its letter. Writers draw
    /// right-to-left text in either direction, so the order of drawing says nothing about it.
    fn sort(&mut self) {
        let (marks, mut letters): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.clusters).into_iter().partition(Cluster::is_mark);
        letters.sort_by(|a, b| self.along(a, 0.0).total_cmp(&self.along(b, 0.0)));
        for mark in marks {
            let middle = self.along(&mark, mark.middle);
            let index = letters.partition_point(|it| self.along(it, 0.0) <= middle);
            if let Some(letter) = letters.get_mut(index.saturating_sub(1)) {
                letter.text += &mark.text;
            }
        }
        self.clusters = letters;
    }

    /// Returns the texts of the clusters, with spaces and fields between them.
    fn pieces(&self) -> Vec<&str> {
        let (mut pieces, mut fields) = (Vec::new(), self.fields.iter().peekable());
        let mut last: Option<&Cluster> = None;
        for cluster in &self.clusters {
            pieces.extend(last.filter(|_| !cluster.is_mark()).and_then(|it| it.separator(cluster)));
            while pieces.last().is_none_or(|it| *it == " ")
                && let Some((_, field)) = fields.next_if(|it| it.0 < self.along(cluster, 0.0))
            {
                pieces.extend([field, " "]);
            }
            pieces.push(&cluster.text);
            last = if cluster.is_mark() { last } else { Some(cluster) };
        }
        pieces.extend(fields.flat_map(|(_, field)| [" ", field]));
        pieces.retain(|it| !it.is_empty());
        pieces.dedup_by(|next, last| *next == " " && last.ends_with(' '));
        pieces
    }

    pub fn into_text(mut self) -> String {
        let letters = || self.clusters.iter().flat_map(|it| it.text.chars());
        let leftward = letters().filter(|&it| is_right_to_left(it)).count();
        let rightward = letters().filter(|&it| bidi_class(it) == BidiClass::L).count();
        let drawn = match leftward {
            0 => self.pieces().concat(),
            _ => {
                self.sort();
                // Latin words are common in right-to-left text, and longer than its own.
                as_typed(&self.pieces(), 2 * leftward >= rightward)
            }
        };
        let (plain, mut text) = (ComposingNormalizerBorrowed::new_nfkc(), String::new());
        for letter in drawn.trim().chars() {
            match PRESENTATION_FORMS.contains(&letter) {
                true => text.extend(plain.normalize_iter(std::iter::once(letter))),
                false => text.push(letter),
            }
        }
        text
    }
}

/// Reorders pieces that stand from left to right by the bidirectional algorithm, which undoes its
/// own work. The characters within a piece, such as a ligature's, are in typed order already.
fn as_typed(pieces: &[&str], is_leftward: bool) -> String {
    let initials: String = pieces.iter().filter_map(|piece| piece.chars().next()).collect();
    let base = if is_leftward { Level::rtl() } else { Level::ltr() };
    let levels =
        ParagraphBidiInfo::new(&initials, Some(base)).reordered_levels_per_char(0..initials.len());
    let order = ParagraphBidiInfo::reorder_visual(&levels);
    let mut typed: Vec<_> = order.into_iter().map(|it| (pieces[it], levels[it].is_rtl())).collect();
    // Some writers name a mirrored bracket by its shape, and others by the key that was typed.
    for (open, close) in BRACKETS {
        let is_mirrored = |it: &&mut (&str, bool)| it.1 && [open, close].contains(&it.0);
        let mut brackets: Vec<_> =
            typed.iter_mut().filter(is_mirrored).map(|it| &mut it.0).collect();
        if matches!(&brackets[..], [first, .., last] if (**first, **last) == (close, open)) {
            brackets.iter_mut().for_each(|it| **it = if **it == open { close } else { open });
        }
    }
    typed.into_iter().map(|(piece, _)| piece).collect()
}
