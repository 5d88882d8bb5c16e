//! Rewrites the `format` and `pattern` of strings for llguidance.

use regex_syntax::ast::parse::Parser;
use serde_json::{Value, json};

use super::error::SchemaError;
use super::keywords::{Schema, add_condition};

/// The formats that are enforced. Any other format is an annotation, as JSON Schema has it.
const FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const YEAR: &str = "(###[1-9]|##[1-9]#|#[1-9]##|[1-9]###)";
const LEAP_YEAR: &str = "(##(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
const TIME: &str = "##:##:[0-5]";
/// The lookaheads that open zod's pattern for an email address and Pydantic's for a decimal, each
/// with a pattern that says the same without looking ahead.
const LOOKAHEADS: [(&str, &str); 3] = [
    (r"(?!\.)", "^([^.]|$)"),
    (r"(?!.*\.\.)", r"^\.?([^.]+\.)*[^.]*$"),
    (r"(?!^[-+.]*$)", "[^-+.]"),
];

/// The start of zod's pattern for a duration, which says what the format says.
const DURATION: &str = r"^P(?:(\d+W)|(?!.*W)";

/// Returns a pattern that narrows a date or a time. llguidance's own formats allow the year 0,
/// every 29 February and every 60th second.
fn calendar(format: &str) -> Option<String> {
    let date = format!("({YEAR}-((0[13-9]|1#)-##|02-([01]#|2[0-8]))|{LEAP_YEAR}-02-29)");
    let start = match format {
        "date" => date,
        "time" => TIME.into(),
        "date-time" => format!("{date}[Tt]{TIME}"),
        _ => return None,
    };
    Some(format!("^{}", start.replace('#', "[0-9]")))
}

pub fn adjust(schema: &mut Schema) -> Result<(), SchemaError> {
    let mut conditions = Vec::new();
    let pattern = schema.get("pattern").and_then(Value::as_str);
    // zod also calls it a time when its pattern has no zone, and nothing would fit both.
    let is_local = pattern.is_some_and(|it| it.ends_with('$') && !it.contains(['Z', 'z']));
    if pattern.is_some_and(|it| it.starts_with(DURATION))
        && schema.get("format") == Some(&json!("duration"))
    {
        schema.shift_remove("pattern");
    }
    match schema.get("format").and_then(Value::as_str) {
        Some("time" | "date-time") if is_local => drop(schema.shift_remove("format")),
        Some(format) if FORMATS.contains(&format) => conditions.extend(calendar(format)),
        _ => drop(schema.shift_remove("format")),
    }
    if let Some(Value::String(pattern)) = schema.get_mut("pattern") {
        for (lookahead, meaning) in LOOKAHEADS {
            if let Some(rest) = pattern.strip_prefix('^').and_then(|it| it.strip_prefix(lookahead))
            {
                *pattern = format!("^{rest}");
                conditions.push(meaning.into());
            }
        }
        if [r"\b", r"\B"].iter().any(|it| pattern.replace(r"\\", "").contains(it)) {
            return Err(SchemaError::at("pattern", "a word boundary"));
        }
        Parser::new()
            .parse(pattern)
            .map_err(|it| SchemaError::at("pattern", it.kind().to_string()))?;
    }
    conditions.into_iter().for_each(|pattern| add_condition(schema, json!({"pattern": pattern})));
    Ok(())
}
