//! Separates a model's reasoning from its answer, in text that arrives in pieces.

/// The texts that open and close a block of reasoning. Each may start with a special token.
pub type ThinkTags = [&'static str; 2];

pub const THINK_TAGS: ThinkTags = ["<think>", "</think>"];
/// Gemma's thought channel.
const CHANNEL_TAGS: ThinkTags = ["<|channel>thought", "<channel|>"];

/// The special tokens of gpt-oss's Harmony format. A tokenizer with the first four uses the format.
pub const HARMONY_TOKENS: [&str; 5] =
    ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"];
/// The limit on held white space that may yet turn out to stand beside a tag.
const MAX_HELD_BYTES: usize = 64;

/// How a model marks its reasoning.
#[derive(Clone, Copy, PartialEq)]
pub enum ReasoningMarkup {
    None,
    /// An answer may start with a block between these tags, which the prompt may have opened.
    Think(ThinkTags),
    /// An answer is a series of messages, each with a header that names its channel. Only these
    /// tokens count, never text that looks like them.
    Harmony {
        start: u32,
        channel: u32,
        message: u32,
        end: u32,
    },
}

impl ReasoningMarkup {
    pub fn detect(
        id_of: impl Fn(&str) -> Option<u32>,
        template_mentions: impl Fn(&str) -> bool,
    ) -> Self {
        match HARMONY_TOKENS.map(&id_of) {
            [Some(start), Some(channel), Some(message), Some(end), _] => {
                Self::Harmony { start, channel, message, end }
            }
            _ => [CHANNEL_TAGS, THINK_TAGS]
                .into_iter()
                .find(|[_, close]| template_mentions(close) || id_of(close).is_some())
                .map_or(Self::None, Self::Think),
        }
    }

    /// Returns whether a special token with these bytes is a think tag, or the start of one.
    pub fn has_tag_token(self, bytes: &[u8]) -> bool {
        matches!(self, Self::Think(tags) if tags.iter().any(|it| it.as_bytes().starts_with(bytes)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Nothing but white space has come, or the start of a tag.
    Undecided,
    Header,
    Reasoning,
    Answer,
}

#[derive(Default)]
pub struct Split {
    pub reasoning: String,
    pub answer: String,
    /// The function whose arguments the answer is from here on.
    pub recipient: Option<String>,
}

#[derive(Clone)]
pub struct ReasoningSplitter {
    markup: ReasoningMarkup,
    place: Place,
    /// Text that is not yet known to be reasoning or answer.
    held: String,
    /// Whether newlines are skipped because a tag has just passed. Templates put newlines around
    /// each tag, and take them away again from a conversation's history.
    is_after_tag: bool,
    /// Whether the request allows calls. If not, a message to a function counts as reasoning.
    pub takes_calls: bool,
    /// The number of tokens that were no part of the answer.
    pub reasoning_tokens: usize,
}

impl Default for ReasoningSplitter {
    /// Takes all text for the answer.
    fn default() -> Self {
        Self::new(ReasoningMarkup::None, "")
    }
}

impl ReasoningSplitter {
    pub fn new(markup: ReasoningMarkup, prompt: &str) -> Self {
        let prompt = prompt.trim_end();
        let place = match markup {
            ReasoningMarkup::Think([open, _]) if prompt.ends_with(open) => Place::Reasoning,
            ReasoningMarkup::Think(_) => Place::Undecided,
            ReasoningMarkup::Harmony { .. } if prompt.ends_with("<|start|>assistant") => {
                Place::Header
            }
            _ => Place::Answer,
        };
        let is_after_tag = place == Place::Reasoning;
        Self {
            markup,
            place,
            held: String::new(),
            is_after_tag,
            takes_calls: false,
            reasoning_tokens: 0,
        }
    }

    /// Returns whether the splitter or the parser of calls needs the text of this special token,
    /// which is otherwise not shown. Where there can be calls, a grammar allows no other such
    /// tokens.
    pub fn reads(&self, bytes: &[u8]) -> bool {
        if self.takes_calls && !matches!(self.markup, ReasoningMarkup::Harmony { .. }) {
            return true;
        }
        self.place != Place::Answer && self.markup.has_tag_token(bytes)
    }

    pub fn push(&mut self, id: u32, text: &str) -> Split {
        let was_reasoning = self.place == Place::Reasoning;
        self.held.push_str(text);
        let split = match self.markup {
            ReasoningMarkup::None => self.flush(),
            ReasoningMarkup::Think(tags) => self.split_at_tags(tags),
            ReasoningMarkup::Harmony { start, channel, message, end } => {
                let mut recipient = None;
                if id == message {
                    // A preamble on the commentary channel is for the user, unless it has a
                    // recipient.
                    let header = std::mem::take(&mut self.held);
                    let name = header.split_once("to=functions.").filter(|_| self.takes_calls);
                    recipient = name.and_then(|(_, rest)| rest.split(' ').next()).map(String::from);
                    let is_hidden = recipient.is_none()
                        && (header.contains("analysis") || header.contains("to="));
                    self.place = if is_hidden { Place::Reasoning } else { Place::Answer };
                } else if [start, channel, end].contains(&id) {
                    self.place = Place::Header;
                    self.held.push(' ');
                }
                match self.place {
                    Place::Header => Split::default(),
                    _ => Split { recipient, ..self.flush() },
                }
            }
        };
        self.reasoning_tokens += usize::from(was_reasoning || self.place == Place::Reasoning);
        split
    }

    fn split_at_tags(&mut self, [open, close]: ThinkTags) -> Split {
        let mut split = Split::default();
        if self.place == Place::Undecided {
            match self.held.trim_start() {
                rest if rest.starts_with(open) => {
                    self.pass_tag(rest.len() - open.len(), Place::Reasoning)
                }
                rest if open.starts_with(rest) && self.held.len() < MAX_HELD_BYTES => return split,
                _ => self.place = Place::Answer,
            }
        }
        self.skip_newlines();
        if self.place == Place::Reasoning {
            let Some((before, after)) = self.held.split_once(close) else {
                let unfinished = (0..close.len()).rfind(|&len| self.held.ends_with(&close[..len]));
                let certain =
                    self.held[..self.held.len() - unfinished.unwrap_or(0)].trim_end_matches('\n');
                let least =
                    self.held.floor_char_boundary(self.held.len().saturating_sub(MAX_HELD_BYTES));
                split.reasoning = self.held.drain(..certain.len().max(least)).collect();
                return split;
            };
            split.reasoning = before.trim_end_matches('\n').into();
            self.pass_tag(after.len(), Place::Answer);
            self.skip_newlines();
        }
        Split { answer: std::mem::take(&mut self.held), ..split }
    }

    fn pass_tag(&mut self, bytes_after: usize, place: Place) {
        self.held.drain(..self.held.len() - bytes_after);
        (self.place, self.is_after_tag) = (place, true);
    }

    fn skip_newlines(&mut self) {
        if self.is_after_tag {
            self.held = self.held.trim_start_matches('\n').into();
            self.is_after_tag = self.held.is_empty();
        }
    }

    /// Ends the text with `rest`, and releases what was held back as ordinary text.
    pub fn finish(&mut self, rest: &str) -> Split {
        self.held.push_str(rest);
        self.flush()
    }

    fn flush(&mut self) -> Split {
        let text = std::mem::take(&mut self.held);
        match self.place {
            Place::Header => Split::default(),
            Place::Reasoning => Split { reasoning: text, ..Split::default() },
            Place::Undecided | Place::Answer => Split { answer: text, ..Split::default() },
        }
    }
}
