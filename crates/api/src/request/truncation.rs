//! `truncation: auto`: leaves out the oldest turns of a conversation that is too long.

use super::RequestContext;
use super::history::History;
use super::prompt::Prompt;
use crate::attachments::DecodedFile;
use crate::error::ApiError;

/// The answer keeps one part in this many of the context, unless it asks for less.
const ANSWER_SHARE: usize = 8;
/// Cuts are this many bytes apart for each token of the context, which is about an eighth of it.
/// So the cut stays in place for many turns, and the prefix cache serves them.
const STEP_BYTES_PER_TOKEN: f64 = 0.5;

/// Returns the indices of turns at which the rest of the conversation may begin.
fn cuts(history: &History, head: usize, context_tokens: usize) -> Vec<usize> {
    let step = (context_tokens as f64 * STEP_BYTES_PER_TOKEN) as usize;
    let (mut cuts, mut bytes, mut last) = (vec![head], 0, head);
    for (index, turn) in history.turns.iter().enumerate().skip(head) {
        // A result stays with its call.
        if turn.message.role != "tool" && !turn.message.instructs() {
            last = index;
            if bytes >= step {
                cuts.push(index);
                bytes = 0;
            }
        }
        let calls = turn.message.tool_calls.iter().map(|call| call.to_string().len());
        let pictures = turn.decoded_files.iter().flat_map(|it| &it.pictures).map(String::len);
        bytes += turn.message.text().len() + calls.chain(pictures).sum::<usize>();
    }
    cuts.push(last);
    cuts.dedup();
    cuts
}

/// Returns the history from `cut` on. The instructions at the start stay, and so does the user's
/// last message, which has the task.
fn without_turns_before(history: &History, head: usize, cut: usize) -> History {
    let task = history.turns.iter().rposition(|turn| turn.message.role == "user");
    let (mut shorter, mut indices) = (history.clone(), 0..);
    shorter
        .turns
        .retain(|_| indices.next().is_some_and(|it| it < head || it >= cut || Some(it) == task));
    shorter
}

/// Returns the prompt of as many turns as leave room for an answer of `max_tokens`, or else of as
/// few turns as possible.
pub fn fitted(
    history: History,
    add_special_tokens: bool,
    max_tokens: u32,
    ctx: &RequestContext,
) -> Result<(Prompt, Vec<DecodedFile>), ApiError> {
    let context = ctx.context_tokens;
    let most = context - (context / ANSWER_SHARE).min(max_tokens as usize);
    let head = history.turns.iter().take_while(|turn| turn.message.instructs()).count();
    let prompt_from =
        |cut| without_turns_before(&history, head, cut).into_prompt(add_special_tokens, ctx);
    let if_fitting = |cut| match prompt_from(cut) {
        Ok((prompt, decoded_files)) => {
            Ok((prompt.tokens.len() <= most).then_some((prompt, decoded_files)))
        }
        Err(error) if error.is_too_long() => Ok(None),
        Err(error) => Err(error),
    };
    if let Some(whole) = if_fitting(head)? {
        return Ok(whole);
    }
    let cuts = cuts(&history, head, context);
    let (mut too_long, mut fitting) = (0, cuts.len() - 1);
    while too_long + 1 < fitting {
        let middle = too_long.midpoint(fitting);
        match if_fitting(cuts[middle])? {
            Some(_) => fitting = middle,
            None => too_long = middle,
        }
    }
    ctx.metrics.truncations.inc();
    prompt_from(cuts[fitting])
}
