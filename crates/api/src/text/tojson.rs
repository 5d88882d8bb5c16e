//! The `tojson` filter as transformers defines it, which is Python's `json.dumps`. The built-in
//! one escapes HTML and leaves out spaces, so it would change the prompt.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::limited::LimitedText;
use super::python;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(invalid("tojson takes two separators".into())),
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(|cause| invalid(cause.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;

    let mut json = LimitedText::default();
    Layout { indent, comma, colon }.write(&value, 0, &mut json)?;
    Ok(if ascii { escape_non_ascii(&json.0) } else { json.0 })
}

/// Writes a value as `json.dumps` does by default, but without escaping what is not ASCII.
pub fn dumps(value: &Value, out: &mut LimitedText) -> Result<(), Error> {
    Layout { indent: None, comma: ", ", colon: ": " }.write(value, 0, out)
}

struct Layout<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
}

impl Layout<'_> {
    fn write(&self, value: &Value, depth: usize, out: &mut LimitedText) -> Result<(), Error> {
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => {
                ("[", items.iter().map(|item| (None, item)).collect(), "]")
            }
            Value::Object(entries) if !entries.is_empty() => {
                ("{", entries.iter().map(|(key, item)| (Some(key), item)).collect(), "}")
            }
            Value::Number(number) if number.is_f64() => {
                return out.push(&python::float(number.as_f64().unwrap_or_default()));
            }
            scalar => return out.push(&scalar.to_string()),
        };
        let line = |depth: usize| match self.indent {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        };
        for (index, (key, item)) in items.into_iter().enumerate() {
            out.push(if index == 0 { open } else { self.comma })?;
            out.push(&line(depth + 1))?;
            if let Some(key) = key {
                out.push(&format!("{}{}", Value::from(key.as_str()), self.colon))?;
            }
            self.write(item, depth + 1, out)?;
        }
        out.push(&(line(depth) + close))
    }
}

fn escape_non_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}
