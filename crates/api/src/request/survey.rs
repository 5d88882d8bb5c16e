//! Learns the schema of a route's body by watching its validation read sample bodies, so that the
//! description cannot drift from the code.

use std::cell::RefCell;

use serde_json::{Map, Value, json};

#[derive(Default)]
struct Note {
    /// The field's path, without indices and with `*` for the keys of a map.
    path: String,
    forms: Vec<Value>,
    /// The members that the field had in every sample, if it is an object.
    always_has: Option<Vec<String>>,
    was_required: bool,
}

/// Records which fields validation reads, and what it expects of each.
#[derive(Default)]
pub struct Survey(RefCell<Vec<Note>>);

fn general(path: &str) -> String {
    let mut parts = path.split('[');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |path, part| {
        path + "[" + part.trim_start_matches(|c: char| c.is_ascii_digit())
    })
}

impl Survey {
    fn with(&self, path: &str, change: impl FnOnce(&mut Note)) {
        let (notes, path) = (&mut *self.0.borrow_mut(), general(path));
        let index = notes.iter().position(|note| note.path == path).unwrap_or_else(|| {
            notes.push(Note { path, ..Note::default() });
            notes.len() - 1
        });
        change(&mut notes[index]);
    }

    pub fn member(&self, path: &str) {
        self.with(path, |_| {});
    }

    pub fn form(&self, path: &str, form: Value) {
        self.with(path, |note| {
            let is_new = !note.forms.contains(&form);
            note.forms.extend(is_new.then_some(form));
        });
    }

    pub fn object(&self, path: &str, object: &Value) {
        self.form(path, json!({"type": "object"}));
        let names = object.as_object().into_iter().flat_map(Map::keys);
        self.with(path, |note| {
            let always_has = note.always_has.get_or_insert_with(|| names.cloned().collect());
            always_has.retain(|name| object.get(name).is_some());
        });
    }

    pub fn required(&self, path: &str) {
        self.with(path, |note| note.was_required = true);
    }

    /// Returns the schema of the field at `path`. The empty path gives the whole body's.
    pub fn schema(&self, path: &str) -> Value {
        let notes = self.0.borrow();
        let Some(note) = notes.iter().find(|note| note.path == path) else { return json!({}) };
        let prefix = if path.is_empty() { String::new() } else { format!("{path}.") };
        let members = notes.iter().filter_map(|member| {
            let name = member.path.strip_prefix(&prefix)?;
            (!name.is_empty() && !name.contains(['.', '['])).then_some((name, member))
        });
        let complete = |form: &Value| {
            let mut form = form.clone();
            if form["type"] == "array" {
                form["items"] = self.schema(&format!("{path}[]"));
            } else if form["type"] == "object" {
                let named = members.clone().filter(|(name, _)| *name != "*");
                let required = named.clone().filter(|(name, it)| {
                    it.was_required && note.always_has.iter().flatten().any(|had| had == name)
                });
                let schemas: Map<_, _> =
                    named.map(|(name, it)| (name.into(), self.schema(&it.path))).collect();
                form["properties"] = schemas.into();
                form["required"] = required.map(|(name, _)| name).collect();
                form["additionalProperties"] = self.schema(&format!("{prefix}*"));
            }
            form
        };
        match &note.forms[..] {
            [] => json!({}),
            [form] => complete(form),
            forms => json!({"anyOf": forms.iter().map(complete).collect::<Vec<_>>()}),
        }
    }
}
