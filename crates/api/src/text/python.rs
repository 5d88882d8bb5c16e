//! Values as Python prints them. Templates put parts of a tool's schema into a prompt that way.

use minijinja::Value;
use minijinja::value::ValueKind;

/// Prints a float. Python gives an exponent a sign and at least two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((mantissa, exponent)) = text.split_once('e') else { return text };
    let (sign, digits) = exponent.strip_prefix('-').map_or(('+', exponent), |it| ('-', it));
    format!("{mantissa}e{sign}{digits:0>2}")
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |letter: char| match letter {
        '\\' | '\n' | '\r' | '\t' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

fn repr(value: &Value) -> String {
    value.as_str().map_or_else(|| str(value), quoted)
}

pub fn str(value: &Value) -> String {
    let joined = |show: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(show).collect::<Vec<_>>().join(", ")
    };
    let entry =
        |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", joined(&|item| repr(&item))),
        ValueKind::Map => format!("{{{}}}", joined(&entry)),
        ValueKind::Number if !value.is_integer() => {
            float(value.clone().try_into().unwrap_or(f64::NAN))
        }
        _ => value.to_string(),
    }
}
