//! The fields of a PDF form. Their values are stored apart from what a page draws.

use std::iter::successors;

use hayro::hayro_syntax::Pdf;
use hayro::hayro_syntax::object::{Array, Dict, Name, Object, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::Rect;

use super::objects::{catalog_entry, text_at, text_string};

/// The annotation flags Hidden and NoView.
const UNSEEN: u32 = 1 << 1 | 1 << 5;
const PASSWORD: u32 = 1 << 13;
const RADIO: u32 = 1 << 15;
const PUSH_BUTTON: u32 = 1 << 16;
/// The limit on a chain of parents, since a damaged file's parents can form a loop.
const MAX_DEPTH: usize = 32;
/// The state of a box that is not ticked.
const OFF: &str = "Off";

pub(super) struct Field {
    pub area: Rect,
    pub name: String,
    /// The field's value, or `None` if it is empty or only its appearance holds the value.
    pub value: Option<String>,
    /// Whether a picture of the page can be trusted to show the value.
    pub is_drawn: bool,
}

/// A widget and the fields above it, from which it inherits.
struct Widget<'a>(Vec<Dict<'a>>);

fn texts(object: Object) -> Vec<String> {
    match object {
        Object::String(text) => vec![text_string(&text)],
        Object::Name(name) => vec![String::from_utf8_lossy(&name).into()],
        Object::Number(number) => vec![number.as_f64().to_string()],
        Object::Stream(stream) => Vec::from_iter(stream.decoded().map(|it| text_string(&it))),
        Object::Array(array) => {
            let flat = array.iter::<Object>().filter(|it| !matches!(it, Object::Array(_)));
            flat.flat_map(texts).collect()
        }
        _ => Vec::new(),
    }
}

impl<'a> Widget<'a> {
    fn inherited(&self, key: &str) -> Option<Object<'a>> {
        self.0.iter().find_map(|dict| dict.get(key))
    }

    fn texts(&self, key: &str) -> Vec<String> {
        self.inherited(key).map(texts).unwrap_or_default()
    }

    fn has_flag(&self, flag: u32) -> bool {
        self.0.iter().find_map(|dict| dict.get::<u32>("Ff")).is_some_and(|it| it & flag != 0)
    }

    fn appearance(&self) -> Option<Object<'a>> {
        self.0[0].get::<Dict>("AP")?.get("N")
    }

    /// Returns each option's stored value and then, if that differs, its text.
    fn options(&self) -> Vec<Vec<String>> {
        let options = self.inherited("Opt").and_then(Object::into_array);
        options.iter().flat_map(|all| all.iter::<Object>().map(texts)).collect()
    }

    /// Returns the value of a text field or a list.
    fn written(&self) -> Option<String> {
        let options = self.options();
        let shown = |value: String| {
            let option = options.iter().find(|option| option.first() == Some(&value));
            option.and_then(|option| option.last().cloned()).unwrap_or(value)
        };
        let by_key = |key| self.texts(key).into_iter().map(shown).collect::<Vec<_>>().join(", ");
        // Rich text usually repeats the plain value, but may stand alone.
        ["V", "RV"].into_iter().map(by_key).find(|value| !value.trim().is_empty())
    }

    /// Returns the state that a box or a radio button has when it is ticked.
    fn on_state(&self) -> Option<String> {
        let states = self.appearance()?.into_dict()?;
        states.keys().flat_map(|it| texts(Object::Name(it))).find(|state| state != OFF)
    }

    fn field(&self, needs_appearances: bool) -> Option<Field> {
        let [left, bottom, right, top] = self.0[0].get::<[f64; 4]>("Rect")?;
        let area = Rect::new(left, bottom, right, top).abs();
        let named = |key| self.0.iter().filter_map(|it| text_at(it, key)).find(|it| !it.is_empty());
        let mut name = named("TU").or_else(|| named("T")).unwrap_or_else(|| "field".into());
        let (value, is_drawn) = match self.inherited("FT")?.into_name()?.as_str() {
            _ if self.has_flag(PUSH_BUTTON) => return None,
            "Btn" => {
                let is_on = |state: &String| !state.is_empty() && state != OFF;
                let (on_state, is_radio) = (self.on_state(), self.has_flag(RADIO));
                // Some programs set only the field's value, and others only the widget's state.
                let is_shown_on = self.texts("AS").iter().any(is_on);
                let is_chosen = match &on_state {
                    Some(state) => self.texts("V").contains(state),
                    None => !is_radio && self.texts("V").iter().any(is_on),
                };
                name.extend(on_state.iter().filter(|_| is_radio).map(|it| format!(", {it}")));
                let is_ticked = is_shown_on || is_chosen;
                let is_drawn = !is_ticked || is_shown_on && self.appearance().is_some();
                (Some(if is_ticked { "ticked" } else { "not ticked" }.into()), is_drawn)
            }
            "Sig" => {
                (self.inherited("V").and_then(Object::into_dict).map(|_| "signed".into()), true)
            }
            _ => {
                let value = self.written().filter(|_| !self.has_flag(PASSWORD));
                let is_drawn = value.is_none() || self.appearance().is_some() && !needs_appearances;
                (value, is_drawn)
            }
        };
        Some(Field { area, name, value, is_drawn })
    }
}

pub(super) fn fields(pdf: &Pdf, page: &Page) -> Vec<Field> {
    let form = catalog_entry(pdf, "AcroForm");
    let needs_appearances = form.and_then(|it| it.get("NeedAppearances")).unwrap_or(false);
    let is_seen_widget = |it: &Dict| {
        it.get::<Name>("Subtype").is_some_and(|kind| kind.as_str() == "Widget")
            && it.get::<u32>("F").unwrap_or(0) & UNSEEN == 0
    };
    let field = |widget| {
        let chain = successors(Some(widget), |it: &Dict| it.get("Parent")).take(MAX_DEPTH);
        Widget(chain.collect()).field(needs_appearances)
    };
    let annotations = page.raw().get::<Array>("Annots");
    let annotations = annotations.iter().flat_map(|all| all.iter::<Dict>());
    annotations.filter(is_seen_widget).filter_map(field).collect()
}

/// Returns the XML with the values of an XFA form that has no ordinary fields to repeat them.
pub(super) fn xfa_data(pdf: &Pdf) -> Option<String> {
    let form = catalog_entry(pdf, "AcroForm")?;
    if form.get::<Array>("Fields").is_some_and(|all| all.raw_iter().next().is_some()) {
        return None;
    }
    let packets = form.get::<Array>("XFA");
    let packets =
        packets.iter().flat_map(|all| all.iter::<Object>()).filter_map(Object::into_stream);
    form.get::<Stream>("XFA").into_iter().chain(packets).find_map(|packet| {
        let xml = String::from_utf8_lossy(&packet.decoded().ok()?).into_owned();
        let (_, data) = xml.split_once("<xfa:datasets")?.1.split_once('>')?;
        Some(data.split("</xfa:datasets").next()?.replace("\n>", ">").replace("\n/>", "/>"))
    })
}
