//! Rewrites the keywords of objects, arrays and unions that llguidance lacks, or follows into a
//! dead end.

use std::collections::HashSet;

use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;
use serde_json::{Map, Value, json};
use trackyard_grammar::{MAX_GRAMMAR_BYTES, regex_to_lark};

use super::error::SchemaError;
use super::keywords::{Schema, add_condition, ref_target};

/// llguidance allows 2,000 items at one place of an answer, and fails there if it needs more. An
/// object or an array that may come next takes one, and an optional property four.
const MAX_OPEN_ITEMS: usize = 1920;
const ITEMS_PER_PROPERTY: usize = 4;
const MAX_OPTIONAL_RUN: usize = MAX_OPEN_ITEMS / ITEMS_PER_PROPERTY;
/// The items of a set of up to this many values may come in any order, and those of a larger one in
/// the order of its `enum`. With either limit, at most 326 lists fit.
const MAX_UNORDERED_VALUES: usize = 5;
const MAX_SET_VALUES: usize = 8;
/// The limit on a pattern whose names are listed, on their number, and on their length.
const MAX_LISTED: usize = 512;
/// The longest chain of references that is followed to look at a schema.
const MAX_HOPS: usize = 8;

fn count(schema: &Schema, keyword: &str) -> Option<usize> {
    schema.get(keyword)?.as_f64().map(|number| number as usize)
}

/// Returns all values that can fit, if the schema lists them.
fn listed(schema: &Value) -> Option<&[Value]> {
    const BOOLEANS: &[Value] = &[Value::Bool(true), Value::Bool(false)];
    let values = schema["enum"].as_array().map(Vec::as_slice);
    let single = schema.get("const").map(std::slice::from_ref);
    values.or(single).or((schema["type"] == "boolean").then_some(BOOLEANS))
}

/// Returns all names that match a pattern, if they are few.
fn matched_names(pattern: &str) -> Option<Vec<String>> {
    // Unicode's classes and folded cases are costly to parse, and have too many names anyway.
    let is_costly = [r"\p", r"\P", "(?"].iter().any(|it| pattern.replace("(?:", "").contains(it));
    let plain =
        (pattern.len() <= MAX_LISTED && !is_costly).then(|| regex_to_lark(pattern, "dws"))?;
    let regex = regex_syntax::parse(&plain).ok()?;
    let (start, end) = (regex.properties().look_set_prefix(), regex.properties().look_set_suffix());
    let mut extractor = Extractor::new();
    extractor.limit_class(MAX_LISTED).limit_repeat(MAX_LISTED).limit_total(MAX_LISTED);
    let names = extractor.limit_literal_len(MAX_LISTED).extract(&regex);
    let is_whole = start.contains(Look::Start) && end.contains(Look::End) && names.is_exact();
    let names = names.literals().filter(|_| is_whole)?.iter();
    names.map(|name| String::from_utf8(name.as_bytes().into()).ok()).collect()
}

fn add_property(schema: &mut Schema, name: &str, condition: &Value) {
    if let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) {
        let both = properties.get(name).map(|own| json!({"allOf": [own, condition]}));
        properties.insert(name.into(), both.unwrap_or_else(|| condition.clone()));
    }
}

/// Returns for each property the number of consecutive optional properties that end with it.
fn optional_runs(schema: &Schema) -> impl Iterator<Item = usize> {
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    let names = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    names.scan(0, move |run, name| {
        *run = if required.contains(name.as_str()) { 0 } else { *run + 1 };
        Some(*run)
    })
}

/// Refuses an object whose numbers of properties llguidance cannot follow. `merged` are the cases
/// of its `allOf`, whose properties follow each other.
fn check_counts(schema: &Schema, merged: &[&Schema]) -> Result<(), SchemaError> {
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    if count(schema, "minProperties") > Some(required.max(1)) {
        return Err(SchemaError::at(
            "minProperties",
            "a number of keys that one could meet by repeating",
        ));
    }
    let longest = |schema: &&Schema| optional_runs(schema).max().unwrap_or(0);
    match merged.iter().chain([&schema]).map(longest).sum() {
        ..=MAX_OPTIONAL_RUN => Ok(()),
        optional => Err(SchemaError::at(
            "properties",
            format!(
                "an object has {optional} optional properties in a row, and {MAX_OPTIONAL_RUN} can be followed"
            ),
        )),
    }
}

