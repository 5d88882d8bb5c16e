//! A chat's messages, from the body to the text that the model reads.

use serde_json::{Map, Value};

use super::fields::{Field, Object};
use super::parts::{Parts, Source};
use super::prompt::Prompt;
use super::tools::{self, Toolbox};
use super::{RequestContext, reasoning, unsupported};
use crate::attachments::{Attachment, DecodedFile};
use crate::error::{ApiError, TOO_LONG};
use crate::json::sanitized;
use crate::output::THINK_TAGS;
use crate::text::{
    CONTINUATION_MARK, Conversation, Escaper, Message, TextModel, broken, is_instruction_role,
};

const MAX_MESSAGES: usize = 16_384;
/// What clients call an earlier turn's reasoning. Templates read the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

#[derive(Clone)]
pub struct Turn {
    pub message: Message,
    /// What the message's images and files have become.
    pub decoded_files: Vec<DecodedFile>,
}

#[derive(Clone)]
pub struct History {
    pub turns: Vec<Turn>,
    tools: Option<Vec<Value>>,
    variables: Map<String, Value>,
    add_generation_prompt: bool,
    /// Whether the answer goes on where the last message ends.
    is_continued: bool,
}

/// Returns the entries of a conversation. Clients shorten a conversation whose error says that it
/// is too long.
pub fn entries<'a>(list: &Field<'a>) -> Result<Vec<Object<'a>>, ApiError> {
    let entries = list.list(MAX_MESSAGES).map_err(|error| match list.value {
        Value::Array(_) => error.with_code(TOO_LONG),
        _ => error,
    });
    entries?.map(Field::object).collect()
}

/// Returns the index of the user's last message, if nothing has answered it. Its sender can still
/// mend it, which nobody can do for the rest of a history.
fn unanswered(entries: &[Object], is_continued: bool) -> Option<usize> {
    let roles = entries.iter().map(|entry| entry.value()["role"].as_str().unwrap_or_default());
    let mut spoken = roles.enumerate().rev().filter(|(_, it)| !is_instruction_role(it));
    let last = spoken.find(|&(index, role)| {
        !(is_continued && role == "assistant" && index + 1 == entries.len())
    });
    last.filter(|(_, role)| *role == "user").map(|(index, _)| index)
}

/// Returns whether the message at `index` follows a tool's result. Clients move a tool's files into
/// such a message, since OpenAI's chat lets a result have only text.
fn carries_results(entries: &[Object], index: usize) -> bool {
    entries[..index].last().is_some_and(|before| before.value()["role"] == "tool")
}

/// Reads a call, and gives it all the fields that templates read.
fn call(object: &Object, escaper: &Escaper) -> Result<Value, ApiError> {
    object.string("id")?;
    let (_, function) = tools::function(object)?;
    let mut call = escaper.json(object.value());
    let arguments = match function.get("arguments").map(|it| it.value) {
        Some(Value::String(text)) if !text.is_empty() => sanitized(text),
        Some(Value::String(_)) | None => "{}".into(),
        Some(other) => other.to_string(),
    };
    // The text of JSON can spell a token with escapes, which a template then undoes.
    let parsed = arguments.parse::<Value>().ok();
    let changed = parsed.and_then(|value| Some(escaper.json(&value)).filter(|it| *it != value));
    let arguments = changed.map_or_else(|| escaper.text(&arguments), |it| it.to_string());
    (call["type"], call["function"]["arguments"]) = ("function".into(), arguments.into());
    Ok(call)
}

/// Reads a message without its content, which is added once the attachments have been read.
fn message(object: &Object, model: &TextModel) -> Result<Message, ApiError> {
    unsupported::refuse(object, unsupported::IN_MESSAGE)?;
    let role = object.require("role")?.one_of(&ROLES)?;
    let role = ROLES.into_iter().find(|known| *known == role).unwrap_or_default();
    let (mut message, escaper) = (Message::new(role, ""), &model.foreign_text);
    for name in ["name", "tool_call_id"].into_iter().chain(REASONING) {
        message.extra_fields.extend(object.string(name)?.map(|text| (name, escaper.text(text))));
    }
    if let Some(text) = REASONING.iter().find_map(|name| message.extra_fields.get(name)).cloned() {
        for name in &REASONING[..2] {
            message.extra_fields.entry(name).or_insert_with(|| text.clone());
        }
    }
    let calls = object.objects("tool_calls", tools::MAX_TOOLS)?;
    message.tool_calls = calls.iter().map(|it| call(it, escaper)).collect::<Result<_, _>>()?;
    Ok(message)
}

/// Reads `continue_final_message` and `add_generation_prompt`.
fn ending(body: &Object) -> Result<(bool, bool), ApiError> {
    let is_continued = body.flag("continue_final_message")?.unwrap_or(false);
    match body.flag("add_generation_prompt")? {
        Some(true) if is_continued => Err(ApiError::invalid(
            "add_generation_prompt",
            "cannot go with `continue_final_message`",
        )),
        opens_turn => Ok((is_continued, opens_turn.unwrap_or(!is_continued))),
    }
}

