//! A checkpoint's text side: tokenizer, chat template, image processor and end tokens.

mod chat;
mod decoder;
mod deepseek;
mod defaults;
mod efforts;
mod encoder;
mod escape;
mod files;
mod images;
mod infill;
mod limited;
mod probes;
mod python;
mod repairs;
mod template;
mod tiktoken;
mod tojson;
mod typescript;
mod vocabulary;

use std::path::Path;
use std::sync::OnceLock;

use minijinja::ErrorKind;
use serde_json::Value;
use tokenizers::Model;
use trackyard_generation::Spellings;

use chat::ChatRenderer;
pub use decoder::Decoder;
use efforts::Efforts;
pub use efforts::{EFFORTS, SWITCHES};
pub use encoder::Encoded;
use encoder::TextEncoder;
pub use escape::{CONTINUATION_MARK, Escaper, broken};
pub use files::LoadError;
use files::{DEFAULT_TEMPLATE, Files, TemplateSource};
pub use images::{EncoderShape, ImageProcessor};
pub use infill::Infill;
use template::ChatTemplate;
pub use template::{Conversation, Message, is_instruction_role};
pub use vocabulary::Vocabulary;

use crate::calls::CallFormat;
use crate::error::{ApiError, TOO_LONG};
use crate::output::{HARMONY_TOKENS, ReasoningMarkup, THINK_TAGS};
use crate::request::RequestDefaults;

/// Everything that turns a checkpoint's conversations into tokens, and its tokens into text.
pub struct TextModel {
    pub(crate) encoder: TextEncoder,
    chat: Option<ChatRenderer>,
    /// The template for conversations with tools, if the checkpoint has a separate one.
    chat_with_tools: Option<ChatRenderer>,
    /// The escaper for what people write, in which only an image's placeholder is kept from being a
    /// token.
    pub(crate) own_text: Escaper,
    /// The escaper for what models, tools and files write, which must not be able to open or end a
    /// turn.
    pub(crate) foreign_text: Escaper,
    pub(crate) efforts: Efforts,
    /// The tokens for fill-in-the-middle prompts, if the tokenizer has them.
    pub(crate) infill: Option<Infill>,
    /// The digest of [`Self::spellings`], which is kept from its first call.
    spellings_digest: OnceLock<[u8; 32]>,
    /// The format of tool calls, or `None` if the template writes them in an unknown way.
    pub(crate) call_format: Option<&'static CallFormat>,
    /// The special tokens that mark calls or reasoning.
    pub(crate) markers: Vec<(String, u32)>,
    pub(crate) markup: ReasoningMarkup,
    pub(crate) defaults: RequestDefaults,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) end_tokens: Vec<u32>,
    /// The image processor, or `None` for a model that reads only text.
    pub(crate) images: Option<ImageProcessor>,
}

impl TextModel {
    /// Reads `tokenizer.json` and the files beside it. `vocab_size` is the width of the logits.
    pub fn load(folder: &Path, vocab_size: usize) -> Result<Self, LoadError> {
        Self::with_encoder(folder, vocab_size, None)
    }

