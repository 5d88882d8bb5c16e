//! Rewrites a JSON schema into one that llguidance follows to the end, and whose every answer fits
//! the original. What cannot be enforced is refused here, where its path is known.

mod collections;
mod error;
mod keywords;
mod numbers;
mod strings;

use std::collections::HashSet;

use serde_json::{Value, json};

use self::collections::Expander;
pub use self::error::SchemaError;
use self::keywords::Schema;
pub use self::keywords::{DEFINITIONS, ref_target};

/// The keywords whose value is a schema or a list of schemas.
const NESTING: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"];
/// The keywords whose members are schemas.
const MAPS: [&str; 2] = ["properties", "patternProperties"];
/// Annotations that llguidance takes for constraints.
const IGNORED: [&str; 2] = ["deprecated", "contentSchema"];
const UNENFORCEABLE: [&str; 11] = [
    "not",
    "if",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// Visits every part of a schema that llguidance will read.
struct Walk<'a> {
    expander: Expander<'a>,
    /// The places that references point to and that are yet to be adjusted.
    open: Vec<String>,
    seen: HashSet<String>,
}

impl Walk<'_> {
    fn reach(&mut self, pointer: &str) {
        if self.seen.insert(pointer.into()) {
            self.open.push(pointer.into());
        }
    }

    fn visit_value(&mut self, value: &mut Value) -> Result<(), SchemaError> {
        match value {
            Value::Array(cases) => cases.iter_mut().enumerate().try_for_each(|(index, case)| {
                self.visit_value(case).map_err(|error| error.within_item(index))
            }),
            // zod writes the schema that nothing fits in this way.
            Value::Object(schema) if schema.get("not") == Some(&json!({})) => {
                *value = false.into();
                Ok(())
            }
            Value::Object(schema) => self.visit_schema(schema),
            _ => Ok(()),
        }
    }

    fn visit_schema(&mut self, schema: &mut Schema) -> Result<(), SchemaError> {
        for (keyword, inner) in schema.iter_mut() {
            match (keyword.as_str(), inner) {
                ("$ref", Value::String(target)) => {
                    target.strip_prefix('#').into_iter().for_each(|it| self.reach(it))
                }
                (keyword, Value::Object(members)) if MAPS.contains(&keyword) => {
                    for (name, member) in members {
                        self.visit_value(member).map_err(|it| it.within(name).within(keyword))?;
                    }
                }
                (keyword, inner) if NESTING.contains(&keyword) => {
                    self.visit_value(inner).map_err(|it| it.within(keyword))?
                }
                _ => {}
            }
        }
        schema.retain(|keyword, _| !IGNORED.contains(&keyword.as_str()));
        numbers::adjust(schema)?;
        strings::adjust(schema)?;
        self.expander.adjust(schema)?;
        match UNENFORCEABLE.into_iter().find(|keyword| schema.contains_key(*keyword)) {
            Some(keyword) => Err(SchemaError::at(keyword, format!("the keyword {keyword:?}"))),
            None => Ok(()),
        }
    }
}

/// Rewrites a schema for llguidance. Definitions that nothing refers to are left alone, since
/// llguidance never reads them.
pub fn adjusted(original: &Value) -> Result<Value, SchemaError> {
    let mut walk =
        Walk { expander: Expander::new(original), open: Vec::new(), seen: HashSet::new() };
    for group in DEFINITIONS {
        let definitions = original[group].as_object().into_iter().flatten();
        let named = definitions.filter(|(_, it)| it.get("$id").or(it.get("$anchor")).is_some());
        named.for_each(|(name, _)| walk.reach(&format!("/{group}/{name}")));
    }
    walk.reach("");
    let mut schema = original.clone();
    while let Some(pointer) = walk.open.pop() {
        let Some(target) = schema.pointer_mut(&pointer) else { continue };
        let steps = pointer.rsplit('/').filter(|step| !step.is_empty());
        walk.visit_value(target).map_err(|error| steps.fold(error, SchemaError::within))?;
    }
    Ok(schema)
}
