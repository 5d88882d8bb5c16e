//! Learns the schema of a route's body by watching its validation read sample bodies, so that the
//! description cannot drift from the code.

use std::cell::RefCell;

use serde_json::{Map, Value, json};

#[derive(Default)]
struct RecordedField {
    /// The field's path, without indices and with `*` for the keys of a map.
    path: String,
    schemas: Vec<Value>,
    /// The members that the field had in every sample, if it is an object.
    always_has: Option<Vec<String>>,
    was_required: bool,
}

/// Records which fields validation reads, and what it expects of each.
#[derive(Default)]
pub struct SchemaRecorder(RefCell<Vec<RecordedField>>);

fn without_indices(path: &str) -> String {
    let mut parts = path.split('[');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |path, part| {
        path + "[" + part.trim_start_matches(|c: char| c.is_ascii_digit())
    })
}

impl SchemaRecorder {
    fn with(&self, path: &str, change: impl FnOnce(&mut RecordedField)) {
        let (fields, path) = (&mut *self.0.borrow_mut(), without_indices(path));
        let index = fields.iter().position(|field| field.path == path).unwrap_or_else(|| {
            fields.push(RecordedField { path, ..RecordedField::default() });
            fields.len() - 1
        });
        change(&mut fields[index]);
    }

    pub fn member(&self, path: &str) {
        self.with(path, |_| {});
    }

    pub fn expect_schema(&self, path: &str, schema: Value) {
        self.with(path, |field| {
            let is_new = !field.schemas.contains(&schema);
            field.schemas.extend(is_new.then_some(schema));
        });
    }

    pub fn object(&self, path: &str, object: &Value) {
        self.expect_schema(path, json!({"type": "object"}));
        let names = object.as_object().into_iter().flat_map(Map::keys);
        self.with(path, |field| {
            let always_has = field.always_has.get_or_insert_with(|| names.cloned().collect());
            always_has.retain(|name| object.get(name).is_some());
        });
    }

    pub fn required(&self, path: &str) {
        self.with(path, |field| field.was_required = true);
    }

    /// Returns the schema of the field at `path`. The empty path gives the whole body's.
    pub fn schema_at(&self, path: &str) -> Value {
        let fields = self.0.borrow();
        let Some(field) = fields.iter().find(|field| field.path == path) else { return json!({}) };
        let prefix = if path.is_empty() { String::new() } else { format!("{path}.") };
        let members = fields.iter().filter_map(|member| {
            let name = member.path.strip_prefix(&prefix)?;
            (!name.is_empty() && !name.contains(['.', '['])).then_some((name, member))
        });
        let complete = |schema: &Value| {
            let mut schema = schema.clone();
            if schema["type"] == "array" {
                schema["items"] = self.schema_at(&format!("{path}[]"));
            } else if schema["type"] == "object" {
                let named = members.clone().filter(|(name, _)| *name != "*");
                let required = named.clone().filter(|(name, it)| {
                    it.was_required && field.always_has.iter().flatten().any(|had| had == name)
                });
                let properties: Map<_, _> =
                    named.map(|(name, it)| (name.into(), self.schema_at(&it.path))).collect();
                schema["properties"] = properties.into();
                schema["required"] = required.map(|(name, _)| name).collect();
                schema["additionalProperties"] = self.schema_at(&format!("{prefix}*"));
            }
            schema
        };
        match &field.schemas[..] {
            [] => json!({}),
            [schema] => complete(schema),
            schemas => json!({"anyOf": schemas.iter().map(complete).collect::<Vec<_>>()}),
        }
    }
}
