//! Validation: from a JSON body to a `ValidRequest`, the only thing that reaches the backend.

mod allowance;
pub mod chat;
pub mod completion;
mod fields;
mod form;
mod history;
pub mod messages;
mod options;
mod parts;
mod prompt;
mod reasoning;
pub mod responses;
mod sampling;
mod survey;
mod tools;
mod truncation;
mod unsupported;

use std::sync::Arc;

use trackyard_generation::{Failure, Generation, PrefixKey, Sampling};

pub use allowance::{ADMISSION_COPIES, Allowance, generation_bytes};
pub use fields::{Object, quote};
pub use options::Delivery;
use options::Options;
pub use parts::attached_bytes;
use prompt::Prompt;
pub use sampling::Defaults;
pub use survey::Survey;
pub use tools::Toolbox;

use crate::attachments::{Attachment, MAX_TILE_BYTES, Reading};
use crate::backend::AdapterName;
use crate::constraint::{Compiled, Trial};
use crate::error::{ApiError, no_room_for_answer};
use crate::metrics::RequestMetrics;
use crate::output::{Choice, Opening, Rules};
use crate::text::{Encoded, TextModel};

/// The limit on prompts × `n`.
pub const MAX_SEQUENCES_PER_REQUEST: usize = 128;

/// The limit on tiles × `n`, since each choice sends the tiles again.
const MAX_SENT_TILE_BYTES: usize = 4 * MAX_TILE_BYTES;

/// The state of a sequence beside its generation: its choice, and its stream from a track.
const SEQUENCE_BYTES: usize = 16 << 10;
/// Each token of a prompt has an entry of this size for its echo.
const ECHO_BYTES_PER_TOKEN: usize = 16;
/// The least memory that a logprob takes in an answer that is written whole.
const WHOLE_BYTES_PER_LOGPROB: usize = 32;

pub type ReadFiles<'a> = &'a dyn Fn(&[Attachment]) -> Result<Vec<Reading>, ApiError>;

/// The model and the limits that one request is validated against.
pub struct Served<'a> {
    pub text: &'a TextModel,
    pub context_tokens: usize,
    /// The LoRA adapter that the request names.
    pub adapter: Option<AdapterName>,
    pub read: ReadFiles<'a>,
    pub allowance: &'a Allowance,
    pub metrics: &'a RequestMetrics,
}

/// A request that has passed validation, as one generation for each choice.
pub struct ValidRequest {
    /// The sequences, in the order of the response's choices.
    sequences: Vec<(Generation, Choice)>,
    /// The prompt's images, as the guard is shown them.
    pub previews: Vec<bytes::Bytes>,
    /// How the client knows the functions that the model calls, where that is not by their names.
    pub origins: responses::Origins,
    pub prompt_tokens: usize,
    pub rules: Arc<Rules>,
    pub delivery: Delivery,
    /// The trial that the grammar must pass before the sequences start.
    pub trial: Option<Trial>,
    /// The memory that the sequences hold until they end.
    pub held_bytes: usize,
    /// The memory that the sequences need besides, until the backend has admitted them.
    pub admission_bytes: usize,
}

