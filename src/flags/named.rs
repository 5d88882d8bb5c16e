//! Flags of the form `NAME=VALUE`, of which one argument or variable may hold several.

/// Parses `NAME=VALUE` by splitting at the first `=`.
///
/// The value may hold more pairs, which [`split_pairs`] finds.
pub fn parse_named(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into()));
    pair.ok_or("it must be a name, = and a value".into())
}

/// Splits values that hold further pairs. A separator starts another pair only where a name and `=`
/// follow it, and is otherwise part of the value.
pub fn split_pairs(given: &[(String, String)], separator: char) -> Vec<(String, String)> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for (name, values) in given {
        let mut pieces = values.split(separator);
        let mut pair = (name.clone(), pieces.next().unwrap_or_default().to_owned());
        for piece in pieces {
            match parse_named(piece).ok().filter(|(name, _)| !name.contains(char::is_whitespace)) {
                Some(next) => pairs.push(std::mem::replace(&mut pair, next)),
                None => pair.1.extend([separator].into_iter().chain(piece.chars())),
            }
        }
        pairs.push(pair);
    }
    pairs.into_iter().map(|(name, value)| (name, value.trim().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_separator_is_text_unless_a_name_follows() {
        for (text, expected) in [
            ("arms=Guns; also bombs", &[("arms", "Guns; also bombs")][..]),
            ("arms=Guns ; self-harm = Any;thing", &[("arms", "Guns"), ("self-harm", "Any;thing")]),
            ("math=Sums; such as 1 + 1 = 2", &[("math", "Sums; such as 1 + 1 = 2")]),
        ] {
            let pairs = split_pairs(&[parse_named(text).unwrap()], ';');
            let pairs: Vec<_> = pairs.iter().map(|(name, value)| (&**name, &**value)).collect();
            assert_eq!(pairs, expected);
        }
    }
}
