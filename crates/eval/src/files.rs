//! The users' files, as people save them. What cannot be read is named by its line.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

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
    let (mut values, mut all) =
        (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        let line = || format!("line {}", line_at(text, start));
        match values.next().transpose().with_context(line)? {
            None => return Ok(all),
            Some(Value::Array(list)) => {
                for (number, value) in (1..).zip(&list) {
                    all.push(
                        read(value)
                            .with_context(|| format!("entry {number} of the list on {}", line()))?,
                    );
                }
            }
            Some(value) => all.push(read(&value).with_context(line)?),
        }
    }
}

/// Each with its line, and without empty fields at its end.
fn rows(text: &str, delimiter: u8) -> Result<Vec<(usize, Vec<String>)>> {
    let mut builder = csv::ReaderBuilder::new();
    let reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    let mut all = Vec::new();
    for record in reader.from_reader(text.as_bytes()).into_records() {
        let record = record?;
        let (line, start) =
            record.position().map_or((0, 0), |it| (it.line() as usize, it.byte() as usize));
        // A record's position is that of the empty lines before it.
        let line =
            line + text.as_bytes()[start..].iter().take_while(|byte| **byte == b'\n').count();
        let mut fields: Vec<_> = record.iter().map(String::from).collect();
        fields.truncate(
            fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1),
        );
        all.extend((!fields.is_empty()).then_some((line, fields)));
    }
    Ok(all)
}

/// Rows of `N` fields, the last of which is an answer. Spreadsheets choose their delimiter by country.
pub(crate) fn table<const N: usize, T>(
    text: &str,
    layout: &str,
    read: impl Fn([String; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let readings = [b';', b',', b'\t'].map(|delimiter| rows(text, delimiter));
    let readings = readings.into_iter().collect::<Result<Vec<_>>>()?;
    let row = |fields: Vec<String>| {
        read(fields.try_into().map_err(|all: Vec<_>| {
            anyhow!("expected {N} fields ({layout}), found {}", all.len())
        })?)
    };
    let fit = |rows: &Vec<(usize, Vec<String>)>| {
        let whole = rows.iter().filter(|(_, fields)| fields.len() == N);
        (whole.clone().filter(|(_, fields)| row(fields.clone()).is_ok()).count(), whole.count())
    };
    let mut rows = readings.into_iter().max_by_key(fit).unwrap_or_default().into_iter().peekable();
    rows.next_if(|(_, fields)| {
        fields.get(N - 1).is_some_and(|name| ANSWER_COLUMNS.contains(&&*name.to_lowercase()))
    });
    rows.map(|(line, fields)| row(fields).with_context(|| format!("line {line}"))).collect()
}
