//! The keys that clients may send, each with a name for logs, metrics and fair shares.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use trackyard_service::Reloading;

const MAX_NAME_CHARACTERS: usize = 64;

/// Names by the hashes of their keys. The time of a lookup so tells nothing of any key.
type Names = HashMap<blake3::Hash, Arc<str>>;

/// The default has no key and requires none.
#[derive(Clone, Default)]
pub struct ApiKeys {
    given: Names,
    file: Option<Arc<Reloading<Names>>>,
}

/// Returns the name and the key on a line, unless it is empty or a comment. No error quotes the
/// line, since any of its words may be a key.
fn parse_line(line: &str) -> Result<Option<(&str, &str)>> {
    let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
    let (name, key) = match words[..] {
        [] => return Ok(None),
        [name, key] => (name, key),
        [_] => bail!("it has one word, but needs a name, a space and a key"),
        _ => bail!("it has more than a name and a key, and neither may contain a space"),
    };
    let is_plain = |c: char| !c.is_control() && c != char::REPLACEMENT_CHARACTER;
    ensure!(name.chars().all(is_plain), "its name is not text in UTF-8");
    ensure!(name.chars().count() <= MAX_NAME_CHARACTERS, "its name has over 64 characters");
    ensure!(key.bytes().all(|it| it.is_ascii_graphic()), "its key has a character outside ASCII");
    ensure!(!key.starts_with(['"', '\'']), "its key is in quotes, which would be part of it");
    Ok(Some((name, key)))
}

fn parse(bytes: &[u8]) -> Result<Names> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut names = Names::new();
    for (line, number) in text.lines().zip(1..) {
        let parsed = parse_line(line).with_context(|| format!("line {number}"))?;
        let Some((name, key)) = parsed else { continue };
        let before = names.insert(blake3::hash(key.as_bytes()), name.into());
        ensure!(before.is_none_or(|it| *it == *name), "line {number}: another name has that key");
    }
    Ok(names)
}

impl ApiKeys {
    /// Requires `key`, if there is one.
    pub fn one(name: &str, key: Option<&str>) -> Self {
        let given = key.map(|key| (blake3::hash(key.as_bytes()), name.into()));
        Self { given: given.into_iter().collect(), file: None }
    }

    /// Also accepts the keys that a file has at the time of each request.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        let shown = path.display().to_string();
        let parse = move |files: &[Vec<u8>]| parse(&files[0]).context(shown.clone());
        Ok(Self { file: Some(Reloading::open("API keys", vec![path.into()], parse)?), ..self })
    }

    /// A file without keys admits nobody.
    pub fn are_required(&self) -> bool {
        !self.given.is_empty() || self.file.is_some()
    }

    pub fn name_of(&self, key: &[u8]) -> Option<Arc<str>> {
        let hash = blake3::hash(key);
        self.given.get(&hash).cloned().or_else(|| self.file.as_ref()?.get().get(&hash).cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let clean = parse("zoë k1\nci k2\nci k3\n".as_bytes()).unwrap();
        assert_eq!((clean.len(), &*clean[&blake3::hash(b"k1")]), (3, "zoë"));
        let saved = "\u{feff}# team\r\n\r\n zoë\u{a0}k1 # until May\r\nci\tk2\r\nci   k3\r\nci k3";
        let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!([saved.as_bytes(), &utf16].iter().all(|it| parse(it).unwrap() == clean));
    }

    #[test]
    fn a_bad_line_is_named_and_not_quoted() {
        let lines: [&[u8]; 6] =
            [b"secret", b"b,secret", b"a b secret", b"b secret1", b"b 'secret'", b"zo\xeb secret"];
        for line in lines {
            let error = format!("{:#}", parse(&[b"a secret1\n", line].concat()).err().unwrap());
            assert!(error.starts_with("line 2") && !error.contains("secret"), "{error}");
        }
    }
}
