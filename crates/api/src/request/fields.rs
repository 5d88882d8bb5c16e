//! Typed access to a request's JSON. `null` is absent, and every complaint names the parameter,
//! what it must be and what it was.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::SchemaRecorder;
use crate::error::ApiError;

/// How much of a wrong value an error quotes.
const QUOTED_CHARACTERS: usize = 80;

/// A value that is present, with its path from the top of the request.
pub struct Field<'a> {
    pub path: String,
    pub value: &'a Value,
    recorder: Option<&'a SchemaRecorder>,
}

fn number_schema(range: &RangeInclusive<f64>) -> Value {
    json!({"type": "number", "minimum": range.start(), "maximum": range.end()})
}

fn integer_schema(range: &RangeInclusive<impl Display>) -> Value {
    let [least, most] = [range.start(), range.end()].map(|it| it.to_string().parse::<i64>().ok());
    json!({"type": "integer", "minimum": least, "maximum": most})
}

fn word_schema(words: &[&str]) -> Value {
    json!({"type": "string", "enum": words})
}

/// A field that is known to be an object.
pub struct Object<'a>(Field<'a>);

impl<'a> Field<'a> {
    /// Creates a field for a value that the request does not hold as such.
    pub fn new(path: &str, value: &'a Value) -> Self {
        Self { path: path.into(), value, recorder: None }
    }

    fn note(&self, schema: impl FnOnce() -> Value) {
        if let Some(recorder) = self.recorder {
            recorder.expect_schema(&self.path, schema());
        }
    }

    pub fn must_be(&self, expected: impl Display) -> ApiError {
        let given = quote(self.value);
        ApiError::invalid(&self.path, format_args!("must be {expected}, but is {given}"))
    }

    pub fn string(&self) -> Result<&'a str, ApiError> {
        self.note(|| json!({"type": "string"}));
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn one_of(&self, words: &[&str]) -> Result<&'a str, ApiError> {
        self.note(|| word_schema(words));
        let word = self.value.as_str().filter(|word| words.contains(word));
        word.ok_or_else(|| self.must_be(format!("one of {}", words.join(", "))))
    }

    pub fn object(self) -> Result<Object<'a>, ApiError> {
        self.recorder.inspect(|recorder| recorder.object(&self.path, self.value));
        if self.value.is_object() { Ok(Object(self)) } else { Err(self.must_be("an object")) }
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f32, ApiError> {
        self.note(|| number_schema(&range));
        match self.value.as_f64() {
            Some(number) if range.contains(&number) => Ok(number as f32),
            _ => Err(self.must_be(format!("a number from {} to {}", range.start(), range.end()))),
        }
    }

    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Result<T, ApiError>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        self.note(|| integer_schema(&range));
        match self.value.as_i64().and_then(|integer| T::try_from(integer).ok()) {
            Some(integer) if range.contains(&integer) => Ok(integer),
            _ => Err(self.must_be(format!("an integer from {} to {}", range.start(), range.end()))),
        }
    }

    pub fn list(&self, most: usize) -> Result<impl Iterator<Item = Field<'a>> + use<'a>, ApiError> {
        self.note(|| json!({"type": "array", "maxItems": most.min(u32::MAX as usize)}));
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list"))?;
        self.check_count(items.len(), most)?;
        let (path, recorder) = (self.path.clone(), self.recorder);
        let item =
            move |(index, value)| Field { path: format!("{path}[{index}]"), value, recorder };
        Ok(items.iter().enumerate().map(item))
    }

    pub fn token_ids(&self, vocab_size: usize) -> Result<Vec<u32>, ApiError> {
        let id = |item: Field| item.token_id(item.value.as_u64(), vocab_size);
        self.list(usize::MAX)?.map(id).collect()
    }

    /// Checks `id`, which the caller has read from this field.
    pub fn token_id(&self, id: Option<u64>, vocab_size: usize) -> Result<u32, ApiError> {
        self.note(|| integer_schema(&(0..=vocab_size - 1)));
        id.and_then(|id| u32::try_from(id).ok())
            .filter(|&id| (id as usize) < vocab_size)
            .ok_or_else(|| {
                self.must_be(format!("a token id below the vocabulary size, {vocab_size}"))
            })
    }

    fn check_count(&self, count: usize, most: usize) -> Result<(), ApiError> {
        if count <= most {
            return Ok(());
        }
        let complaint = format!("must have at most {most} entries, but has {count}");
        Err(ApiError::invalid(&self.path, complaint))
    }
}

