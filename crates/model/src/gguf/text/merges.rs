//! BPE's merges, as the file lists them or as the vocabulary implies them.

use super::keys::{Keys, missing, quoted};
use super::vocabulary::{Kind, Token, Vocabulary};

const MERGES: &str = "tokenizer.ggml.merges";
/// The bound on the sum of the tokens' squared lengths, which is what the time and the size of
/// implied merges grow with. Real vocabularies stay under a tenth of it.
const MAX_SPLIT_BYTES: u64 = 1 << 29;

/// The left and the right token.
pub type Merge<'a> = [&'a str; 2];

/// Reads the file's merges. Each is checked, since the `tokenizers` crate panics on some bad ones.
pub fn listed<'a>(keys: Keys<'a>, vocabulary: &Vocabulary) -> Result<Vec<Merge<'a>>, String> {
    // The converter leaves out an empty list, which is right for a vocabulary of bytes alone.
    let is_merged = |token: &Token| token.kind == Kind::Normal && token.text.chars().count() > 1;
    let lines = keys.strings(MERGES)?.unwrap_or_default();
    if lines.is_empty() && vocabulary.tokens().any(is_merged) {
        return Err(missing(MERGES));
    }
    let mut joined = String::new();
    let read = |(index, line): (usize, &'a str)| {
        let error = |cause: &str| format!("{MERGES} has {} at {index}, {cause}", quoted(line));
        let (left, right) = line.split_once(' ').ok_or_else(|| error("which is not a pair"))?;
        joined.clear();
        joined.extend([left, right]);
        match [left, right, &joined].into_iter().find(|it| vocabulary.find(it).is_none()) {
            Some(unknown) => Err(error(&format!("but {} is not a token", quoted(unknown)))),
            None => Ok([left, right]),
        }
    };
    lines.into_iter().enumerate().map(read).collect()
}

/// Returns the largest id that any of the merges takes or makes.
pub fn last_id(merges: &[Merge], vocabulary: &Vocabulary) -> Option<u32> {
    let last_of = |&[left, right]: &Merge| {
        let joined = [left, right].concat();
        [left, right, &joined].into_iter().filter_map(|it| Some(vocabulary.find(it)?.id)).max()
    };
    merges.iter().filter_map(last_of).max()
}

/// A merge that the vocabulary implies.
pub struct Implied<'a> {
    pub pair: Merge<'a>,
    /// The id of the token that the merge makes.
    pub id: u32,
}

/// Returns every way to make a normal token of two others, by the id of the result and then by the
/// length of the left part. SentencePiece and tiktoken allow all of these merges.
pub fn implied<'a>(vocabulary: &Vocabulary<'a>) -> Result<Vec<Implied<'a>>, String> {
    let normal = || vocabulary.tokens().filter(|token| token.kind == Kind::Normal);
    let squares = normal().map(|token| (token.text.len() as u64).saturating_pow(2));
    if squares.fold(0, u64::saturating_add) > MAX_SPLIT_BYTES {
        return Err("the tokens are too long to derive merges from them".into());
    }
    let is_normal = |text: &&str| vocabulary.find(text).is_some_and(|it| it.kind == Kind::Normal);
    let mut merges = Vec::new();
    for &Token { id, text, .. } in normal() {
        let pairs = text.char_indices().skip(1).map(|(at, _)| Merge::from(text.split_at(at)));
        let pairs = pairs.filter(|pair| pair.iter().all(is_normal));
        merges.extend(pairs.map(|pair| Implied { pair, id }));
    }
    Ok(merges)
}
