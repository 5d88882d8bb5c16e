//! A checkpoint's text side: tokenizer, chat template and end tokens.

mod decoder;
mod files;
mod template;
mod tojson;
mod vocabulary;

use std::path::Path;

use serde_json::Value;
use tokenizers::{Encoding, Model, Tokenizer};

pub use decoder::Decoder;
use files::Files;
pub use files::LoadError;
use template::ChatTemplate;
pub use template::Message;
pub use vocabulary::Vocabulary;

use crate::error::ApiError;

pub struct TextModel {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) end_tokens: Vec<u32>,
}

impl TextModel {
    /// Reads `tokenizer.json` and the files beside it. `vocab_size` is the width of the logits.
    pub fn load(folder: &Path, vocab_size: usize) -> Result<Self, LoadError> {
        let path = folder.join("tokenizer.json");
        let failed = |cause| LoadError::new(&path, cause);
        let mut tokenizer = Tokenizer::from_file(&path).map_err(failed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;

        // Only added tokens may lie beyond the logits: some checkpoints list placeholders there,
        // and a prompt that uses one is refused on its own.
        let last_id = tokenizer.get_model().get_vocab().into_values().max().unwrap_or(0);
        if last_id as usize >= vocab_size {
            let cause = format!("it has token id {last_id}, but the model has {vocab_size} tokens");
            return Err(LoadError::new(&path, cause));
        }

        let files = Files::read(folder)?;
        let special_tokens = files.special_tokens();
        let mut end_tokens = files.end_token_ids()?;
        let named_end = special_tokens.get("eos_token").and_then(Value::as_str);
        end_tokens.extend(named_end.and_then(|token| tokenizer.token_to_id(token)));
        end_tokens.retain(|&id| (id as usize) < vocab_size);
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let template = files.chat_template()?.map(|(path, source)| {
            ChatTemplate::new(&source, special_tokens).map_err(|cause| LoadError::new(&path, cause))
        });
        Ok(Self {
            vocabulary: Vocabulary::new(&tokenizer, vocab_size).map_err(failed)?,
            template: template.transpose()?,
            tokenizer,
            end_tokens,
        })
    }

    /// Takes time in proportion to the text, so call it off the async threads.
    pub(crate) fn encode(&self, text: &str, add_special: bool) -> Result<Encoding, ApiError> {
        self.tokenizer.encode_fast(text, add_special).map_err(|cause| {
            ApiError::invalid("prompt", format_args!("cannot be tokenized: {cause}"))
        })
    }

    /// The token as the tokenizer's own vocabulary spells it.
    pub(crate) fn spelling(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    pub(crate) fn render_chat(
        &self,
        messages: Vec<Message>,
        add_generation_prompt: bool,
    ) -> Result<String, ApiError> {
        let template = self.template.as_ref().ok_or_else(|| {
            ApiError::invalid(
                "messages",
                "needs a chat template, and this model has none; use /v1/completions",
            )
        })?;
        template.render(messages, add_generation_prompt).map_err(|cause| {
            ApiError::invalid("messages", format_args!("was refused by the chat template: {cause}"))
        })
    }
}
