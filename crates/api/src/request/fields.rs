//! Typed access to a request's JSON. `null` is absent, and every complaint names the parameter,
//! what it must be and what it was.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde_json::Value;

use crate::error::ApiError;

/// How much of a wrong value an error quotes.
const QUOTED_CHARACTERS: usize = 80;

/// A value that is present, with its path from the top of the request.
pub struct Field<'a> {
    pub path: String,
    pub value: &'a Value,
}

/// A field that is known to be an object.
pub struct Object<'a>(Field<'a>);

impl<'a> Field<'a> {
    pub fn must_be(&self, expected: impl Display) -> ApiError {
        let given = quote(self.value);
        ApiError::invalid(&self.path, format_args!("must be {expected}, but is {given}"))
    }

    pub fn string(&self) -> Result<&'a str, ApiError> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn object(self) -> Result<Object<'a>, ApiError> {
        if self.value.is_object() { Ok(Object(self)) } else { Err(self.must_be("an object")) }
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f32, ApiError> {
        match self.value.as_f64() {
            Some(number) if range.contains(&number) => Ok(number as f32),
            _ => Err(self.must_be(format!("a number from {} to {}", range.start(), range.end()))),
        }
    }

    pub fn integer<T>(&self, range: RangeInclusive<T>) -> Result<T, ApiError>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        match self.value.as_i64().and_then(|integer| T::try_from(integer).ok()) {
            Some(integer) if range.contains(&integer) => Ok(integer),
            _ => Err(self.must_be(format!("an integer from {} to {}", range.start(), range.end()))),
        }
    }

    pub fn list(&self, most: usize) -> Result<impl Iterator<Item = Field<'a>>, ApiError> {
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list"))?;
        self.check_count(items.len(), most)?;
        let item = |(index, value)| Field { path: format!("{}[{index}]", self.path), value };
        Ok(items.iter().enumerate().map(item))
    }

    pub fn token_ids(&self, vocab_size: usize) -> Result<Vec<u32>, ApiError> {
        let id = |item: Field| item.token_id(item.value.as_u64(), vocab_size);
        self.list(usize::MAX)?.map(id).collect()
    }

    /// Checks `id`, which the caller has read from this field.
    pub fn token_id(&self, id: Option<u64>, vocab_size: usize) -> Result<u32, ApiError> {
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
        Ok(Self(Field { path: String::new(), value }))
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let value = self.0.value.get(name).filter(|value| !value.is_null())?;
        Some(Field { path: self.path_of(name), value })
    }

    pub fn require(&self, name: &str) -> Result<Field<'a>, ApiError> {
        self.get(name).ok_or_else(|| ApiError::invalid(&self.path_of(name), "is required"))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        let read = |field: Field| field.value.as_bool().ok_or_else(|| field.must_be("a boolean"));
        self.get(name).map(read).transpose()
    }

    pub fn string(&self, name: &str) -> Result<Option<&'a str>, ApiError> {
        self.get(name).map(|field| field.string()).transpose()
    }

    pub fn object(&self, name: &str) -> Result<Option<Object<'a>>, ApiError> {
        self.get(name).map(Field::object).transpose()
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f32>, ApiError> {
        self.get(name).map(|field| field.number(range)).transpose()
    }

    pub fn integer<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        self.get(name).map(|field| field.integer(range)).transpose()
    }

    /// The members that are present, by name.
    pub fn members(&self, most: usize) -> Result<Vec<(&'a str, Field<'a>)>, ApiError> {
        let names = self.0.value.as_object().into_iter().flat_map(|members| members.keys());
        self.0.check_count(names.clone().count(), most)?;
        Ok(names.filter_map(|name| Some((name.as_str(), self.get(name)?))).collect())
    }

    fn path_of(&self, name: &str) -> String {
        if self.0.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.0.path) }
    }
}

/// The value as JSON, cut short so that an error stays small.
pub fn quote(value: &Value) -> String {
    let json = value.to_string();
    match json.char_indices().nth(QUOTED_CHARACTERS) {
        Some((end, _)) => format!("{}...", &json[..end]),
        None => json,
    }
}
