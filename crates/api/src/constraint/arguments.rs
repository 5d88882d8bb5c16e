//! The grammar of one tool's arguments.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::input::CustomInput;
use super::lark::{ANY_TEXT, Lark, either, quoted};
use super::schema::{DEFINITIONS, ref_target};
use crate::calls::{Tags, ValueEncoding};
use crate::error::ApiError;

const ANNOTATIONS: [&str; 8] =
    ["deprecated", "title", "description", "default", "examples", "$schema", "$id", "$comment"];
/// Keywords about the whole object, which a grammar for each parameter cannot enforce.
const WHOLE_OBJECT_KEYWORDS: [&str; 17] = [
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "enum",
    "const",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "$dynamicRef",
];
/// The name of the definition that stands for a schema which refers to itself.
const ROOT: &str = "trackyard_root";

/// A function that the model may call.
pub struct Tool<'a> {
    pub name: &'a str,
    pub parameters: Option<&'a Value>,
    /// The input of a custom tool, which takes the place of `parameters`.
    pub input: Option<&'a CustomInput>,
    /// The request's parameter that errors in `parameters` or `input` name.
    pub param: &'a str,
    pub is_enforced: bool,
}

pub(super) fn keywords(schema: &Value) -> impl Iterator<Item = &str> {
    let names = schema.as_object().into_iter().flat_map(Map::keys);
    names.map(String::as_str).filter(|name| !ANNOTATIONS.contains(name))
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Chooses how a parameter's value is written. A string goes bare, as these models write it, unless
/// only JSON's grammar can hold it to its schema.
fn value_encoding(schema: &Value, is_enforced: bool) -> ValueEncoding {
    let options = schema.get("anyOf").map_or(std::slice::from_ref(schema), list);
    let all = options.iter().chain([schema]);
    let is_plain = all.flat_map(keywords).all(|name| ["type", "anyOf"].contains(&name));
    let mut types: Vec<_> =
        options.iter().flat_map(|it| list(&it["type"])).map(Value::as_str).collect();
    types.sort_unstable();
    match types[..] {
        _ if is_enforced
            && (!is_plain || schema.get("anyOf").and(schema.get("type")).is_some()) =>
        {
            ValueEncoding::Json
        }
        [Some("string")] => ValueEncoding::Bare,
        [Some("null"), Some("string")] => ValueEncoding::BareOrNull,
        _ if !is_enforced && types.iter().any(|it| it.is_none_or(|it| it == "string")) => {
            ValueEncoding::Either
        }
        _ => ValueEncoding::Json,
    }
}

/// Returns the values of a schema that only lists some one-line strings.
fn choices(schema: &Value) -> Option<Vec<&str>> {
    let mut others = keywords(schema).filter(|name| *name != "type" || schema[name] != "string");
    let values = match [others.next(), others.next()] {
        [Some("enum"), None] => schema["enum"].as_array().filter(|values| !values.is_empty())?,
        [Some("const"), None] => std::slice::from_ref(&schema["const"]),
        _ => return None,
    };
    values.iter().map(|value| value.as_str().filter(|text| !text.contains(['<', '\n']))).collect()
}

fn references(schema: &Value) -> Vec<String> {
    let text = schema.to_string();
    let rests = text.split("\"$ref\":\"").skip(1);
    rests.filter_map(|rest| rest.split('"').next()).map(String::from).collect()
}

/// Returns whether a `$ref` at any depth points to the top of the schema.
fn refers_to_root(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(refers_to_root),
        Value::Object(members) => value["$ref"] == "#" || members.values().any(refers_to_root),
        _ => false,
    }
}

/// Points every `$ref` to the top of the schema at the definition [`ROOT`] instead.
fn redirect_root_references(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(redirect_root_references),
        Value::Object(members) => {
            if let Some(target) = members.get_mut("$ref").filter(|target| **target == "#") {
                *target = format!("#/$defs/{ROOT}").into();
            }
            members.values_mut().for_each(redirect_root_references);
        }
        _ => {}
    }
}

/// Rewrites a recursive schema to have its properties at the top, and with references only to
/// definitions. Pydantic writes its top as a reference, and zod refers to its top.
pub(super) fn unrolled(given: &Value) -> Cow<'_, Value> {
    let is_recursive = refers_to_root(given);
    if !is_recursive && given.get("$ref").is_none() {
        return Cow::Borrowed(given);
    }
    let mut schema = given.clone();
    redirect_root_references(&mut schema);
    let target = ref_target(&schema, &schema);
    let is_alone = keywords(&schema)
        .all(|name| ["$ref", "type"].contains(&name) || DEFINITIONS.contains(&name));
    if let (Some(Value::Object(target)), Value::Object(top)) =
        (target.filter(|_| is_alone).cloned(), &mut schema)
    {
        top.shift_remove("$ref");
        top.extend(target.into_iter().filter(|(name, _)| !DEFINITIONS.contains(&name.as_str())));
    }
    if let Some(top) = schema.as_object_mut().filter(|_| is_recursive) {
        let mut root = top.clone();
        root.retain(|name, _| !DEFINITIONS.contains(&name.as_str()));
        if let Value::Object(definitions) = top.entry("$defs").or_insert(json!({})) {
            definitions.insert(ROOT.into(), root.into());
        }
    }
    Cow::Owned(schema)
}