impl<'a> Object<'a> {
    pub fn root(value: &'a Value) -> Result<Self, ApiError> {
        if !value.is_object() {
            let message = format!("the body must be a JSON object, but is {}", quote(value));
            return Err(ApiError::new(StatusCode::BAD_REQUEST, message));
        }
        Ok(Self(Field::new("", value)))
    }

    pub fn recorded(value: &'a Value, recorder: &'a SchemaRecorder) -> Result<Self, ApiError> {
        Field { path: String::new(), value, recorder: Some(recorder) }.object()
    }

    pub fn value(&self) -> &'a Value {
        self.0.value
    }

    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// Returns the member, if it is present. A schema recorder gets `schema` either way.
    pub fn get_as(&self, name: &str, schema: impl FnOnce() -> Value) -> Option<Field<'a>> {
        if let Some(recorder) = self.0.recorder {
            recorder.expect_schema(&self.path_of(name), schema());
        }
        self.get(name)
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        self.0.recorder.inspect(|recorder| recorder.member(&self.path_of(name)));
        let value = self.0.value.get(name).filter(|value| !value.is_null())?;
        Some(Field { path: self.path_of(name), value, recorder: self.0.recorder })
    }

    pub fn require(&self, name: &str) -> Result<Field<'a>, ApiError> {
        self.0.recorder.inspect(|recorder| recorder.required(&self.path_of(name)));
        self.get(name).ok_or_else(|| ApiError::invalid(&self.path_of(name), "is required"))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        let read = |field: Field| field.value.as_bool().ok_or_else(|| field.must_be("a boolean"));
        self.get_as(name, || json!({"type": "boolean"})).map(read).transpose()
    }

    pub fn string(&self, name: &str) -> Result<Option<&'a str>, ApiError> {
        self.get_as(name, || json!({"type": "string"})).map(|field| field.string()).transpose()
    }

    pub fn one_of(&self, name: &str, words: &[&str]) -> Result<Option<&'a str>, ApiError> {
        self.get_as(name, || word_schema(words)).map(|field| field.one_of(words)).transpose()
    }

    /// Returns the objects of a list. An absent list counts as empty.
    pub fn objects(&self, name: &str, most: usize) -> Result<Vec<Object<'a>>, ApiError> {
        self.get(name).map_or(Ok(Vec::new()), |list| list.list(most)?.map(Field::object).collect())
    }

    pub fn object(&self, name: &str) -> Result<Option<Object<'a>>, ApiError> {
        self.get(name).map(Field::object).transpose()
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f32>, ApiError> {
        self.get_as(name, || number_schema(&range)).map(|field| field.number(range)).transpose()
    }

    pub fn integer<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        self.get_as(name, || integer_schema(&range)).map(|field| field.integer(range)).transpose()
    }

    /// Returns the members that are present, by name.
    pub fn members(&self, most: usize) -> Result<Vec<(&'a str, Field<'a>)>, ApiError> {
        let names = self.0.value.as_object().into_iter().flat_map(|members| members.keys());
        self.0.check_count(names.clone().count(), most)?;
        // A recorded schema has one entry for all names.
        let key = |name| if self.0.recorder.is_some() { "*" } else { name };
        let member = |name: &'a String| {
            let value = self.0.value.get(name).filter(|value| !value.is_null())?;
            Some((
                &**name,
                Field { path: self.path_of(key(&**name)), value, recorder: self.0.recorder },
            ))
        };
        Ok(names.filter_map(member).collect())
    }

    fn path_of(&self, name: &str) -> String {
        if self.0.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.0.path) }
    }
}

/// Returns the value as JSON, cut short so that an error stays small.
pub fn quote(value: &Value) -> String {
    let json = value.to_string();
    match json.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{}...", &json[..end]),
        None => json,
    }
}