/// Returns the parser items that one case of a union takes at its start. Plain values share one.
fn opening_items(case: &Value) -> usize {
    let Some(schema) = case.as_object() else { return 0 };
    let is_nested =
        ["properties", "items", "prefixItems"].iter().any(|it| schema.contains_key(*it));
    let leading = optional_runs(schema).take_while(|&run| run > 0).count();
    // An additional property may come in their place.
    usize::from(is_nested) + ITEMS_PER_PROPERTY * (leading + usize::from(leading > 0))
}

/// Turns a `oneOf` with a discriminator into an `anyOf`. The cases exclude each other once that
/// property is there, which llguidance cannot see through references.
fn discriminate(schema: &mut Schema) {
    let tag = schema.get("discriminator").and_then(|it| it.get("propertyName")).cloned();
    if let Some(tag) = tag
        && let Some(cases) = schema.shift_remove("oneOf")
    {
        add_condition(schema, json!({"anyOf": cases}));
        add_condition(schema, json!({"required": [tag]}));
    }
}

/// Expands the keywords of collections throughout one schema, within a limit on what they add to
/// it.
pub struct Expander<'a> {
    /// The client's whole schema, into which references point.
    original: &'a Value,
    added_bytes: usize,
}

impl<'a> Expander<'a> {
    pub fn new(original: &'a Value) -> Self {
        Self { original, added_bytes: 0 }
    }

