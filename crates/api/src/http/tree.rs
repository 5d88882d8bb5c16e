//! Measures the tree that a JSON text would become, without building it. A tree can take 150 times
//! the memory of its text.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::json::sanitized;

/// The memory of a value in its parent's storage, with spare capacity and the smallest allocation
/// for a key.
const VALUE_BYTES: usize = 128;
/// The first allocation of an array or an object.
const CONTAINER_BYTES: usize = 320;
/// The memory of a number in a long list.
const ID_BYTES: usize = 80;
/// serde_json parses the string under this key as JSON, with no limit on how deep that nests.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// The memory of a tree, without the content of its strings.
#[derive(Default)]
pub struct TreeSize {
    /// The memory of the prompt's token ids, which validation never copies as JSON.
    pub id_bytes: usize,
    pub other_bytes: usize,
    has_reserved_key: bool,
}

impl TreeSize {
    pub fn of(json: &[u8]) -> serde_json::Result<Self> {
        let mut size = Self::default();
        let mut text = serde_json::Deserializer::from_slice(json);
        Measure { size: &mut size, place: Place::Body }.deserialize(&mut text)?;
        match size.has_reserved_key {
            true => Err(Error::custom(format_args!("the key {RESERVED_KEY} is reserved"))),
            false => Ok(size),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Body,
    Ids,
    /// A field whose string validation parses as JSON.
    Quoted,
    /// The JSON within a `Quoted` string.
    InQuotes,
    Other,
}

struct Measure<'a> {
    size: &'a mut TreeSize,
    place: Place,
}

impl Measure<'_> {
    fn at(&mut self, place: Place) -> Measure<'_> {
        Measure { size: self.size, place }
    }

    fn add<E>(&mut self, bytes: usize) -> Result<(), E> {
        self.size.other_bytes += bytes;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Measure<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Measure<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_unit<E>(mut self) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_bool<E>(mut self, _: bool) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_i64<E>(mut self, _: i64) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_f64<E>(mut self, _: f64) -> Result<(), E> {
        self.add(VALUE_BYTES)
    }

    fn visit_u64<E>(mut self, _: u64) -> Result<(), E> {
        if self.place != Place::Ids {
            return self.add(VALUE_BYTES);
        }
        self.size.id_bytes += ID_BYTES;
        Ok(())
    }

    fn visit_str<E>(mut self, text: &str) -> Result<(), E> {
        if self.place == Place::Quoted {
            // Validation deals with a string that is no JSON, after building as much as is counted.
            let json = sanitized(text);
            let _ = self
                .at(Place::InQuotes)
                .deserialize(&mut serde_json::Deserializer::from_str(&json));
        }
        self.add(VALUE_BYTES)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.add::<A::Error>(VALUE_BYTES + CONTAINER_BYTES)?;
        let place = self.place;
        while items.next_element_seed(self.at(place))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        self.add::<A::Error>(VALUE_BYTES + CONTAINER_BYTES)?;
        while let Some(key) = members.next_key::<String>()? {
            self.size.has_reserved_key |= key == RESERVED_KEY;
            let place = match (self.place, &*key) {
                (Place::InQuotes, _) => Place::InQuotes,
                (Place::Body, "prompt" | "tokens") => Place::Ids,
                (_, "arguments" | "guided_json" | "json") => Place::Quoted,
                _ => Place::Other,
            };
            members.next_value_seed(self.at(place))?;
        }
        Ok(())
    }
}
