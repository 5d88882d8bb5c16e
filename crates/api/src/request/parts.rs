//! A message's content parts: text, images and files.

use std::mem::take;

use serde_json::{Value, json};

use super::fields::{Field, Object};
use super::unsupported::{self, unless_one_of};
use crate::attachments::{Attachment, DecodedFile, READS_ONLY_TEXT};
use crate::error::{ApiError, UNSUPPORTED};
use crate::text::TextModel;

/// The key under which a translated part has the path that the client knows it by.
const ORIGIN: &str = "trackyard_origin";
/// The key under which an untranslatable part has the parameter to blame and the complaint.
const REFUSAL: &str = "trackyard_refusal";
/// The key that marks a translated text that a file or a tool has written, in a message of any
/// role.
const FOREIGN: &str = "trackyard_foreign";
pub(super) const DETAILS: [&str; 4] = ["auto", "low", "high", "original"];
/// The types of the parts that hold an image or a file, in all three APIs.
const ATTACHED: [&str; 6] = ["image_url", "file", "input_image", "input_file", "image", "document"];
/// The types of parts that are skipped. Clients that bridge two APIs leave them in an answer,
/// beside the fields that say the same.
const REPEATED: [&str; 4] = ["thinking", "redacted_thinking", "reasoning", "tool_use"];

/// Who has written a message.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// The user, in a message that has no answer yet. Only here is an unusable part refused.
    Question,
    Person,
    /// The model or a tool.
    Machine,
}

enum Part<'a> {
    Text(&'a str),
    /// The next of the request's attachments.
    Attached,
    /// A note, or foreign text.
    Read(DecodedFile),
}

/// The content of one message.
pub(super) struct Parts<'a> {
    parts: Vec<Part<'a>>,
    source: Source,
}

fn attachment<'a>(
    part: &Object<'a>,
    kind: &str,
    is_fresh: bool,
    model: &TextModel,
) -> Result<Attachment<'a>, ApiError> {
    let param = part.value()[ORIGIN].as_str().unwrap_or(part.path()).to_owned();
    let inner = part.require(kind)?.object()?;
    unsupported::refuse(&inner, &[("file_id", &[])])?;
    let has_low_detail = inner.one_of("detail", &DETAILS)? == Some("low");
    let is_image = kind != "file";
    let (source, name) = match is_image {
        true => (inner.require("url")?.string()?, None),
        false => (inner.require("file_data")?.string()?, inner.string("filename")?),
    };
    if is_image && model.images.is_none() {
        return Err(ApiError::invalid(&param, format!("is an image, but {READS_ONLY_TEXT}"))
            .of_attachment(true));
    }
    Ok(Attachment { param, source, name, has_low_detail, is_image, is_fresh })
}

impl<'a> Parts<'a> {
    pub fn read(
        content: Option<Field<'a>>,
        source: Source,
        model: &TextModel,
        attachments: &mut Vec<Attachment<'a>>,
    ) -> Result<Self, ApiError> {
        let (mut parts, is_fresh) = (Vec::new(), source == Source::Question);
        let Some(content) = content else { return Ok(Self { parts, source }) };
        if content.value.is_string() {
            return Ok(Self { parts: vec![Part::Text(content.string()?)], source });
        }
        for part in list(&content)? {
            let part = part.object()?;
            let kind = part.require("type")?;
            let attached =
                match (kind.string()?, part.value()[REFUSAL].as_array().map(|it| &it[..])) {
                    (_, Some([Value::String(param), Value::String(complaint)])) => {
                        Err(ApiError::invalid(param, complaint).with_code(UNSUPPORTED))
                    }
                    (name @ ("text" | "refusal"), _) => {
                        let text = part.require(name)?.string()?;
                        parts.push(match part.value().get(FOREIGN) {
                            Some(_) => Part::Read(DecodedFile {
                                text: text.into(),
                                ..DecodedFile::default()
                            }),
                            None => Part::Text(text),
                        });
                        continue;
                    }
                    (name, _) if source == Source::Machine && REPEATED.contains(&name) => continue,
                    _ => unless_one_of(&kind, &["text", "image_url", "file"])
                        .and_then(|kind| attachment(&part, kind, is_fresh, model)),
                };
            parts.push(match attached.map(|attachment| attachments.push(attachment)) {
                Ok(()) => Part::Attached,
                Err(error) if is_fresh => return Err(error),
                Err(error) if error.is_unsupported() => {
                    Part::Read(DecodedFile::note("is of a kind that this server cannot read"))
                }
                Err(error) => Part::Read(DecodedFile::note(error.complaint())),
            });
        }
        Ok(Self { parts, source })
    }

