//! Rewrites the numeric bounds that llguidance cannot write. It reads bounds as doubles, and counts
//! in `i64`.

use serde_json::Value;

use super::error::SchemaError;
use super::keywords::Schema;

/// The size up to which a double holds every integer.
const EXACT: f64 = (1_u64 << 53) as f64;
/// The largest double below 2⁶³.
const WIDEST: f64 = (i64::MAX as f64).next_down();
/// The smallest size of a bound other than zero. A bound is written without an exponent, and each
/// of its digits nests a regex once more.
const FINEST: f64 = 1e-30;
/// The inclusive and the exclusive keyword of each side, and the sign of its direction.
const SIDES: [([&str; 2], f64); 2] =
    [(["minimum", "exclusiveMinimum"], -1.0), (["maximum", "exclusiveMaximum"], 1.0)];

pub fn adjust(schema: &mut Schema) -> Result<(), SchemaError> {
    for (keywords, sign) in SIDES {
        for (_, bound) in schema.iter_mut().filter(|(name, _)| keywords.contains(&name.as_str())) {
            if let Some(tiny) = bound.as_f64().filter(|it| *it != 0.0 && it.abs() < FINEST) {
                *bound = if sign * tiny > 0.0 { 0.0 } else { -sign * FINEST }.into();
            }
        }
    }
    narrow(schema)
}

/// Moves each large bound inwards, to a double that is certain to be within it.
fn narrow(schema: &mut Schema) -> Result<(), SchemaError> {
    let bound = |schema: &Schema, keyword| schema.get(keyword).and_then(Value::as_f64);
    let mut keywords = SIDES.iter().flat_map(|(keywords, _)| keywords);
    if !keywords.any(|&keyword| bound(schema, keyword).is_some_and(|it| it.abs() > EXACT)) {
        return Ok(());
    }
    let is_integer = schema.get("type").is_some_and(|kind| kind == "integer");
    for (keywords @ [inclusive, _], sign) in SIDES {
        // llguidance reads a maximum of `i64::MAX` as it is meant, since its conversion saturates.
        let is_kept = is_integer
            && sign > 0.0
            && bound(schema, inclusive) >= Some(i64::MAX as f64)
            && schema[inclusive].as_i64().is_none_or(|most| most == i64::MAX);
        let mut outwards = if is_kept { i64::MAX as f64 } else { WIDEST };
        for keyword in keywords.into_iter().filter(|&it| !is_kept || it != inclusive) {
            let Some(given) = bound(schema, keyword).map(|it| sign * it) else { continue };
            if given.abs() <= EXACT && keyword != inclusive {
                continue;
            }
            let is_exact = given.abs() <= EXACT
                || is_integer && keyword == inclusive && schema[keyword] == (sign * given) as i64;
            outwards = outwards.min(if is_exact { given } else { given.next_down() });
            if outwards < -WIDEST {
                return Err(SchemaError::at(keyword, "only numbers of over 63 bits fit"));
            }
            schema.shift_remove(keyword);
        }
        // serde_json does not read every double back exactly, as it does an integer.
        let bound = sign * outwards;
        let bound = if bound.abs() > EXACT { Value::from(bound as i64) } else { bound.into() };
        schema.insert(inclusive.into(), bound);
    }
    Ok(())
}