    /// Follows a schema that only refers to another.
    fn resolved<'b>(&self, mut schema: &'b Value) -> &'b Value
    where
        'a: 'b,
    {
        for _ in 0..MAX_HOPS {
            schema = ref_target(schema, self.original).unwrap_or(schema);
        }
        schema
    }

    /// Counts what a keyword expands to, which can be many times its own size.
    fn charge(&mut self, keyword: &str, bytes: usize) -> Result<(), SchemaError> {
        self.added_bytes += bytes;
        let cause =
            || SchemaError::at(keyword, format!("it expands to over {MAX_GRAMMAR_BYTES} bytes"));
        (self.added_bytes <= MAX_GRAMMAR_BYTES).then_some(()).ok_or_else(cause)
    }

    pub fn adjust(&mut self, schema: &mut Schema) -> Result<(), SchemaError> {
        self.check_unions(schema)?;
        discriminate(schema);
        self.unique_items(schema)?;
        self.property_names(schema)?;
        self.pattern_properties(schema)?;
        let cases = schema.get("allOf").and_then(Value::as_array).into_iter().flatten();
        let merged: Vec<_> = cases.filter_map(|case| self.resolved(case).as_object()).collect();
        // Many schemas may refer to one large object.
        let sizes = merged.iter().filter_map(|it| it.get("properties")?.as_object()).map(Map::len);
        self.charge("allOf", sizes.sum())?;
        check_counts(schema, &merged)
    }

    fn check_unions(&mut self, schema: &Schema) -> Result<(), SchemaError> {
        for keyword in ["anyOf", "oneOf", "enum"] {
            let mut items = 0;
            for case in schema.get(keyword).and_then(Value::as_array).into_iter().flatten() {
                items += match (keyword, self.resolved(case)) {
                    ("enum", _) => usize::from(case.is_array() || case.is_object()),
                    (_, case) => {
                        // Many unions may refer to one large object.
                        self.charge(keyword, case["required"].as_array().map_or(0, Vec::len))?;
                        opening_items(case)
                    }
                };
                if items > MAX_OPEN_ITEMS {
                    let cause = "too many alternatives are open at once; use fewer cases, or start \
                                 each with a required property";
                    return Err(SchemaError::at(keyword, cause));
                }
            }
        }
        Ok(())
    }

    /// Lists the arrays that fit, where the items come from a small set.
    fn unique_items(&mut self, schema: &mut Schema) -> Result<(), SchemaError> {
        let most = count(schema, "maxItems").unwrap_or(usize::MAX);
        if schema.shift_remove("uniqueItems") != Some(Value::Bool(true)) || most <= 1 {
            return Ok(());
        }
        let items = schema.get("items").filter(|_| !schema.contains_key("prefixItems"));
        let values = items.and_then(|items| listed(self.resolved(items)));
        let values = values.filter(|values| values.len() <= MAX_SET_VALUES).ok_or_else(|| {
            let cause = format!(
                "unique items, unless they are of an enum of up to {MAX_SET_VALUES} values"
            );
            SchemaError::at("uniqueItems", cause)
        })?;
        let (mut lists, mut next) = (vec![Vec::<usize>::new()], 0);
        while let Some(list) = lists.get(next).filter(|list| list.len() < most).cloned() {
            let is_ordered = values.len() > MAX_UNORDERED_VALUES;
            let first = list.last().filter(|_| is_ordered).map_or(0, |last| last + 1);
            let new = (first..values.len())
                .filter(|&new| list.iter().all(|&it| values[it] != values[new]));
            lists.extend(new.map(|new| [&list[..], &[new]].concat()));
            next += 1;
        }
        let sizes: Vec<_> = values.iter().map(|value| value.to_string().len()).collect();
        self.charge("uniqueItems", lists.iter().flatten().map(|&index| sizes[index]).sum())?;
        let arrays =
            lists.iter().map(|list| list.iter().map(|&it| values[it].clone()).collect::<Value>());
        let others = json!({"type": ["null", "boolean", "number", "string", "object"]});
        let condition = json!({"anyOf": [{"enum": arrays.collect::<Value>()}, others]});
        add_condition(schema, condition);
        Ok(())
    }

    /// Turns the keys of a map into properties or a pattern, where they are a list or a pattern.
    fn property_names(&mut self, schema: &mut Schema) -> Result<(), SchemaError> {
        let Some(keys) = schema.get("propertyNames").map(|keys| self.resolved(keys)) else {
            return Ok(());
        };
        let is_rule =
            |name: &&String| !["type", "title", "description", "format"].contains(&name.as_str());
        let rules: Vec<_> =
            keys.as_object().into_iter().flat_map(Map::keys).filter(is_rule).collect();
        let is_map =
            !schema.contains_key("properties") && !schema.contains_key("patternProperties");
        let (keyword, names) = match &rules[..] {
            [] => {
                schema.shift_remove("propertyNames");
                return Ok(());
            }
            [rule] if is_map && *rule == "pattern" => {
                ("patternProperties", std::slice::from_ref(&keys["pattern"]))
            }
            [_] if is_map && let Some(names) = listed(keys) => ("properties", names),
            _ => return Ok(()),
        };
        let value = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let names = names.iter().filter_map(Value::as_str);
        let value_bytes = value.to_string().len();
        self.charge("propertyNames", names.clone().map(|name| name.len() + value_bytes).sum())?;
        let members: Schema = names.map(|name| (name.into(), value.clone())).collect();
        schema.shift_remove("propertyNames");
        schema.extend([
            (keyword.into(), members.into()),
            ("additionalProperties".into(), false.into()),
        ]);
        Ok(())
    }

    /// Moves a pattern into `properties` if those take all of its names. llguidance would offer a
    /// further key for it, and then find none.
    fn pattern_properties(&mut self, schema: &mut Schema) -> Result<(), SchemaError> {
        let Some(Value::Object(patterns)) = schema.get_mut("patternProperties") else {
            return Ok(());
        };
        let mut open = Map::new();
        let patterns = std::mem::take(patterns);
        let named =
            schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
        let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
        let taken: HashSet<_> =
            named.cloned().chain(required.filter_map(Value::as_str).map(String::from)).collect();
        for (pattern, condition) in patterns {
            let names = matched_names(&pattern).unwrap_or_default();
            self.charge("patternProperties", names.iter().map(String::len).sum())?;
            // Another case of an `allOf` may take a single name. Counts cannot go with properties.
            let is_single = names.len() == 1 && !schema.contains_key("maxProperties");
            if names.is_empty() || !is_single && !names.iter().all(|name| taken.contains(name)) {
                open.insert(pattern, condition);
                continue;
            }
            let bytes = condition.to_string().len();
            self.charge("patternProperties", names.iter().map(|name| name.len() + bytes).sum())?;
            let mut seen = HashSet::new();
            names
                .iter()
                .filter(|name| seen.insert(*name))
                .for_each(|name| add_property(schema, name, &condition));
        }
        schema.insert("patternProperties".into(), open.into());
        Ok(())
    }
}
