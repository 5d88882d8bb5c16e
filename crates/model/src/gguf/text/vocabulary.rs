//! The tokens, their kinds, and those that have a role such as BOS.

use std::collections::{BTreeMap, HashMap};

use super::keys::{Keys, missing, quoted};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
/// Eight times the largest vocabulary in use.
const MAX_TOKENS: usize = 1 << 21;
/// The bound on the text of all added tokens, since the tokenizer builds an automaton of them.
/// Real vocabularies have up to about 100 kB.
const MAX_ADDED_BYTES: usize = 4 << 20;

/// The roles that the keys `tokenizer.ggml.ROLE_token_id` give. "seperator" is spelled so in GGUF.
const ROLES: [&str; 14] = [
    "bos",
    "eos",
    "eot",
    "eom",
    "unknown",
    "padding",
    "seperator",
    "mask",
    "fim_pre",
    "fim_suf",
    "fim_mid",
    "fim_pad",
    "fim_rep",
    "fim_sep",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A token that merges make.
    Normal,
    /// An added token that is special, and so is hidden in answers.
    Control,
    /// An added token that is shown in answers.
    UserDefined,
    /// One of SentencePiece's tokens for a byte, such as `<0x0A>`.
    Byte,
    /// A row of the embedding that the original tokenizer has no token for.
    Unused,
}

pub struct Token<'a> {
    pub id: u32,
    pub text: &'a str,
    pub kind: Kind,
}

impl Token<'_> {
    /// Returns whether the token is found in a text as it stands, before the text is split.
    pub fn is_added(&self) -> bool {
        matches!(self.kind, Kind::Control | Kind::UserDefined)
    }
}

pub struct Vocabulary<'a> {
    tokens: Vec<Token<'a>>,
    /// The ids of all tokens but the unused ones.
    ids: HashMap<&'a str, u32>,
    roles: BTreeMap<&'static str, u32>,
}

impl<'a> Vocabulary<'a> {
    /// Reads the vocabulary. `default_ids` has the ids of roles that the file may leave out.
    pub fn read(keys: Keys<'a>, default_ids: &[(&str, i64)]) -> Result<Self, String> {
        let texts = keys.strings(TOKENS)?.ok_or_else(|| missing(TOKENS))?;
        let count = texts.len();
        if !(1..=MAX_TOKENS).contains(&count) {
            return Err(format!("{TOKENS} has {count} tokens, but must have 1 to {MAX_TOKENS}"));
        }
        let types = keys.integers(TYPES)?.unwrap_or_else(|| vec![1; count]);
        check_length(TYPES, types.len(), count)?;
        let mut tokens = Vec::with_capacity(count);
        let mut ids = HashMap::with_capacity(count);
        for (id, (text, code)) in (0..).zip(texts.into_iter().zip(types)) {
            let kind = kind(id, text, code)?;
            if kind != Kind::Unused
                && let Some(first) = ids.insert(text, id)
            {
                return Err(format!("{TOKENS} has {} twice, as {first} and {id}", quoted(text)));
            }
            tokens.push(Token { id, text, kind });
        }

        let mut roles = BTreeMap::new();
        for role in ROLES {
            let default = default_ids.iter().find(|(name, _)| *name == role).map(|(_, id)| *id);
            let id = keys.integer(&format!("tokenizer.ggml.{role}_token_id"))?.or(default);
            // Published files have ids such as -1 for "none".
            let Some(token) = id.and_then(|id| tokens.get_mut(usize::try_from(id).ok()?)) else {
                continue;
            };
            // Old converters left markers as normal tokens, which no prompt could then spell.
            if token.kind == Kind::Normal && is_bracketed(token.text) {
                token.kind = Kind::Control;
            }
            roles.insert(role, token.id);
        }
        let added: usize = tokens.iter().filter(|it| it.is_added()).map(|it| it.text.len()).sum();
        if added > MAX_ADDED_BYTES {
            return Err(format!(
                "{TOKENS} has {added} bytes of added tokens, and the limit is {MAX_ADDED_BYTES}"
            ));
        }
        Ok(Self { tokens, ids, roles })
    }

    /// Returns the number of ids, unused ones included.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// Returns all tokens but the unused ones, in the order of their ids.
    pub fn tokens(&self) -> impl Iterator<Item = &Token<'a>> {
        self.tokens.iter().filter(|token| token.kind != Kind::Unused)
    }

    pub fn find(&self, text: &str) -> Option<&Token<'a>> {
        self.tokens.get(*self.ids.get(text)? as usize)
    }

    pub fn with_role(&self, role: &str) -> Option<&Token<'a>> {
        self.tokens.get(*self.roles.get(role)? as usize).filter(|it| it.kind != Kind::Unused)
    }
}

/// Checks that the array under `key` has an entry for each token.
pub fn check_length(key: &str, entries: usize, tokens: usize) -> Result<(), String> {
    match entries == tokens {
        true => Ok(()),
        false => Err(format!("{key} has {entries} entries, but there are {tokens} tokens")),
    }
}

fn kind(id: u32, text: &str, code: i64) -> Result<Kind, String> {
    // Old converters gave their padding the type of an added token.
    let is_padding = code != 1 && text.starts_with("[PAD") && text == format!("[PAD{id}]");
    match code {
        0..=6 if is_padding || text.is_empty() => Ok(Kind::Unused),
        0 | 1 => Ok(Kind::Normal),
        2 | 3 => Ok(Kind::Control),
        4 => Ok(Kind::UserDefined),
        5 => Ok(Kind::Unused),
        6 => Ok(Kind::Byte),
        _ => Err(format!("{TYPES} gives token {id} the unknown type {code}")),
    }
}

fn is_bracketed(text: &str) -> bool {
    let inner = text.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    inner.is_some_and(|inner| inner.contains(|it: char| it.is_ascii_alphabetic()))
}