impl Tool<'_> {
    fn refusal(&self, keyword: &str) -> ApiError {
        let complaint = format!("cannot be enforced in this model's form of calls: {keyword}");
        ApiError::invalid(self.param, complaint)
    }

    /// Returns the schema that the arguments must fit as a whole.
    pub(super) fn object_schema(&self) -> Result<Value, ApiError> {
        let mut schema = match self.parameters {
            _ if !self.is_enforced => json!({}),
            Some(given) => given.clone(),
            None => json!({"additionalProperties": false}),
        };
        if schema.get("type").is_some_and(|kind| kind != "object") {
            return Err(ApiError::invalid(self.param, r#"must have the type "object""#));
        }
        schema["type"] = "object".into();
        Ok(schema)
    }

    /// Returns the grammar of the arguments as one JSON object.
    pub(super) fn object(&self, lark: &mut Lark) -> Result<String, ApiError> {
        lark.json(self.param, &self.object_schema()?)
    }

    /// Returns one parameter's schema, with the definitions that it reaches.
    pub(super) fn property_schema(
        &self,
        property: &Value,
        whole: &Value,
    ) -> Result<Value, ApiError> {
        let (mut schema, mut open) = (json!({"allOf": [property]}), references(property));
        while let Some(reference) = open.pop() {
            let (group, name) = match reference.split('/').collect::<Vec<_>>()[..] {
                ["#", group, name, ..] if DEFINITIONS.contains(&group) => (group, name),
                _ => return Err(self.refusal("a $ref to anything but $defs")),
            };
            if let Some(definition) =
                whole[group].get(name).filter(|_| schema[group].get(name).is_none())
            {
                open.extend(references(definition));
                schema[group][name] = definition.clone();
            }
        }
        Ok(schema)
    }

    /// Returns the grammar of the arguments in a format with tags. Enforced arguments come in the
    /// schema's order. `note` is told the encoding of each parameter.
    pub(super) fn tagged(
        &self,
        lark: &mut Lark,
        tags: Tags,
        mut note: impl FnMut(&str, ValueEncoding),
    ) -> Result<String, ApiError> {
        let schema = &*self.parameters.map(unrolled).unwrap_or_default();
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let required_names: HashSet<_> = required.iter().filter_map(Value::as_str).collect();
        if self.is_enforced {
            let is_listed = |name: &Value| {
                name.as_str().is_some_and(|it| schema["properties"].get(it).is_some())
            };
            let unlisted =
                (!required.iter().all(is_listed)).then_some("required, beyond properties");
            let unknown =
                keywords(schema).find(|name| WHOLE_OBJECT_KEYWORDS.contains(name)).or(unlisted);
            unknown.map_or(Ok(()), |keyword| Err(self.refusal(&format!("{keyword}, at $"))))?;
        }
        let (text, close) = (lark.terminal(ANY_TEXT), lark.literal(tags.close));
        let [key, value, json_value, after] =
            [tags.key, tags.value, tags.json_value.unwrap_or(tags.value), tags.after]
                .map(|it| lark.literal(it));
        let bare = format!("{value} {}", lark.through(&text, &[tags.close]));
        // Without a tag of its own, JSON is one of the bare texts.
        let bare_or = |lark: &mut Lark, json: Value| match tags.json_value {
            Some(_) => (lark.json(self.param, &json))
                .map(|json| format!("({bare} | {json_value} {json} {close})")),
            None => Ok(bare.clone()),
        };
        let mut arguments = Vec::new();
        // Many properties may refer to one large definition, which is looked at only once.
        let mut bodies = HashMap::<_, (ValueEncoding, String)>::new();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            match name.contains(['<', '>', '\n']) {
                true if self.is_enforced => {
                    return Err(self.refusal(&format!("the property {name:?}")));
                }
                true => continue,
                false => {}
            }
            let is_only_reference = keywords(property).count() == 1;
            let resolved =
                ref_target(property, schema).filter(|_| is_only_reference).unwrap_or(property);
            let (encoding, body) = match bodies.get(&std::ptr::from_ref(resolved)) {
                Some(known) => known.clone(),
                None => match (choices(resolved), value_encoding(resolved, self.is_enforced)) {
                    (Some(choices), _) => {
                        (ValueEncoding::Bare, format!("{value} {} {close}", lark.choice(&choices)))
                    }
                    (_, ValueEncoding::Json) => {
                        let own = if self.is_enforced {
                            self.property_schema(property, schema)?
                        } else {
                            json!({})
                        };
                        let json = lark.json_at(self.param, &own, |it| it.in_property(name))?;
                        (ValueEncoding::Json, format!("{json_value} {json} {close}"))
                    }
                    (_, ValueEncoding::Bare) => (ValueEncoding::Bare, bare.clone()),
                    (_, encoding @ ValueEncoding::BareOrNull) => {
                        (encoding, bare_or(lark, json!({"type": "null"}))?)
                    }
                    (_, encoding @ ValueEncoding::Either) => (encoding, bare_or(lark, json!({}))?),
                },
            };
            bodies.insert(std::ptr::from_ref(resolved), (encoding, body.clone()));
            lark.check_size(self.param, 0)?;
            note(name, encoding);
            let is_optional = self.is_enforced && !required_names.contains(name.as_str());
            let rule = lark.rule(&format!("{key} {} {body} {after}", quoted(name)));
            arguments.push(if is_optional { rule + "?" } else { rule });
        }
        let arguments = match self.is_enforced {
            true => arguments.join(" "),
            false if arguments.is_empty() => {
                format!("({key} /[\\w.-]{{1,64}}/ {} {after})*", bare_or(lark, json!({}))?)
            }
            false => either(arguments) + "*",
        };
        Ok(match tags.blank.filter(|_| !self.is_enforced || required.is_empty()) {
            Some(blank) if arguments.is_empty() => format!("{}?", quoted(blank)),
            Some(blank) => either([arguments, quoted(blank)]),
            None => arguments,
        })
    }
}
