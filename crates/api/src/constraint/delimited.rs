//! The grammar of a tool's arguments in Gemma's notation, with bare keys and delimited strings.
//!
//! llguidance compiles schemas only to JSON. So the common keywords are compiled here, and a value
//! with any other keyword is written as JSON, which the parser of calls reads too.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::arguments::{Tool, keywords, list, unrolled};
use super::lark::{ANY_TEXT, Lark, either, quoted};
use super::schema::{DEFINITIONS, adjusted, ref_target};
use crate::calls::is_bare_key;
use crate::error::ApiError;

const BARE_KEY: &str = r#"/[^\s"<:,\[\]{}]+:/"#;
const PLAIN_VALUE: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/";
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const LENGTHS: [&str; 2] = ["minLength", "maxLength"];
const COUNTS: [&str; 2] = ["minItems", "maxItems"];
const STRUCTURE: [&str; 5] = ["type", "properties", "required", "additionalProperties", "items"];
/// The largest length or count that is compiled here. Lark reads a repetition's bounds as `i32`.
const MAX_BOUND: u64 = i32::MAX as u64 - 1;

/// Returns the bounds that a pair of keywords sets, if Lark can repeat within them.
fn bounds(schema: &Value, pair: [&str; 2]) -> Option<(u64, Option<u64>)> {
    let [least, most] = pair.map(|keyword| match schema.get(keyword) {
        Some(bound) => bound.as_u64().filter(|it| *it <= MAX_BOUND).map(Some),
        None => Some(None),
    });
    let (least, most) = (least?.unwrap_or(0), most?);
    most.is_none_or(|most| most >= least.max(1)).then_some((least, most))
}

fn repeated(body: &str, least: u64, most: Option<u64>) -> String {
    match most {
        Some(0) => String::new(),
        _ => format!("({body}){{{least},{}}}", most.map_or(String::new(), |it| it.to_string())),
    }
}

fn has_type(value: &Value, kind: &Value) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => kind == "number" || kind == "integer" && !number.is_f64(),
        Value::String(_) => kind == "string",
        _ => false,
    }
}

/// Returns whether a schema is `false`, or zod's form of that. Any other `not` has been refused.
fn fits_nothing(schema: &Value) -> bool {
    *schema == false || schema.get("not").is_some()
}

struct Writer<'a, 'm> {
    lark: &'a mut Lark<'m>,
    tool: &'a Tool<'a>,
    root: &'a Value,
    delimiter: &'static str,
    /// The rule for each schema that a `$ref` points to.
    targets: HashMap<*const Value, String>,
    /// The targets whose rules have no body yet. Recursion would let a chain of references fill the
    /// stack.
    unwritten: Vec<(String, &'a Value)>,
    /// The size of all schemas so far that went to llguidance, each with its definitions.
    json_bytes: usize,
}

impl<'a> Writer<'a, '_> {
    /// Returns the rule for a string whose text matches the terminal expression `text`.
    fn string(&mut self, text: &str) -> String {
        let rest = self.lark.closed(text, self.delimiter);
        self.lark.shared_rule(&format!("{} {rest}", self.lark.literal(self.delimiter)))
    }

