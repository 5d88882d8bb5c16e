//! Parses the keys and values at the start of a GGUF file.

use serde_json::{Map, Value};

use super::reader::Reader;
use crate::Result;

/// A file's keys and values. Integers, floats, booleans, strings and arrays are their JSON kinds.
///
/// A float that is not finite is null, and bytes of a string that are not UTF-8 are U+FFFD.
pub(crate) type Metadata = Map<String, Value>;

/// The limit on the items of all arrays together. The largest vocabularies take a third of it.
const MAX_ITEMS: u64 = 1 << 22;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Returns the fewest bytes that a value of a type takes, unless the type is an array or unknown.
fn least_bytes(kind: u32) -> Option<u64> {
    match kind {
        0 | 1 | 7 => Some(1),
        2 | 3 => Some(2),
        4..=6 => Some(4),
        STRING | 10..=12 => Some(8),
        _ => None,
    }
}

fn scalar(reader: &mut Reader, key: &str, kind: u32) -> Result<Value> {
    Ok(match kind {
        0 => u8::from_le_bytes(reader.array()?).into(),
        1 => i8::from_le_bytes(reader.array()?).into(),
        2 => u16::from_le_bytes(reader.array()?).into(),
        3 => i16::from_le_bytes(reader.array()?).into(),
        4 => reader.u32()?.into(),
        5 => i32::from_le_bytes(reader.array()?).into(),
        6 => f32::from_le_bytes(reader.array()?).into(),
        7 => (reader.array()? != [0]).into(),
        STRING => {
            let bytes = reader.u64()?;
            String::from_utf8_lossy(reader.take(bytes)?).into()
        }
        10 => reader.u64()?.into(),
        11 => i64::from_le_bytes(reader.array()?).into(),
        12 => f64::from_le_bytes(reader.array()?).into(),
        _ => return Err(reader.damaged(format!("{key} has a value of type {kind}"))),
    })
}

/// Reads `keys` entries. The tokenizer's arrays are left out unless `keeps_vocabulary` is set.
pub(super) fn read(reader: &mut Reader, keys: u64, keeps_vocabulary: bool) -> Result<Metadata> {
    let (mut metadata, mut items_left) = (Metadata::new(), MAX_ITEMS);
    for _ in 0..keys {
        let key = reader.name()?;
        let value = match reader.u32()? {
            ARRAY => {
                let kind = reader.u32()?;
                let unknown = || reader.damaged(format!("{key} is an array of type {kind}"));
                let item_bytes = least_bytes(kind).ok_or_else(unknown)?;
                let items = reader.count(&format!("items in {key}"), items_left)?;
                items_left -= items;
                // This shows that the file can hold the items, and fetches many in one request.
                reader.peek(items * item_bytes)?;
                if !keeps_vocabulary && key.starts_with("tokenizer.") {
                    (0..items).try_for_each(|_| scalar(reader, &key, kind).map(drop))?;
                    continue;
                }
                let mut array = Vec::with_capacity(items as usize);
                for _ in 0..items {
                    array.push(scalar(reader, &key, kind)?);
                }
                array.into()
            }
            kind => scalar(reader, &key, kind)?,
        };
        if metadata.contains_key(&key) {
            return Err(reader.damaged(format!("it has the key {key} twice")));
        }
        metadata.insert(key, value);
    }
    Ok(metadata)
}
