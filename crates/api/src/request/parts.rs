//! A message's content parts: text, images and files.

use serde_json::{Value, json};

use super::Served;
use super::fields::{Field, Object};
use super::unsupported::{self, unless_one_of};
use crate::attachments::{Attachment, MAX_ATTACHMENTS, Reading};
use crate::error::ApiError;
use crate::text::TextModel;

/// In a translated part, the path that the client knows it by.
const ORIGIN: &str = "trackyard_origin";
pub(super) const DETAILS: [&str; 4] = ["auto", "low", "high", "original"];
/// In each of the three APIs.
const ATTACHED: [&str; 6] = ["image_url", "file", "input_image", "input_file", "image", "document"];

/// For each part, its text, or `None` for the next attachment.
pub(super) struct Parts<'a>(Vec<Option<&'a str>>);

fn attachment<'a>(
    part: &Object<'a>,
    kind: &str,
    model: &TextModel,
) -> Result<Attachment<'a>, ApiError> {
    let param = part.value()[ORIGIN].as_str().unwrap_or(part.path()).to_owned();
    let inner = part.require(kind)?.object()?;
    unsupported::refuse(&inner, &[("file_id", &[])])?;
    let has_low_detail = inner.one_of("detail", &DETAILS)? == Some("low");
    let (source, name) = match kind {
        "file" => (inner.require("file_data")?.string()?, inner.string("filename")?),
        _ => (inner.require("url")?.string()?, None),
    };
    Some(Attachment { param: param.clone(), source, name, has_low_detail })
        .filter(|_| kind == "file" || model.images.is_some())
        .ok_or_else(|| ApiError::invalid(&param, "is an image, but this model reads only text"))
}

impl<'a> Parts<'a> {
    pub fn read(
        content: Option<Field<'a>>,
        model: &TextModel,
        attachments: &mut Vec<Attachment<'a>>,
    ) -> Result<Self, ApiError> {
        let Some(content) = content else { return Ok(Self(Vec::new())) };
        if content.value.is_string() {
            return Ok(Self(vec![Some(content.string()?)]));
        }
        let read = |part: Field<'a>| {
            let part = part.object()?;
            match unless_one_of(&part.require("type")?, &["text", "image_url", "file"])? {
                "text" => return part.require("text")?.string().map(Some),
                kind => attachments.push(attachment(&part, kind, model)?),
            }
            let Some(excess) = attachments.get(MAX_ATTACHMENTS) else { return Ok(None) };
            let complaint = format!("is over the limit of {MAX_ATTACHMENTS} images and files");
            Err(ApiError::invalid(&excess.param, complaint))
        };
        list(&content)?.map(read).collect::<Result<_, _>>().map(Self)
    }

    /// With the model's placeholder for each picture, which needs nothing between it and the text.
    pub fn join<'r>(
        &self,
        readings: &mut impl Iterator<Item = &'r Reading>,
        served: &Served,
    ) -> String {
        let placeholder = served.text.images.as_ref().map_or("", |it| &it.placeholder);
        let (mut all, mut follows_text) = (String::new(), false);
        for part in &self.0 {
            let (text, pictures) = match part {
                Some(text) => (*text, 0),
                None => readings.next().map_or(("", 0), |it| (&it.text, it.pictures.len())),
            };
            let separator =
                if follows_text && pictures == 0 { served.text.part_separator() } else { "" };
            all.extend([separator, text, &placeholder.repeat(pictures)]);
            follows_text = pictures == 0;
        }
        all
    }
}

pub(super) fn list<'a>(
    content: &Field<'a>,
) -> Result<impl Iterator<Item = Field<'a>> + use<'a>, ApiError> {
    content.list(usize::MAX).map_err(|_| content.must_be("a string or a list of parts"))
}

/// A string, or parts of these types, which are joined by newlines.
pub(super) fn text_of(field: &Field, types: &[&str]) -> Result<String, ApiError> {
    if field.value.is_string() {
        return field.string().map(String::from);
    }
    let text = |part: Field| {
        let part = part.object()?;
        unless_one_of(&part.require("type")?, types)?;
        part.require("text")?.string().map(String::from)
    };
    Ok(list(field)?.map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Another API's content as a chat's, where `translate` takes one part.
pub(super) fn translated(
    content: &Field,
    translate: fn(&Object) -> Result<Value, ApiError>,
) -> Result<Vec<Value>, ApiError> {
    if content.value.is_string() {
        return Ok(vec![text_part(content.string()?)]);
    }
    list(content)?.map(|part| translate(&part.object()?)).collect()
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

pub(super) fn image_part(origin: &Object, url: &str, detail: Option<&str>) -> Value {
    json!({"type": "image_url", "image_url": {"url": url, "detail": detail}, ORIGIN: origin.path()})
}

pub(super) fn file_part(
    origin: &Object,
    data: &str,
    name: Option<&str>,
    detail: Option<&str>,
) -> Value {
    let file = json!({"file_data": data, "filename": name, "detail": detail});
    json!({"type": "file", "file": file, ORIGIN: origin.path()})
}

/// Of the strings in a body's images and files, which no tokenizer or template will see.
pub fn attached_bytes(body: &Value) -> usize {
    fn strings(value: &Value) -> usize {
        let members = value.as_object().into_iter().flat_map(|members| members.values());
        value.as_str().map_or(0, str::len) + members.map(strings).sum::<usize>()
    }
    fn within(value: &Value, lists: [&str; 2]) -> usize {
        let items = lists.into_iter().filter_map(|name| value[name].as_array()).flatten();
        let bytes = |item: &Value| match item["type"].as_str() {
            Some(kind) if ATTACHED.contains(&kind) && lists[0] == "content" => strings(item),
            _ => within(item, ["content", "output"]),
        };
        items.map(bytes).sum()
    }
    within(body, ["messages", "input"])
}
