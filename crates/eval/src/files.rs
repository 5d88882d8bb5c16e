//! The users' files, as people save them. What cannot be read is named by its line.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

const MAX_BYTES: u64 = 1 << 30;
/// What a header's last column is called.
const ANSWER_COLUMNS: [&str; 4] = ["answer", "answer_number", "target", "label"];

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.as_bytes()[..offset].iter().filter(|byte| **byte == b'\n').count()
}

/// UTF-8, or UTF-16 with a byte order mark. Every line then ends in `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_BYTES, "it is larger than 1 GiB");
        let bytes = std::fs::read(path)?;
        let (text, _, is_flawed) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // Files that were joined have a byte order mark each.
        let text = text.replace("\n\u{feff}", "\n");
        match text.find(|c| c == '\0' || is_flawed && c == char::REPLACEMENT_CHARACTER) {
            Some(offset) => {
                bail!("line {}: this is not UTF-8; save the file as UTF-8", line_at(&text, offset))
            }
            None => Ok(text),
        }
    };
    read().with_context(|| path.display().to_string())
}

/// JSON objects, one after the other or in a list.
pub(crate) fn objects<T>(text: &str, read: impl Fn(&Value) -> Result<T>) -> Result<Vec<T>> {
    let line =
        |rest: &str| format!("line {}", line_at(text, rest.as_ptr().addr() - text.as_ptr().addr()));
    let (mut values, mut all) =
        (serde_json::Deserializer::from_str(text).into_iter::<&RawValue>(), Vec::new());
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let Some(value) = values.next().transpose().with_context(|| line(rest))? else {
            return Ok(all);
        };
        let entries =
            if rest.starts_with('[') { serde_json::from_str(value.get())? } else { vec![value] };
        for entry in entries.into_iter().map(RawValue::get) {
            let object = serde_json::from_str(entry).map_err(Into::into);
            all.push(object.and_then(|object| read(&object)).with_context(|| line(entry))?);
        }
    }
}

struct Row {
    line: usize,
    /// Without empty ones at the end.
    fields: Vec<String>,
    /// The parser takes all up to the next quotation mark as one field, and says nothing.
    swallows_lines: bool,
}

fn rows(text: &str, delimiter: u8) -> Result<Vec<Row>> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.delimiter(delimiter).has_headers(false).flexible(true);
    let (mut reader, mut record, mut all) =
        (reader.from_reader(text.as_bytes()), csv::StringRecord::new(), Vec::new());
    let mut start = reader.position().clone();
    while reader.read_record(&mut record)? {
        let raw =
            text.get(start.byte() as usize..reader.position().byte() as usize).unwrap_or_default();
        // A record starts with the empty lines before it.
        let line = start.line() as usize + raw.bytes().take_while(|byte| *byte == b'\n').count();
        let is_quoted = |field: &str| raw.contains(&format!("\"{}\"", field.replace('"', "\"\"")));
        let swallows_lines = record.iter().any(|field| field.contains('\n') && !is_quoted(field));
        let mut fields: Vec<_> = record.iter().map(|field| field.trim().to_owned()).collect();
        fields.truncate(
            fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1),
        );
        all.extend((!fields.is_empty()).then_some(Row { line, fields, swallows_lines }));
        start = reader.position().clone();
    }
    Ok(all)
}

/// Rows of `N` fields, from a question to an answer. Spreadsheets choose their delimiter by country.
pub(crate) fn table<const N: usize, T>(
    text: &str,
    layout: &str,
    read: impl Fn(&[String; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let read = |Row { fields, swallows_lines, .. }: &Row| {
        ensure!(!swallows_lines, "a quotation mark is not closed where its field ends");
        let wrong = |_| anyhow!("expected {N} fields ({layout}), found {}", fields.len());
        let fields: &[String; N] = fields[..].try_into().map_err(wrong)?;
        ensure!(!fields[0].is_empty(), "the question is empty");
        read(fields)
    };
    let fit = |rows: &Vec<Row>| {
        let misses: usize = rows.iter().map(|row| row.fields.len().abs_diff(N)).sum();
        (rows.iter().filter(|row| read(row).is_ok()).count(), Reverse(misses))
    };
    // Of equals the last is taken, since text and numbers have commas of their own.
    let readings = [b',', b';', b'\t'].map(|delimiter| rows(text, delimiter));
    let readings = readings.into_iter().collect::<Result<Vec<_>>>()?;
    let mut rows = readings.into_iter().max_by_key(fit).unwrap_or_default().into_iter().peekable();
    rows.next_if(|row| {
        row.fields.get(N - 1).is_some_and(|name| ANSWER_COLUMNS.contains(&&*name.to_lowercase()))
    });
    rows.map(|row| read(&row).with_context(|| format!("line {}", row.line))).collect()
}
