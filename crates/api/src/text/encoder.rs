//! Tokenizes a text of any length in little memory, to the ids that the tokenizer gives the whole.
//!
//! The tokenizer takes up to 400 bytes for each byte of text, so a long text is given to it in
//! overlapping windows. Only the words near a window's ends can differ from those of the whole
//! text. Two windows are therefore joined between words that are some way from both ends, and only
//! if they agree on the tokens there. A window that has no such place is made larger.

use std::ops::Range;

use tokenizers::{
    Encoding, Model, ModelWrapper, Normalizer, OffsetType, PreTokenizedString, PreTokenizer, Token,
    Tokenizer,
};

use super::escape::BREAK;
use crate::error::ApiError;

/// The most memory that tokenizing takes for each byte of a window.
const MEMORY_PER_BYTE: usize = 400;
/// The tokenizer caches words for each thread, at up to 8 KiB a word. Its default is 10,000.
const CACHED_WORDS: usize = 512;

#[derive(Clone, Copy)]
struct Sizes {
    window_bytes: usize,
    max_window_bytes: usize,
    /// The distance of a join from either window's end. It is longer than any added token.
    margin_bytes: usize,
}

const SIZES: Sizes =
    Sizes { window_bytes: 64 << 10, max_window_bytes: 512 << 10, margin_bytes: 1 << 10 };

pub struct Encoded {
    pub ids: Vec<u32>,
    /// How many of the first ids the tokenizer put before the text.
    pub added_tokens: usize,
}

/// A callback that is told how much memory the next window needs, and can refuse.
pub type Reserve<'a> = &'a dyn Fn(usize) -> Result<(), ApiError>;

/// A token with its place in the whole text, in bytes.
#[derive(Clone, Copy, PartialEq)]
struct PlacedToken {
    id: u32,
    start: usize,
    starts_word: bool,
    /// Whether the token starts a character, and does not hold the later bytes of one.
    starts_character: bool,
}

struct Window {
    start: usize,
    end: usize,
    tokens: Vec<PlacedToken>,
}

impl Window {
    fn tokens_from(&self, start: usize) -> &[PlacedToken] {
        &self.tokens[self.tokens.partition_point(|token| token.start < start)..]
    }
}

/// The place at which one window hands over to the next.
struct Handover<'a> {
    next_start: usize,
    /// The first tokens that are taken from the next window, which must have just these.
    shared: &'a [PlacedToken],
}

pub struct TextEncoder {
    tokenizer: Tokenizer,
    /// The special tokens that go before and after a text.
    added: [Vec<u32>; 2],
    /// Whether the tokenizer splits words. If not, the model gets everything between two added
    /// tokens as one word.
    splits_words: bool,
    /// Whether an added token swallows all whitespace before it.
    strips_left: bool,
    sizes: Sizes,
}

fn untokenizable(cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid("prompt", format_args!("cannot be tokenized: {cause}"))
}

