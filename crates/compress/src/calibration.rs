//! Chooses the parts of a text to calibrate with.

use anyhow::{Result, ensure};

const EXCERPT_TOKENS: usize = 512;
const TOKENS_PER_OPENING: usize = 8;
/// The tokens of an excerpt take roughly between these two numbers of bytes.
const MIN_EXCERPT_BYTES: usize = 2048;
const MAX_EXCERPT_BYTES: usize = 8192;

/// Takes excerpts from all over the text, with at most `tokens` in all. The rest of the text is
/// not tokenized.
pub fn excerpts(
    text: &str,
    tokens: usize,
    context_tokens: usize,
    tokenize: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<Vec<u32>>> {
    let text = text.trim();
    let each = EXCERPT_TOKENS.min(context_tokens).min(tokens);
    let count = tokens.div_ceil(each).min(text.len().div_ceil(MIN_EXCERPT_BYTES));
    let mut all = Vec::new();
    for index in 0..count {
        let [start, next] = [index, index + 1].map(|index| index * text.len() / count);
        let [start, end] =
            [start, next.min(start + MAX_EXCERPT_BYTES)].map(|at| text.floor_char_boundary(at));
        let mut excerpt = tokenize(&text[start..end])?;
        excerpt.truncate(each.min(tokens - index * each));
        all.extend((excerpt.len() > 1).then_some(excerpt));
    }
    ensure!(!all.is_empty(), "it has too little text");
    Ok(all)
}

/// Returns sequences that each hold one of the excerpts' tokens, after the start token if all the
/// excerpts have one.
///
/// Many models turn their first position into an attention sink, and where rounding keeps that from
/// forming, the whole sequence is lost. Excerpts alone have too few first positions to prevent it.
pub(crate) fn openings(excerpts: &[Vec<u32>]) -> impl Iterator<Item = Vec<u32>> {
    let first = excerpts.first().map(|tokens| tokens[0]);
    let start =
        first.filter(|first| excerpts.len() > 1 && excerpts.iter().all(|it| it[0] == *first));
    let tokens = excerpts.iter().flat_map(|tokens| &tokens[1..]).step_by(TOKENS_PER_OPENING);
    tokens.map(move |&token| start.into_iter().chain([token]).collect())
}
