//! Rewrites a JSON schema into one that llguidance follows to the end, and whose every answer fits
//! the original. What cannot be enforced is refused here, where its path is known.

mod collections;
mod numbers;
mod strings;

use std::collections::HashSet;
use std::fmt;

use serde_json::{Map, Value, json};
use trackyard_grammar::MAX_GRAMMAR_BYTES;

type Schema = Map<String, Value>;

/// The keywords whose value is a schema or a list of schemas.
const NESTING: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"];
/// The keywords whose members are schemas.
const MAPS: [&str; 2] = ["properties", "patternProperties"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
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
/// The longest chain of references that is followed to look at a schema.
const MAX_HOPS: usize = 8;
const MAX_SHOWN_NAME: usize = 80;

/// A part of a schema that cannot be enforced, with its path.
pub struct Obstacle {
    cause: String,
    /// The names and indices of the path, the innermost first.
    steps: Vec<String>,
}

impl Obstacle {
    fn at(keyword: &str, cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), steps: Vec::new() }.within(keyword)
    }

    fn within(mut self, name: &str) -> Self {
        let is_plain = name.chars().all(|it| it.is_alphanumeric() || "_$".contains(it));
        let name: String = name.chars().take(MAX_SHOWN_NAME).collect();
        self.steps.push(if is_plain { format!(".{name}") } else { format!("[{}]", json!(name)) });
        self
    }

    /// Corrects the path for a property whose schema was adjusted as the only case of an `allOf`.
    pub fn in_property(mut self, name: &str) -> Self {
        if !self.steps.ends_with(&["[0]".into(), ".allOf".into()]) {
            return self;
        }
        self.steps.truncate(self.steps.len() - 2);
        self.within(name).within("properties")
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path: String = self.steps.iter().rev().map(String::as_str).collect();
        write!(formatter, "{}, at ${path}", self.cause)
    }
}

struct Walk<'a> {
    original: &'a Value,
    /// The places that references point to and that are yet to be adjusted.
    open: Vec<String>,
    seen: HashSet<String>,
    added_bytes: usize,
}

fn also(schema: &mut Schema, condition: Value) {
    if let Value::Array(all) = schema.entry("allOf").or_insert(json!([])) {
        all.push(condition);
    }
}

impl<'a> Walk<'a> {
    /// Follows a schema that only refers to another.
    fn resolved<'b>(&self, mut schema: &'b Value) -> &'b Value
    where
        'a: 'b,
    {
        for _ in 0..MAX_HOPS {
            let pointer = schema["$ref"].as_str().and_then(|it| it.strip_prefix('#'));
            schema = pointer.and_then(|it| self.original.pointer(it)).unwrap_or(schema);
        }
        schema
    }

    /// Counts what a keyword expands to, which can be many times its own size.
    fn charge(&mut self, keyword: &str, bytes: usize) -> Result<(), Obstacle> {
        self.added_bytes += bytes;
        let cause =
            || Obstacle::at(keyword, format!("it expands to over {MAX_GRAMMAR_BYTES} bytes"));
        (self.added_bytes <= MAX_GRAMMAR_BYTES).then_some(()).ok_or_else(cause)
    }

    fn reach(&mut self, pointer: &str) {
        if self.seen.insert(pointer.into()) {
            self.open.push(pointer.into());
        }
    }

    fn any(&mut self, value: &mut Value) -> Result<(), Obstacle> {
        match value {
            Value::Array(cases) => cases.iter_mut().enumerate().try_for_each(|(index, case)| {
                self.any(case).map_err(|mut obstacle| {
                    obstacle.steps.push(format!("[{index}]"));
                    obstacle
                })
            }),
            // zod writes the schema that nothing fits in this way.
            Value::Object(schema) if schema.get("not") == Some(&json!({})) => {
                *value = false.into();
                Ok(())
            }
            Value::Object(schema) => self.one(schema),
            _ => Ok(()),
        }
    }

    fn one(&mut self, schema: &mut Schema) -> Result<(), Obstacle> {
        for (keyword, inner) in schema.iter_mut() {
            match (keyword.as_str(), inner) {
                ("$ref", Value::String(target)) => {
                    target.strip_prefix('#').into_iter().for_each(|it| self.reach(it))
                }
                (keyword, Value::Object(members)) if MAPS.contains(&keyword) => {
                    for (name, member) in members {
                        self.any(member).map_err(|it| it.within(name).within(keyword))?;
                    }
                }
                (keyword, inner) if NESTING.contains(&keyword) => {
                    self.any(inner).map_err(|it| it.within(keyword))?
                }
                _ => {}
            }
        }
        schema.retain(|keyword, _| !IGNORED.contains(&keyword.as_str()));
        numbers::adjust(schema)?;
        strings::adjust(schema)?;
        self.collections(schema)?;
        match UNENFORCEABLE.into_iter().find(|keyword| schema.contains_key(*keyword)) {
            Some(keyword) => Err(Obstacle::at(keyword, format!("the keyword {keyword:?}"))),
            None => Ok(()),
        }
    }
}

/// Rewrites a schema for llguidance. Definitions that nothing refers to are left alone, since
/// llguidance never reads them.
pub fn adjusted(original: &Value) -> Result<Value, Obstacle> {
    let mut walk = Walk { original, open: Vec::new(), seen: HashSet::new(), added_bytes: 0 };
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
        walk.any(target).map_err(|obstacle| steps.fold(obstacle, Obstacle::within))?;
    }
    Ok(schema)
}