impl ValidRequest {
    /// Builds the sequences. The prompts come lazily, so that the first bad one spares the work on
    /// the rest.
    fn new(
        prompts: impl IntoIterator<Item = Result<Prompt, ApiError>>,
        options: Options,
        Compiled { grammar, trial, calling }: Compiled,
        served: &Served,
    ) -> Result<Self, ApiError> {
        let (route, sampling) = (options.route, options.sampling);
        let own_ends = if options.ignore_eos { &[][..] } else { &served.text.end_tokens };
        // A grammar allows an end token only where it can end, so a track is told of no stop token
        // that is part of the text. The choice stops at those.
        let stop_tokens = options.stop_tokens.iter().filter(|&&id| served.text.can_end(id));
        let end_tokens: Vec<_> = own_ends.iter().chain(stop_tokens).copied().collect();
        let rules = Arc::new(Rules {
            stop: options.stop,
            end_tokens: own_ends.to_vec(),
            stop_tokens: options.stop_tokens,
            shows_stop: options.shows_stop,
            min_tokens: options.min_tokens,
            logprobs: route.logprobs.is_some(),
        });
        let (mut sequences, calling) = (Vec::new(), calling.map(Arc::new));
        let (mut prompt_tokens, mut held_bytes, mut admission_bytes) = (0, 0, 0);
        for prompt in prompts {
            let prompt = prompt?;
            let max_tokens = prompt.max_tokens(options.max_tokens, served.context_tokens)?;
            prompt_tokens += prompt.tokens.len();
            // A seed is drawn for each prompt, or equal prompts in a batch would get equal answers.
            let seed = options.seed.map_or_else(rand::random, i64::cast_unsigned);
            let Prompt { tokens, tiles, text, added_tokens, splitter, .. } = prompt;
            let tile_bytes: usize = tiles.iter().map(|(_, tile)| tile.pixels.len()).sum();
            if tile_bytes * options.choices > MAX_SENT_TILE_BYTES {
                let most = MAX_SENT_TILE_BYTES / tile_bytes;
                return Err(ApiError::invalid("n", format!("may be {most} with these images")));
            }
            let vocabulary = &served.text.vocabulary;
            let echo_bytes = ECHO_BYTES_PER_TOKEN * tokens.len();
            served.allowance.take(echo_bytes)?;
            held_bytes += if route.echo { echo_bytes } else { 0 };
            let opening =
                Opening::new(vocabulary, &tokens, added_tokens, text, route.echo, splitter);
            let opening = opening.with_calls(calling.clone());
            for choice in (0..).take(options.choices) {
                let generation = Generation {
                    prompt: tokens.clone(),
                    tiles: tiles.clone(),
                    max_tokens,
                    end_tokens: end_tokens.clone(),
                    sampling: Sampling { seed, choice, ..sampling.clone() },
                    top_logprobs: route.logprobs.unwrap_or(0),
                    score_prompt: route.echo && rules.logprobs,
                    grammar: grammar.clone(),
                    ..Generation::default()
                };
                let bytes = generation_bytes(&generation);
                served.allowance.take(SEQUENCE_BYTES + (1 + ADMISSION_COPIES) * bytes)?;
                held_bytes += SEQUENCE_BYTES + bytes;
                admission_bytes += ADMISSION_COPIES * bytes;
                sequences
                    .push((generation, Choice::new(rules.clone(), opening.clone(), choice == 0)));
            }
        }
        if let (Delivery::Whole, true, Some(alternatives)) =
            (options.delivery, route.echo, route.logprobs)
        {
            // The prompts' scores are certain to come, so an answer that cannot hold them is
            // refused before they are computed.
            let logprobs = prompt_tokens * options.choices * (usize::from(alternatives) + 2);
            let scores = served.allowance.account().charge(logprobs * WHOLE_BYTES_PER_LOGPROB);
            scores.map_err(no_room_for_answer)?;
        }
        let delivery = options.delivery;
        Ok(Self {
            sequences,
            previews: Vec::new(),
            origins: Default::default(),
            trial,
            prompt_tokens,
            rules,
            delivery,
            held_bytes,
            admission_bytes,
        })
    }

    /// Lets the request share cached prefixes with those that have the same key, salt and adapter.
    pub fn within(mut self, [key, salt]: [&[u8]; 2], adapter: Option<&AdapterName>) -> Self {
        let scope = PrefixKey::scope(&[key, salt, adapter.map_or(&[], |it| it.pin.as_bytes())]);
        self.trial.iter_mut().for_each(|trial| trial.scope = scope);
        for (generation, _) in &mut self.sequences {
            (generation.cache_scope, generation.adapter) = (scope, adapter.map(|it| it.id));
        }
        self
    }

    pub fn sequence_count(&self) -> usize {
        self.sequences.len()
    }

    pub fn into_sequences(self) -> (Vec<Generation>, Vec<Choice>) {
        self.sequences.into_iter().unzip()
    }
}

impl Served<'_> {
    /// Tokenizes `text`. This charges for the text, which a template may have made larger than the
    /// body, and the work.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Encoded, ApiError> {
        let reserve = |bytes| self.allowance.take_scratch(2 * text.len() + bytes);
        self.text.encoder.encode(text, add_special, &reserve)
    }

    /// Tokenizes what a chat template has written, and charges as [`Self::encode`] does.
    pub fn encode_chat(&self, text: &str, add_special: bool) -> Result<Encoded, ApiError> {
        let reserve = |bytes| self.allowance.take_scratch(2 * text.len() + bytes);
        self.text.encoder.encode_chat(text, add_special, &reserve)
    }

    /// Fails with a 503 while the backend has no capacity. It then has no context, which is no
    /// fault of the prompt.
    pub fn check_capacity(&self) -> Result<(), ApiError> {
        match self.context_tokens {
            0 => Err(Failure::Unavailable("the model is not ready".into()).into()),
            _ => Ok(()),
        }
    }
}
