//! llguidance's formats allow the year 0, every 29 February and every 60th second, all of which
//! validators refuse. These patterns take them out.

use serde_json::{Value, json};

const YEAR: &str = "(###[1-9]|##[1-9]#|#[1-9]##|[1-9]###)";
const LEAP_YEAR: &str = "(##(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
const TIME: &str = "##:##:[0-5]";
/// Their values are data, not schemas.
const LITERALS: [&str; 4] = ["const", "enum", "default", "examples"];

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

pub fn keep_to_the_calendar(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(keep_to_the_calendar),
        Value::Object(members) => {
            let inner = members.iter_mut().filter(|(name, _)| !LITERALS.contains(&name.as_str()));
            inner.for_each(|(_, member)| keep_to_the_calendar(member));
            if let Some(pattern) = members.get("format").and_then(Value::as_str).and_then(pattern)
                && let Value::Array(all) = members.entry("allOf").or_insert(json!([]))
            {
                all.push(json!({"pattern": pattern}));
            }
        }
        _ => {}
    }
}
