//! A validated request, as the generations that the backend gets and the choices that read them.

use std::sync::Arc;

use trackyard_generation::{Generation, PrefixKey, Sampling};

use super::allowance::{ADMISSION_COPIES, generation_bytes};
use super::context::RequestContext;
use super::options::{Delivery, Options};
use super::origins::Origins;
use super::prompt::Prompt;
use crate::attachments::MAX_TILE_BYTES;
use crate::backend::AdapterName;
use crate::constraint::{Compiled, Trial};
use crate::error::{ApiError, no_room_for_answer};
use crate::output::{Choice, ChoiceRules, ChoiceStart};

/// The limit on tiles × `n`, since each choice sends the tiles again.
const MAX_SENT_TILE_BYTES: usize = 4 * MAX_TILE_BYTES;

/// The state of a sequence beside its generation: its choice, and its stream from a track.
const SEQUENCE_BYTES: usize = 16 << 10;
/// The memory that an echo keeps for each token of a prompt.
const ECHO_BYTES_PER_TOKEN: usize = 16;
/// The least memory that a logprob takes in an answer that is written whole.
const WHOLE_BYTES_PER_LOGPROB: usize = 32;

/// A request that has passed validation, as one generation for each choice.
pub struct ValidRequest {
    /// The sequences, in the order of the response's choices.
    sequences: Vec<(Generation, Choice)>,
    /// The prompt's images, as the guard is shown them.
    pub previews: Vec<bytes::Bytes>,
    /// How the client knows the functions that the model calls, where that is not by their names.
    pub origins: Origins,
    pub prompt_tokens: usize,
    pub rules: Arc<ChoiceRules>,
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
    pub(super) fn new(
        prompts: impl IntoIterator<Item = Result<Prompt, ApiError>>,
        options: Options,
        compiled: Compiled,
        ctx: &RequestContext,
    ) -> Result<Self, ApiError> {
        let Compiled { grammar, trial, call_context } = compiled;
        let (route, sampling) = (options.route, options.sampling);
        let own_ends = if options.ignore_eos { &[][..] } else { &ctx.text.end_tokens };
        // A grammar allows an end token only where it can end, so a track is told of no stop token
        // that is part of the text. The choice stops at those.
        let stop_tokens = options.stop_tokens.iter().filter(|&&id| ctx.text.can_end(id));
        let end_tokens: Vec<_> = own_ends.iter().chain(stop_tokens).copied().collect();
        let rules = Arc::new(ChoiceRules {
            stop: options.stop,
            end_tokens: own_ends.to_vec(),
            stop_tokens: options.stop_tokens,
            shows_stop: options.shows_stop,
            min_tokens: options.min_tokens,
            logprobs: route.logprobs.is_some(),
        });
        let (mut sequences, call_context) = (Vec::new(), call_context.map(Arc::new));
        let (mut prompt_tokens, mut held_bytes, mut admission_bytes) = (0, 0, 0);
        for prompt in prompts {
            let prompt = prompt?;
            let max_tokens = prompt.max_tokens(options.max_tokens, ctx.context_tokens)?;
            prompt_tokens += prompt.tokens.len();
            // A seed is drawn for each prompt, or equal prompts in a batch would get equal answers.
            let seed = options.seed.map_or_else(rand::random, i64::cast_unsigned);
            let Prompt { tokens, tiles, text, added_tokens, splitter, .. } = prompt;
            let tile_bytes: usize = tiles.iter().map(|(_, tile)| tile.pixels.len()).sum();
            if tile_bytes * options.choices > MAX_SENT_TILE_BYTES {
                let most = MAX_SENT_TILE_BYTES / tile_bytes;
                return Err(ApiError::invalid("n", format!("may be {most} with these images")));
            }
            let vocabulary = &ctx.text.vocabulary;
            let echo_bytes = ECHO_BYTES_PER_TOKEN * tokens.len();
            ctx.allowance.take(echo_bytes)?;
            held_bytes += if route.echo { echo_bytes } else { 0 };
            let start =
                ChoiceStart::new(vocabulary, &tokens, added_tokens, text, route.echo, splitter);
            let start = start.with_calls(call_context.clone());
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
                ctx.allowance.take(SEQUENCE_BYTES + (1 + ADMISSION_COPIES) * bytes)?;
                held_bytes += SEQUENCE_BYTES + bytes;
                admission_bytes += ADMISSION_COPIES * bytes;
                sequences
                    .push((generation, Choice::new(rules.clone(), start.clone(), choice == 0)));
            }
        }
        if let (Delivery::Whole, true, Some(alternatives)) =
            (options.delivery, route.echo, route.logprobs)
        {
            // The prompts' scores are certain to come, so an answer that cannot hold them is
            // refused before they are computed.
            let logprobs = prompt_tokens * options.choices * (usize::from(alternatives) + 2);
            let scores = ctx.allowance.account().charge(logprobs * WHOLE_BYTES_PER_LOGPROB);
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
    pub fn with_cache_scope(
        mut self,
        key: &[u8],
        salt: &[u8],
        adapter: Option<&AdapterName>,
    ) -> Self {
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

/// Gives the errors of a translated request, also its grammar's, the names that its client knows.
pub fn renamed(
    request: Result<ValidRequest, ApiError>,
    own_names: &'static [(&str, &str)],
) -> Result<ValidRequest, ApiError> {
    let mut request = request.map_err(|error| error.renamed(own_names))?;
    if let Some(trial) = &mut request.trial {
        trial.own_names = own_names;
    }
    Ok(request)
}