    /// Loads as [`Self::load`] does, and also reads how images are prepared if the model has an
    /// image encoder.
    pub fn with_encoder(
        folder: &Path,
        vocab_size: usize,
        encoder: Option<EncoderShape>,
    ) -> Result<Self, LoadError> {
        let files = Files::read(folder)?;
        let (path, mut tokenizer) = files.tokenizer()?;
        let failed = |cause| LoadError::new(&path, cause);
        tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;

        // Only added tokens may lie beyond the logits: some checkpoints list placeholders there,
        // and a prompt that uses one is refused on its own.
        let last_id = tokenizer.get_model().get_vocab().into_values().max().unwrap_or(0);
        if last_id as usize >= vocab_size {
            let cause = format!("it has token id {last_id}, but the model has {vocab_size} tokens");
            return Err(LoadError::new(&path, cause));
        }

        let special_tokens = files.special_tokens();
        let mut end_tokens = files.end_token_ids()?;
        let named_end = special_tokens.get("eos_token").and_then(Value::as_str);
        end_tokens.extend(named_end.and_then(|token| tokenizer.token_to_id(token)));
        end_tokens.retain(|&id| (id as usize) < vocab_size);
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let images = encoder.map(|shape| {
            let token = tokenizer.get_added_tokens_decoder().remove(&shape.placeholder);
            let cause = format!("it has no added token {} for images", shape.placeholder);
            files.image_processor(shape, token.ok_or(LoadError::new(&path, cause))?.content)
        });
        let images = images.transpose()?;
        let template = |name| {
            let Some(TemplateSource { path, source, mut globals }) = files.chat_template(name)?
            else {
                return Ok(None);
            };
            globals.extend(special_tokens.clone());
            let template = ChatTemplate::new(&source, globals);
            let template = template.map_err(|cause| LoadError::new(&path, cause))?;
            Ok(Some(template.for_images(images.as_ref().map(|it| &*it.placeholder))))
        };
        let (template, tools_template) = (template(DEFAULT_TEMPLATE)?, template("tool_use")?);
        let id_of = |token: &str| tokenizer.token_to_id(token);
        let markup = ReasoningMarkup::detect(id_of, |tag| {
            template.as_ref().is_some_and(|it| it.mentions(tag))
        });
        let for_tools = tools_template.as_ref().or(template.as_ref());
        let mentions = |word: &str| for_tools.is_some_and(|template| template.mentions(word));
        let call_format =
            CallFormat::detect(for_tools.and_then(probes::written_call).as_deref(), mentions);
        let is_marker = |text: &str| {
            markup.has_tag_token(text.as_bytes())
                || HARMONY_TOKENS.contains(&text)
                || call_format.is_some_and(|format| format.has_literal(text))
        };
        let added = tokenizer.get_added_tokens_decoder();
        // DeepSeek's tokenizers do not call the tokens that open a turn special.
        let is_turn_marker = |text: &&str| text.contains(['|', '｜']) && mentions(text);
        let turn_markers: Vec<_> = added
            .values()
            .map(|it| &*it.content)
            .filter(is_turn_marker)
            .map(String::from)
            .collect();
        let added = added.into_iter();
        let special = added.filter(|(id, token)| token.special && (*id as usize) < vocab_size);
        let mut markers: Vec<_> = special.map(|(id, token)| (token.content, id)).collect();
        let placeholder = images.as_ref().map(|it| &*it.placeholder);
        // Harmony's template refuses an answer that spells its tokens.
        let foreign =
            (markers.iter().map(|(text, _)| &**text).filter(|it| !THINK_TAGS.contains(it)))
                .chain(HARMONY_TOKENS.into_iter().filter(|token| mentions(token)))
                .chain(turn_markers.iter().map(String::as_str))
                .chain(placeholder);
        let foreign_text = Escaper::new(foreign).map_err(|cause| failed(cause.into()))?;
        let own_text = Escaper::new(placeholder.into_iter()).map_err(|it| failed(it.into()))?;
        markers.retain(|(text, _)| !text.is_empty() && is_marker(text));
        markers.sort();
        let efforts = template.as_ref().map(|it| Efforts::of(it, markup != ReasoningMarkup::None));
        let renderer = |template| ChatRenderer::new(template, call_format);
        Ok(Self {
            own_text,
            foreign_text,
            efforts: efforts.unwrap_or_default(),
            infill: Infill::detect(|token| id_of(token).filter(|&id| (id as usize) < vocab_size)),
            spellings_digest: OnceLock::new(),
            call_format,
            markers,
            vocabulary: Vocabulary::new(&tokenizer, vocab_size).map_err(failed)?,
            markup,
            defaults: files.defaults()?,
            chat: template.map(renderer),
            chat_with_tools: tools_template.map(renderer),
            encoder: TextEncoder::new(tokenizer).map_err(failed)?,
            end_tokens,
            images,
        })
    }

    /// Tokenizes `text` as `/v1/completions` tokenizes a prompt.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        Ok(self.encoder.encode(text, true, &|_| Ok(()))?.ids)
    }

    /// Returns the bytes of every token, which a track needs to follow this model's grammars.
    pub fn spellings(&self) -> Spellings {
        let is_special = |id| self.vocabulary.is_special(id) || self.end_tokens.contains(&id);
        let ids = 0..self.vocabulary.size() as u32;
        let spell = |id| (self.vocabulary.bytes(id).to_vec(), is_special(id));
        let spellings = Spellings(ids.map(spell).collect());
        self.spellings_digest.get_or_init(|| spellings.digest());
        spellings
    }

    pub(crate) fn spellings_digest(&self) -> [u8; 32] {
        self.spellings_digest.get().copied().unwrap_or_else(|| self.spellings().digest())
    }

    /// Returns whether the token is special, and no grammar has it within a text.
    pub(crate) fn can_end(&self, id: u32) -> bool {
        self.vocabulary.is_special(id) && self.markers.iter().all(|(_, marker)| *marker != id)
    }

    /// Returns the text that stands between two text parts of a message.
    pub(crate) fn part_separator(&self) -> &'static str {
        if self.chat.as_ref().is_some_and(|it| it.template.takes_parts()) { "" } else { "\n" }
    }

    pub(crate) fn render_chat(&self, conversation: Conversation) -> Result<String, ApiError> {
        let with_tools = self.chat_with_tools.as_ref().filter(|_| conversation.tools.is_some());
        let renderer = with_tools.or(self.chat.as_ref()).ok_or_else(|| {
            ApiError::invalid(
                "messages",
                "needs a chat template, and this model has none; use /v1/completions",
            )
        })?;
        renderer.render(conversation).map_err(|cause| {
            let error = ApiError::invalid(
                "messages",
                format_args!("was refused by the chat template: {cause}"),
            );
            // Clients shorten a conversation whose error has this code.
            if cause.kind() == ErrorKind::OutOfFuel { error.with_code(TOO_LONG) } else { error }
        })
    }
}