impl TextEncoder {
    pub fn new(mut tokenizer: Tokenizer) -> tokenizers::Result<Self> {
        let mut model = tokenizer.get_model().clone();
        model.resize_cache(CACHED_WORDS);
        tokenizer.with_model(model);
        let stand_in = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = tokenizer.post_process(stand_in, None, true)?;
        let mut sides = framed.get_ids().split(|&id| id == u32::MAX);
        let added = [(); 2].map(|()| sides.next().unwrap_or_default().to_vec());
        let strips_left = tokenizer.get_added_tokens_decoder().values().any(|token| token.lstrip);
        // Gemma's tokenizer splits at spaces, but only after it has replaced them all.
        let mut sample: PreTokenizedString = "a b, 1234\nc".into();
        tokenizer
            .get_normalizer()
            .map_or(Ok(()), |it| sample.normalize(|text| it.normalize(text)))?;
        tokenizer.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut sample))?;
        let words = sample.get_splits(tokenizers::OffsetReferential::Original, OffsetType::None);
        Ok(Self { splits_words: words.len() > 1, tokenizer, added, strips_left, sizes: SIZES })
    }

    /// Returns the token as the tokenizer's own vocabulary spells it.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    /// Tokenizes `text`. This takes time in proportion to the text, so call it off the async
    /// threads.
    pub fn encode(
        &self,
        text: &str,
        add_special: bool,
        reserve: Reserve,
    ) -> Result<Encoded, ApiError> {
        self.encode_without(None, text, add_special, reserve)
    }

    /// Encodes what a chat template has written, in which a [`BREAK`] is no text.
    pub fn encode_chat(
        &self,
        text: &str,
        add_special: bool,
        reserve: Reserve,
    ) -> Result<Encoded, ApiError> {
        self.encode_without(Some(BREAK), text, add_special, reserve)
    }

    fn encode_without(
        &self,
        dropped: Option<char>,
        text: &str,
        add_special: bool,
        reserve: Reserve,
    ) -> Result<Encoded, ApiError> {
        let [before, after] =
            self.added.each_ref().map(|it| if add_special { &it[..] } else { &[] });
        let (mut ids, mut taken) = (before.to_vec(), 0);
        let read = |start: usize, bytes: usize, ids: &[u32]| {
            let end = text.floor_char_boundary(start + bytes);
            reserve(MEMORY_PER_BYTE * (end - start) + 2 * size_of_val(ids))?;
            self.window(text, start..end, dropped).map_err(untokenizable)
        };
        let Sizes { window_bytes, max_window_bytes, .. } = self.sizes;
        let (mut window, mut bytes) = (read(0, window_bytes, &ids)?, window_bytes);
        while window.end < text.len() {
            if let Some(Handover { next_start, shared }) = self.handover(text, &window, taken) {
                let next_bytes = window_bytes.max(window.end - next_start);
                let (next, join) = (read(next_start, next_bytes, &ids)?, shared[0].start);
                if next.tokens_from(join).starts_with(shared) {
                    let new = window.tokens_from(taken).iter().take_while(|it| it.start < join);
                    ids.extend(new.map(|token| token.id));
                    (window, bytes, taken) = (next, next_bytes, join);
                    continue;
                }
            }
            if bytes >= max_window_bytes {
                let cause = format!("it has {max_window_bytes} bytes with hardly a word boundary");
                return Err(untokenizable(cause));
            }
            bytes = max_window_bytes.min(2 * bytes);
            window = read(window.start, bytes, &ids)?;
        }
        ids.extend(window.tokens_from(taken).iter().map(|token| token.id));
        ids.extend(after);
        Ok(Encoded { ids, added_tokens: before.len() })
    }

    /// Runs the stages of `Tokenizer::encode` without its post-processor, which trims the offsets.
    fn window(
        &self,
        text: &str,
        Range { start, end }: Range<usize>,
        dropped: Option<char>,
    ) -> tokenizers::Result<Window> {
        let (tokenizer, added) = (&self.tokenizer, self.tokenizer.get_added_vocabulary());
        let mut words = added.extract_and_normalize(tokenizer.get_normalizer(), &text[start..end]);
        if let Some(dropped) = dropped.filter(|&it| text[start..end].contains(it)) {
            words.normalize(|piece| {
                piece.filter(|character| character != dropped);
                Ok(())
            })?;
        }
        tokenizer.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut words))?;
        words.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
        let encoding = words.into_encoding(None, 0, OffsetType::Byte)?;
        let (offsets, words) = (encoding.get_offsets(), encoding.get_word_ids());
        let place = |(index, &id): (usize, &u32)| {
            let previous = index.checked_sub(1);
            let follows = |(start, end): (usize, usize)| offsets[index].0 >= end.max(start + 1);
            PlacedToken {
                id,
                start: start + offsets[index].0,
                starts_word: previous.is_none_or(|previous| words[previous] != words[index]),
                starts_character: previous.is_none_or(|previous| follows(offsets[previous])),
            }
        };
        Ok(Window {
            start,
            end,
            tokens: encoding.get_ids().iter().enumerate().map(place).collect(),
        })
    }

    /// Finds where the next window can take over. Only the tokens after the offset `taken` count,
    /// so that each handover makes progress.
    fn handover<'a>(&self, text: &str, window: &'a Window, taken: usize) -> Option<Handover<'a>> {
        let margin = self.sizes.margin_bytes;
        let trusted = &text[..text.floor_char_boundary(window.end - margin)];
        let trusted_end = if self.strips_left { trusted.trim_end() } else { trusted }.len();
        let tokens = window.tokens_from(taken + 1);
        let find = |is_boundary: fn(&PlacedToken) -> bool| {
            let mut boundaries = tokens.iter().enumerate().rev().filter(|(_, token)| {
                token.start < trusted_end && token.starts_character && is_boundary(token)
            });
            let ((last, _), (first, join)) = (boundaries.next()?, boundaries.nth(2)?);
            let (_, cut) = boundaries.skip(1).find(|(_, it)| it.start + margin <= join.start)?;
            Some(Handover { next_start: cut.start, shared: &tokens[first..last] })
        };
        find(|token| token.starts_word).or_else(|| {
            find(|_| true).filter(|handover| self.can_join_within_word(text, window, handover))
        })
    }

    /// Two BPE encodings that share a token can be joined there, provided that the word ends in the
    /// same place for the second. The patterns that split words ensure that for a run of visible
    /// ASCII, but not for whitespace, or for letters without case.
    fn can_join_within_word(&self, text: &str, window: &Window, handover: &Handover) -> bool {
        let is_plain_run = || {
            text[window.start..window.end].is_ascii()
                && text[handover.next_start..window.end].bytes().all(|byte| byte.is_ascii_graphic())
                && !window
                    .tokens_from(handover.next_start + 1)
                    .iter()
                    .any(|token| token.starts_word)
        };
        matches!(self.tokenizer.get_model(), ModelWrapper::BPE(_))
            && (!self.splits_words || is_plain_run())
    }
}

#[cfg(test)]
mod tests;
