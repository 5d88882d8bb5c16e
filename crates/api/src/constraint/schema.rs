//! Where llguidance would let an invalid answer through, or refuse a keyword that asks for nothing.

use serde_json::{Map, Value, json};

const YEAR: &str = "(###[1-9]|##[1-9]#|#[1-9]##|[1-9]###)";
const LEAP_YEAR: &str = "(##(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
const TIME: &str = "##:##:[0-5]";
/// Their values are data, not schemas.
const LITERALS: [&str; 4] = ["const", "enum", "default", "examples"];
/// Their members' names are no keywords.
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// Its own formats allow the year 0, every 29 February and every 60th second.
fn pattern(format: &str) -> Option<String> {
    let date = format!("({YEAR}-((0[13-9]|1#)-##|02-([01]#|2[0-8]))|{LEAP_YEAR}-02-29)");
    let start = match format {
        "date" => date,
        "time" => TIME.into(),
        "date-time" => format!("{date}[Tt]{TIME}"),
        _ => return None,
    };
    Some(format!("^{}", start.replace('#', "[0-9]")))
}

fn adjust_one(schema: &mut Map<String, Value>) -> Result<(), &'static str> {
    for (name, inner) in schema.iter_mut().filter(|(name, _)| !LITERALS.contains(&name.as_str())) {
        match inner.as_object_mut().filter(|_| MAPS.contains(&name.as_str())) {
            Some(members) => members.values_mut().try_for_each(adjust)?,
            None => adjust(inner)?,
        }
    }
    schema.retain(|name, value| match name.as_str() {
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    if schema.get("minProperties").and_then(Value::as_f64) > Some(required.max(1) as f64) {
        return Err("minProperties, which one key could meet by repeating");
    }
    if let Some(pattern) = schema.get("format").and_then(Value::as_str).and_then(pattern)
        && let Value::Array(all) = schema.entry("allOf").or_insert(json!([]))
    {
        all.push(json!({"pattern": pattern}));
    }
    Ok(())
}

/// Fails with a keyword that cannot be enforced.
pub fn adjust(schema: &mut Value) -> Result<(), &'static str> {
    match schema {
        Value::Array(items) => items.iter_mut().try_for_each(adjust),
        Value::Object(members) => adjust_one(members),
        _ => Ok(()),
    }
}
