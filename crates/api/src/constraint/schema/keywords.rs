//! Reads and extends JSON schemas.

use serde_json::{Map, Value, json};

pub type Schema = Map<String, Value>;

/// The keywords under which a schema keeps its definitions.
pub const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// Returns the part of `root` that the `$ref` of `schema` points to, if it has one.
pub fn ref_target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// Adds a condition to the schema's `allOf`.
pub fn add_condition(schema: &mut Schema, condition: Value) {
    if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.push(condition);
    }
}
