//! Where llguidance would let an invalid answer through, or refuse a keyword that asks for nothing.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

const YEAR: &str = "(###[1-9]|##[1-9]#|#[1-9]##|[1-9]###)";
const LEAP_YEAR: &str = "(##(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
const TIME: &str = "##:##:[0-5]";
/// Any of a run of optional properties may come next. llguidance keeps up to four items for each in
/// a row of at most 2,000, and takes quadratic time to compile a run that it cannot follow.
const MAX_OPTIONAL_RUN: usize = 1000;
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

fn longest_optional_run(schema: &Map<String, Value>) -> usize {
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    let names = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let runs = names.scan(0, |run, name| {
        *run = if required.contains(name.as_str()) { 0 } else { *run + 1 };
        Some(*run)
    });
    runs.max().unwrap_or(0)
}

fn adjust_one(schema: &mut Map<String, Value>) -> Result<(), String> {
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
        return Err("minProperties, which one key could meet by repeating".into());
    }
    let optional = longest_optional_run(schema);
    if optional > MAX_OPTIONAL_RUN {
        return Err(format!(
            "an object has {optional} optional properties in a row, and about 500 can be followed"
        ));
    }
    if let Some(pattern) = schema.get("format").and_then(Value::as_str).and_then(pattern)
        && let Value::Array(all) = schema.entry("allOf").or_insert(json!([]))
    {
        all.push(json!({"pattern": pattern}));
    }
    Ok(())
}

/// Fails with what cannot be enforced.
pub fn adjust(schema: &mut Value) -> Result<(), String> {
    match schema {
        Value::Array(items) => items.iter_mut().try_for_each(adjust),
        Value::Object(members) => adjust_one(members),
        _ => Ok(()),
    }
}