    /// Returns the message's text and its own decoded files. The text has the model's placeholder
    /// for each picture, which needs nothing between it and other text.
    pub fn join(
        self,
        decoded_files: &mut impl Iterator<Item = DecodedFile>,
        model: &TextModel,
    ) -> (String, Vec<DecodedFile>) {
        let placeholder = model.images.as_ref().map_or("", |it| &it.placeholder);
        let escaper =
            if self.source == Source::Machine { &model.foreign_text } else { &model.own_text };
        // Text is escaped in whole runs, since two parts together can spell a token.
        let (mut all, mut run) = (String::new(), String::new());
        let mut own = Vec::new();
        let mut follows_text = false;
        for part in self.parts {
            let decoded_file = match part {
                Part::Text(text) => Err(text),
                Part::Attached => Ok(decoded_files.next().unwrap_or_default()),
                Part::Read(decoded_file) => Ok(decoded_file),
            };
            let pictures = decoded_file.as_ref().map_or(0, |it| it.pictures.len());
            run.push_str(if follows_text && pictures == 0 { model.part_separator() } else { "" });
            match decoded_file {
                Err(text) => run.push_str(text),
                Ok(mut decoded_file) => {
                    all += &escaper.text(&take(&mut run));
                    all += &model.foreign_text.text(&take(&mut decoded_file.text));
                    all += &placeholder.repeat(pictures);
                    own.push(decoded_file);
                }
            }
            follows_text = pictures == 0;
        }
        (all + &escaper.text(&run), own)
    }
}

pub(super) fn list<'a>(
    content: &Field<'a>,
) -> Result<impl Iterator<Item = Field<'a>> + use<'a>, ApiError> {
    content.list(usize::MAX).map_err(|_| content.must_be("a string or a list of parts"))
}

/// Reads a string, or a list of parts of these types, whose texts are joined by newlines.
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

/// Translates another API's content into a chat's. `translate` takes one part.
pub(super) fn translated(
    content: &Field,
    mut translate: impl FnMut(&Object) -> Result<Value, ApiError>,
) -> Result<Vec<Value>, ApiError> {
    if content.value.is_string() {
        return Ok(vec![text_part(content.string()?)]);
    }
    list(content)?
        .map(|part| part.object().and_then(|it| or_refused(&it, translate(&it))))
        .collect()
}

/// Carries the refusal of an unsupported part to [`Parts::read`], which knows whether it counts.
pub(super) fn or_refused(
    origin: &Object,
    part: Result<Value, ApiError>,
) -> Result<Value, ApiError> {
    part.or_else(|error| {
        let refusal = [error.param().unwrap_or(origin.path()), error.complaint()];
        error
            .is_unsupported()
            .then(|| json!({"type": "refused", REFUSAL: refusal}))
            .ok_or(error.clone())
    })
}

/// Adds a line to a JSON string, or to a null.
pub(super) fn append(text: &mut Value, more: &str) {
    let mut all = if let Value::String(text) = text { take(text) } else { String::new() };
    all.extend([if all.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
    *text = all.into();
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

pub(super) fn foreign_part(text: &str) -> Value {
    json!({"type": "text", "text": text, FOREIGN: true})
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

/// Returns the size of the strings in a body's images and files, which no tokenizer or template
/// will see.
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