    fn map(&mut self, value: &str) -> String {
        let member = format!("({BARE_KEY} | {} \":\") {value}", self.string(ANY_TEXT));
        format!(r#""{{" ({member} ("," {member})*)? "}}""#)
    }

    fn any(&mut self) -> String {
        if let Some(name) = &self.lark.any_delimited {
            return name.clone();
        }
        let name = self.lark.declare_rule();
        let array = format!(r#""[" ({name} ("," {name})*)? "]""#);
        let cases = [PLAIN_VALUE.into(), self.string(ANY_TEXT), array, self.map(&name)];
        self.lark.define_rule(&name, &either(cases));
        self.lark.any_delimited.insert(name).clone()
    }

    /// Returns the rule for a value that fits `schema`.
    fn value(&mut self, schema: &'a Value) -> Result<String, ApiError> {
        self.lark.check_size(self.tool.param, self.json_bytes)?;
        if let Some(body) = self.native(schema)? {
            return Ok(self.lark.shared_rule(&body));
        }
        let own = self.tool.property_schema(schema, self.root)?;
        self.json_bytes += own.to_string().len();
        self.lark.json(self.tool.param, &own)
    }

    /// Returns the expression for `schema`, or `None` if only JSON's grammar can enforce it.
    fn native(&mut self, schema: &'a Value) -> Result<Option<String>, ApiError> {
        let names: Vec<_> = keywords(schema).filter(|it| !DEFINITIONS.contains(it)).collect();
        let is_known = |name: &&str| {
            [&STRUCTURE[..], &NUMBER_KEYWORDS, &LENGTHS, &COUNTS].iter().any(|it| it.contains(name))
        };
        let cases: Option<Vec<_>> = match names[..] {
            [] => (schema.is_object() || *schema == true).then(|| vec![self.any()]),
            ["$ref"] => ref_target(schema, self.root).map(|target| vec![self.reference(target)]),
            ["anyOf"] => {
                let cases = list(&schema["anyOf"]).iter().filter(|case| !fits_nothing(case));
                Some(cases.map(|case| self.value(case)).collect::<Result<_, _>>()?)
            }
            ["enum"] | ["enum", "type"] | ["type", "enum"] => {
                self.listed(list(&schema["enum"]), schema)
            }
            ["const"] | ["const", "type"] | ["type", "const"] => {
                self.listed(std::slice::from_ref(&schema["const"]), schema)
            }
            _ if names.iter().all(is_known) => {
                let implied = schema.get("properties").map(|_| "object");
                let kinds = list(&schema["type"]).iter().map(|kind| kind.as_str().or(implied));
                // A type that is listed twice would have its parts written twice, at every depth.
                let mut seen = HashSet::new();
                let kinds = kinds.filter(|kind| seen.insert(*kind));
                kinds.map(|kind| self.typed(kind, schema)).collect::<Result<_, _>>()?
            }
            _ => None,
        };
        Ok(cases.filter(|cases| !cases.is_empty()).map(either))
    }

    fn reference(&mut self, target: &'a Value) -> String {
        let declare = || {
            let name = self.lark.declare_rule();
            self.unwritten.push((name.clone(), target));
            name
        };
        self.targets.entry(std::ptr::from_ref(target)).or_insert_with(declare).clone()
    }

    /// Returns the alternatives for a list of values, unless one is nested or has the wrong type.
    fn listed(&mut self, values: &[Value], schema: &Value) -> Option<Vec<String>> {
        let (mut texts, mut others) = (Vec::new(), Vec::new());
        for value in values {
            let kinds = schema.get("type").map(list);
            kinds.is_none_or(|kinds| kinds.iter().any(|it| has_type(value, it))).then_some(())?;
            match value {
                Value::Array(_) | Value::Object(_) => return None,
                Value::String(text) if text.contains(self.delimiter) => return None,
                Value::String(text) => texts.push(quoted(text)),
                plain => others.push(quoted(&plain.to_string())),
            }
        }
        let texts = (!texts.is_empty()).then(|| self.string(&either(texts)));
        let others = (!others.is_empty()).then(|| self.lark.terminal(&either(others)));
        Some(texts.into_iter().chain(others).collect())
    }

    fn typed(&mut self, kind: Option<&str>, schema: &'a Value) -> Result<Option<String>, ApiError> {
        Ok(match kind {
            Some("null") => Some(quoted("null")),
            Some("boolean") => Some(either(["true", "false"].map(quoted))),
            Some("integer" | "number") => {
                let given =
                    NUMBER_KEYWORDS.into_iter().filter_map(|it| Some((it, schema.get(it)?)));
                let mut number: Value = given.map(|(name, it)| (name, it.clone())).collect();
                number["type"] = kind.into();
                Some(self.lark.json(self.tool.param, &number)?)
            }
            Some("string") => bounds(schema, LENGTHS).map(|bounds| match bounds {
                (0, None) => self.string(ANY_TEXT),
                (least, most) => self.string(&repeated("/(?s:.)/", least, most)),
            }),
            Some("array") => self.array(schema)?,
            Some("object") => self.object(schema)?,
            _ => None,
        })
    }

    fn array(&mut self, schema: &'a Value) -> Result<Option<String>, ApiError> {
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        let is_uniform = !items.is_array() && !fits_nothing(items);
        let Some((least, most)) = bounds(schema, COUNTS).filter(|_| is_uniform) else {
            return Ok(None);
        };
        let item = self.value(items)?;
        let more = repeated(&format!("\",\" {item}"), least.max(1) - 1, most.map(|it| it - 1));
        Ok(Some(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" })))
    }

    fn object(&mut self, schema: &'a Value) -> Result<Option<String>, ApiError> {
        let properties = schema["properties"].as_object().into_iter().flat_map(Map::iter);
        let mut properties: Vec<_> = properties.filter(|(_, it)| !fits_nothing(it)).collect();
        let required = schema["required"].as_array().into_iter().flatten();
        let required: HashSet<_> = required.filter_map(Value::as_str).collect();
        let listed = properties.iter().filter(|(name, _)| required.contains(name.as_str())).count();
        let others = schema.get("additionalProperties");
        if listed < required.len() || properties.iter().any(|it| it.0.contains(self.delimiter)) {
            return Ok(None);
        }
        if schema["properties"].as_object().is_none_or(Map::is_empty) {
            if others.is_some_and(fits_nothing) {
                return Ok(Some(r#""{" "}""#.into()));
            }
            let value = self.value(others.unwrap_or(&Value::Bool(true)))?;
            return Ok(Some(self.map(&value)));
        }
        if others.is_some_and(|it| !fits_nothing(it)) {
            return Ok(None);
        }
        // Gemma's template sorts the properties, in a tool's declaration and in earlier calls.
        properties.sort_by_cached_key(|(name, _)| name.to_lowercase());
        // Both rules run from one property to the end: at an object's start, and after a member.
        let (mut first, mut later) = (quoted("}"), quoted("}"));
        for (name, property) in properties.into_iter().rev() {
            let key = match is_bare_key(name) {
                true => quoted(&format!("{name}:")),
                false => format!("{} \":\"", self.string(&quoted(name))),
            };
            let members = format!("{key} {} {later}", self.value(property)?);
            let is_optional = !required.contains(name.as_str());
            let or = |rest: &str| if is_optional { format!(" | {rest}") } else { String::new() };
            first = self.lark.rule(&format!("{members}{}", or(&first)));
            later = self.lark.rule(&format!("\",\" {members}{}", or(&later)));
        }
        Ok(Some(format!("\"{{\" {first}")))
    }
}

impl Tool<'_> {
    /// Returns the grammar of the arguments as one object, whose strings have this delimiter.
    pub(super) fn delimited(
        &self,
        lark: &mut Lark,
        delimiter: &'static str,
    ) -> Result<String, ApiError> {
        let given = self.object_schema()?;
        lark.check_size(self.param, given.to_string().len())?;
        // This refuses what no grammar can enforce, with its path in the client's schema.
        adjusted(&given).map_err(|error| ApiError::unenforceable(self.param, error))?;
        let root = unrolled(&given);
        let mut writer = Writer {
            lark,
            tool: self,
            root: &root,
            delimiter,
            targets: HashMap::new(),
            unwritten: Vec::new(),
            json_bytes: 0,
        };
        let object = if root["type"] == "object" { writer.native(&root)? } else { None };
        while let Some((name, target)) = writer.unwritten.pop() {
            let body = writer.value(target)?;
            writer.lark.define_rule(&name, &body);
        }
        match object {
            Some(object) => Ok(lark.shared_rule(&object)),
            None => self.object(lark),
        }
    }
}
