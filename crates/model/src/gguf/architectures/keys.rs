//! Reads an architecture's metadata, with errors that name the key.

use std::ops::Range;

use serde_json::Value;

use crate::config::check_size;
use crate::files::Location;
use crate::gguf::header::Header;

pub(super) const MAX_LAYERS: usize = 1 << 9;
/// The most characters of a value that an error shows.
const SHOWN_CHARACTERS: usize = 60;

/// A count fits 32 bits, so that a product of two cannot overflow.
fn as_count(value: &Value) -> Option<usize> {
    Some(u32::try_from(value.as_u64()?).ok()? as usize)
}

/// The keys of one architecture. Methods take their names without the architecture's prefix.
pub(super) struct Keys<'a> {
    pub header: &'a Header,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn new(header: &'a Header, architecture: &'a str) -> Self {
        Self { header, architecture }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.header.metadata.get(&self.name(key))
    }

    /// Returns an error that shows a key's value, and then says `why` it is refused.
    pub fn refusal(&self, key: &str, why: &str) -> String {
        let value = self.get(key).map_or("missing".into(), Value::to_string);
        let shown: String = value.chars().take(SHOWN_CHARACTERS).collect();
        format!("{} is {shown}, {why}", self.name(key))
    }

    pub fn unsupported(&self, key: &str) -> String {
        self.refusal(key, "which is not supported")
    }

    /// Reads one value for all layers. A file may also give it once for each layer.
    fn read<T>(
        &self,
        key: &str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let value = match self.get(key) {
            None => return Ok(None),
            Some(Value::Array(all)) => {
                all.first().filter(|first| all.iter().all(|it| it == *first))
            }
            value => value,
        };
        let wrong = || self.refusal(key, &format!("but must be one {kind} for all layers"));
        value.and_then(convert).map(Some).ok_or_else(wrong)
    }

    fn required<T>(&self, key: &str, value: Option<T>) -> Result<T, String> {
        value.ok_or_else(|| format!("{} is missing", self.name(key)))
    }

    /// Reads a count, which may be zero.
    pub fn count(&self, key: &str) -> Result<Option<usize>, String> {
        self.read(key, "count", as_count)
    }

    /// Reads a count, of which llama.cpp takes zero to mean that it is not given.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>, String> {
        Ok(self.count(key)?.filter(|size| *size > 0))
    }

    pub fn size(&self, key: &str) -> Result<usize, String> {
        let size = self.required(key, self.count(key)?)?;
        if size == 0 { Err(self.refusal(key, "but must be positive")) } else { Ok(size) }
    }

    /// Reads a number, of which llama.cpp takes zero to mean that it is not given.
    pub fn optional_number(&self, key: &str) -> Result<Option<f32>, String> {
        let finite = |value: &Value| Some(value.as_f64()? as f32).filter(|it| it.is_finite());
        Ok(self.read(key, "number", finite)?.filter(|number| *number != 0.0))
    }

    pub fn number(&self, key: &str) -> Result<f32, String> {
        self.required(key, self.optional_number(key)?)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        self.read(key, "boolean", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>, String> {
        self.read(key, "string", Value::as_str)
    }

    /// Reads a list with a flag for each of the model's own layers.
    pub fn layer_flags(&self, key: &str) -> Result<Option<Vec<bool>>, String> {
        let Some(Value::Array(all)) = self.get(key) else { return Ok(None) };
        let flag = |value: &Value| value.as_bool().or(value.as_u64().map(|number| number != 0));
        let flags = all.get(self.layers()?).and_then(|own| own.iter().map(flag).collect());
        flags.map(Some).ok_or_else(|| self.refusal(key, "but must have a flag for each layer"))
    }

    /// Reads a count for each of the model's own layers. A file may also give one for all.
    pub fn layer_counts(&self, key: &str) -> Result<Vec<usize>, String> {
        let layers = self.layers()?;
        let Some(Value::Array(all)) = self.get(key) else {
            return Ok(vec![self.required(key, self.count(key)?)?; layers.len()]);
        };
        let counts = all.get(layers).and_then(|own| own.iter().map(as_count).collect());
        counts.ok_or_else(|| self.refusal(key, "but must have a count for each layer"))
    }

    /// Reads a short list of whole numbers, which is empty if it is missing.
    pub fn numbers(&self, key: &str) -> Result<Vec<u64>, String> {
        let Some(list) = self.get(key) else { return Ok(Vec::new()) };
        let all = list.as_array().filter(|all| all.len() <= MAX_LAYERS);
        let numbers = all.and_then(|all| all.iter().map(Value::as_u64).collect());
        numbers.ok_or_else(|| self.refusal(key, "but must be a short list of whole numbers"))
    }

    /// Refuses a key that is present, unless it is one of these numbers in every layer. A boolean
    /// counts as zero or one.
    pub fn only(&self, key: &str, allowed: &[f64]) -> Result<(), String> {
        let is_allowed = |value: &Value| {
            let number = value.as_f64().or(value.as_bool().map(f64::from));
            number.is_some_and(|number| allowed.contains(&number))
        };
        match self.get(key) {
            Some(Value::Array(all)) if all.iter().all(is_allowed) => Ok(()),
            Some(value) if !is_allowed(value) => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// Returns the model's own layers. Those for multi-token prediction follow them.
    pub fn layers(&self) -> Result<Range<usize>, String> {
        let all = self.size("block_count")?;
        check_size(&self.name("block_count"), all, MAX_LAYERS)?;
        match self.count("nextn_predict_layers")?.unwrap_or(0) {
            extra if extra < all => Ok(0..all - extra),
            _ => Err(self.refusal("nextn_predict_layers", "which leaves the model no layer")),
        }
    }

    pub fn tensor(&self, name: &str) -> Option<&'a Location> {
        self.header.index.get(name)
    }

    pub fn some_layer_has(&self, tensor: &str) -> Result<bool, String> {
        Ok(self.layers()?.any(|layer| self.tensor(&format!("blk.{layer}.{tensor}")).is_some()))
    }
}