impl History {
    pub fn read(body: &Object, tools: &Toolbox, ctx: &RequestContext) -> Result<Self, ApiError> {
        let model = ctx.text;
        unsupported::refuse(body, unsupported::IN_CHAT)?;
        let entries = entries(&body.require("messages")?)?;
        if entries.is_empty() {
            return Err(ApiError::invalid("messages", "must not be empty"));
        }
        let (is_continued, add_generation_prompt) = ending(body)?;
        let variables = reasoning::variables(body, model)?;
        let fresh =
            unanswered(&entries, is_continued).filter(|&index| !carries_results(&entries, index));
        let (mut messages, mut attachments) = (Vec::new(), Vec::<Attachment>::new());
        for (index, entry) in entries.iter().enumerate() {
            let message = message(entry, model)?;
            let source = match message.role {
                _ if fresh == Some(index) => Source::Question,
                "assistant" if is_continued && index + 1 == entries.len() => Source::Person,
                "assistant" | "tool" => Source::Machine,
                _ => Source::Person,
            };
            let content = match message.role {
                "assistant" | "tool" => entry.get("content"),
                _ => Some(entry.require("content")?),
            };
            messages.push((message, Parts::read(content, source, model, &mut attachments)?));
        }
        let decoded_files =
            if attachments.is_empty() { Vec::new() } else { (ctx.read_files)(&attachments)? };
        let mut decoded_files = decoded_files.into_iter();
        let turn = |(message, parts): (Message, Parts)| {
            let (mut text, decoded_files) = parts.join(&mut decoded_files, model);
            // Templates take all of an answer before this tag for reasoning, and drop it.
            let [open, close] = THINK_TAGS;
            if message.role == "assistant" && !text.trim_start().starts_with(open) {
                text = text.replace(close, &broken(close));
            }
            Turn { message: Message { content: Some(text), ..message }, decoded_files }
        };
        let (turns, tools) = (messages.into_iter().map(turn).collect(), tools.listed(model));
        Ok(Self { turns, tools, variables, add_generation_prompt, is_continued })
    }

    /// Returns the text that the answer continues.
    pub fn continued(&self) -> Option<&str> {
        self.turns.last().filter(|_| self.is_continued).map(|last| last.message.text())
    }

    /// Renders and tokenizes the conversation. Returns the prompt, and the attachments in it.
    pub fn into_prompt(
        self,
        add_special_tokens: bool,
        ctx: &RequestContext,
    ) -> Result<(Prompt, Vec<DecodedFile>), ApiError> {
        let (text, decoded_files) = self.render(ctx.text)?;
        let tiles =
            decoded_files.iter().flat_map(|decoded_file| decoded_file.tiles.clone()).collect();
        let prompt = Prompt::from_text("messages", text, ctx, |text| {
            ctx.encode_chat(text, add_special_tokens)
        })?;
        Ok((prompt.with_tiles(tiles, ctx.text), decoded_files))
    }

    /// Returns the text that the model reads, and the attachments in it.
    pub fn render(self, model: &TextModel) -> Result<(String, Vec<DecodedFile>), ApiError> {
        let Self { turns, tools, variables, add_generation_prompt, is_continued } = self;
        let (mut messages, decoded_files): (Vec<_>, Vec<_>) =
            turns.into_iter().map(|turn| (turn.message, turn.decoded_files)).unzip();
        if let Some(last) = messages.last_mut().filter(|_| is_continued) {
            last.text_mut().extend([CONTINUATION_MARK, ' ']);
        }
        let conversation = Conversation { messages, tools, add_generation_prompt, variables };
        let mut text = model.render_chat(conversation)?;
        if is_continued {
            let complaint = "ends in a message that the chat template does not show";
            let (before, after) = text
                .rsplit_once(CONTINUATION_MARK)
                .ok_or_else(|| ApiError::invalid("messages", complaint))?;
            // A model whose template trims a message has never seen one that ends in a space.
            text.truncate(if after.starts_with(' ') { before } else { before.trim_end() }.len());
        }
        with_pictures(text, decoded_files.concat(), model)
    }
}

/// Puts each picture's tokens where the template has left its placeholder.
fn with_pictures(
    text: String,
    decoded_files: Vec<DecodedFile>,
    model: &TextModel,
) -> Result<(String, Vec<DecodedFile>), ApiError> {
    let mut pictures: Vec<_> = decoded_files.iter().flat_map(|it| &it.pictures).collect();
    let Some(images) = model.images.as_ref().filter(|_| !pictures.is_empty()) else {
        return Ok((text, decoded_files));
    };
    let (found, count) = (text.matches(&images.placeholder).count(), pictures.len());
    if found != count {
        let complaint = format!("has {count} images, but the chat template shows {found}");
        return Err(ApiError::invalid("messages", complaint));
    }
    let end = String::new();
    pictures.push(&end);
    let pieces = text.split(&images.placeholder).zip(pictures);
    Ok((pieces.flat_map(|(before, picture)| [before, picture]).collect(), decoded_files))
}
