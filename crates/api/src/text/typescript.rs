//! Tools as TypeScript declarations, which Kimi K2.5's tokenizer code gives to its template.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::limited::LimitedText;
use super::python;
use super::tojson::dumps;

/// The template's variable for the declarations. Without them, the template lists tools as JSON.
pub const VARIABLE: &str = "tools_ts_str";
/// The name of the interface for parameters that refer to themselves.
const ROOT: &str = "parameters";
const INDENT: &str = "  ";

/// Declares tools whose keys are sorted. Returns `None` if a schema has no such form.
pub fn declarations(tools: &[Value]) -> Option<String> {
    let mut out = LimitedText::default();
    out.push("# Tools\n\n## functions\nnamespace functions {\n").ok()?;
    for function in tools.iter().map(|tool| &tool["function"]) {
        Writer { out: &mut out, root: &function["parameters"], is_recursive: false }
            .function(function)?;
    }
    Some(out.0 + "}\n")
}

fn printed(value: &Value) -> String {
    python::str(&minijinja::Value::from_serialize(value))
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flat_map(Map::iter)
}

/// Returns the keywords of a schema that its comment lists.
fn bounds(schema: &Value) -> &'static [&'static str] {
    match schema["type"].as_str() {
        _ if ["$ref", "anyOf", "enum"].iter().any(|it| schema.get(it).is_some()) => &[],
        Some("string") => &["maxLength", "minLength", "pattern"],
        Some("number" | "integer") => &["maximum", "minimum"],
        Some("array") => &["maxItems", "minItems"],
        _ => &[],
    }
}

fn type_name(kind: &Value) -> Option<&str> {
    kind.as_str().map(|kind| match kind {
        "integer" => "number",
        "object" => "{}",
        "array" => "Array<any>",
        other => other,
    })
}

struct Writer<'a> {
    out: &'a mut LimitedText,
    root: &'a Value,
    /// Whether a schema so far has referred to the root.
    is_recursive: bool,
}

impl Writer<'_> {
    fn push(&mut self, pieces: &[&str]) -> Option<()> {
        pieces.iter().try_for_each(|piece| self.out.push(piece).ok())
    }

    fn function(&mut self, function: &Value) -> Option<()> {
        let (root, start) = (self.root, self.out.0.len());
        self.object(root, "", true)?;
        let mut parameters = self.out.0.split_off(start);
        if self.is_recursive {
            self.push(&["interface ", ROOT, " "])?;
            self.object(root, "", false)?;
            self.push(&["\n"])?;
            parameters = ROOT.into();
        }
        for (name, definition) in members(&root["$defs"]) {
            self.description(definition, "")?;
            self.push(&["interface ", name, " "])?;
            self.schema(definition, "")?;
            self.push(&["\n"])?;
        }
        self.description(function, "")?;
        self.push(&["type ", function["name"].as_str()?, " = (_: ", &parameters, ") => any;\n"])
    }

    fn description(&mut self, owner: &Value, indent: &str) -> Option<()> {
        let text = owner["description"].as_str().filter(|text| !text.is_empty());
        text.into_iter().flat_map(|text| text.split('\n')).try_for_each(|line| match line {
            "" => self.push(&["\n"]),
            _ => self.push(&[indent, "// ", line, "\n"]),
        })
    }

    fn comment(&mut self, schema: &Value, indent: &str) -> Option<()> {
        self.description(schema, indent)?;
        let shown = |name: &&str| Some(format!("{name}: {}", printed(schema.get(name)?)));
        let bounds: Vec<_> = bounds(schema).iter().filter_map(shown).collect();
        if bounds.is_empty() {
            Some(())
        } else {
            self.push(&[indent, "// ", &bounds.join(", "), "\n"])
        }
    }

    fn union(
        &mut self,
        cases: &Value,
        mut write: impl FnMut(&mut Self, &Value) -> Option<()>,
    ) -> Option<()> {
        cases.as_array()?.iter().enumerate().try_for_each(|(index, case)| {
            self.push(&[if index == 0 { "" } else { " | " }])?;
            write(self, case)
        })
    }

    fn schema(&mut self, schema: &Value, indent: &str) -> Option<()> {
        if let Some(reference) = schema["$ref"].as_str() {
            self.is_recursive |= reference == "#";
            let name = reference.strip_prefix("#/$defs/");
            let name = name.filter(|name| self.root["$defs"].get(name).is_some());
            return self.push(&[name.or((reference == "#").then_some(ROOT))?]);
        }
        if let Some(cases) = schema.get("anyOf") {
            return self.union(cases, |writer, case| writer.schema(case, indent));
        }
        if let Some(values) = schema.get("enum") {
            return self.union(values, |writer, value| match value {
                Value::String(text) => writer.push(&["\"", text, "\""]),
                other => writer.push(&[&printed(other)]),
            });
        }
        match &schema["type"] {
            kind if kind == "object" => self.object(schema, indent, true),
            kind if kind == "array" => self.array(&schema["items"], indent),
            kinds @ Value::Array(_) => {
                self.union(kinds, |writer, it| writer.push(&[type_name(it)?]))
            }
            _ if *schema == false => self.push(&["null"]),
            _ if *schema == true || schema.as_object().is_some_and(Map::is_empty) => {
                self.push(&["any"])
            }
            kind => self.push(&[type_name(kind)?]),
        }
    }

    fn array(&mut self, items: &Value, indent: &str) -> Option<()> {
        if items.is_null() || *items == false {
            return self.push(&["Array<any>"]);
        }
        self.push(&["Array<\n"])?;
        let (inner, start) = (format!("{indent}{INDENT}"), self.out.0.len());
        self.comment(items, &inner)?;
        // Items without a comment stay on the array's line.
        if self.out.0.len() == start {
            self.out.0.pop();
            self.schema(items, indent)?;
            return self.push(&[">"]);
        }
        self.push(&[&inner])?;
        self.schema(items, &inner)?;
        self.push(&["\n", indent, ">"])
    }

    /// Writes an object. One that `is_inline` has its required properties first, and shows its
    /// additional ones.
    fn object(&mut self, schema: &Value, indent: &str, is_inline: bool) -> Option<()> {
        let required = schema["required"].as_array().into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        let is_optional = |name: &str| !required.contains(name);
        let mut properties: Vec<_> = members(&schema["properties"]).collect();
        properties.sort_by_key(|(name, _)| is_inline && is_optional(name));
        let others = Some(&schema["additionalProperties"]).filter(|it| is_inline && !it.is_null());
        if properties.is_empty() && others.is_none() {
            return self.push(&["{}"]);
        }
        let (inner, mut before) = (format!("{indent}{INDENT}"), "{\n");
        for (name, property) in properties {
            self.push(&[std::mem::replace(&mut before, ",\n")])?;
            self.comment(property, &inner)?;
            self.default(&property["default"], &inner)?;
            self.push(&[&inner, name, if is_optional(name) { "?: " } else { ": " }])?;
            self.schema(property, &inner)?;
        }
        if let Some(others) = others {
            self.push(&[before, &inner, "[k: string]: "])?;
            if *others == false { self.push(&["never"]) } else { self.schema(others, &inner) }?;
        }
        self.push(&["\n", indent, "}"])
    }

    fn default(&mut self, value: &Value, indent: &str) -> Option<()> {
        if value.is_null() {
            return Some(());
        }
        self.push(&[indent, "// Default: "])?;
        match value {
            Value::Bool(_) => self.push(&[&printed(value)]),
            _ => dumps(value, self.out).ok(),
        }?;
        self.push(&["\n"])
    }
}
