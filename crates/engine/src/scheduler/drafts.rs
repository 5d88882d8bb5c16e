//! Decides which draft tokens a step runs.

use trackyard_kernels::MAX_REPLAYED;

use super::{Plan, Scheduler};
use crate::draft::{Draft, Drafted, Forecast, Proposal};

impl<T: Drafted> Scheduler<T> {
    /// Adds draft tokens for as long as they raise the step's expected tokens per second.
    pub(super) fn plan_drafts(&mut self, plan: &mut Plan) {
        let decoding = self.running.iter_mut().filter(|sequence| sequence.is_decoding());
        // Each open sequence comes with the chance that its draft so far is accepted.
        let mut open: Vec<_> = decoding.map(|sequence| (sequence, 1.0)).collect();
        let (pace, tokens) = (&self.pace, open.len() as f64);
        let mut forecast = Forecast { seconds: pace.predict(plan.work), tokens };
        open.retain(|(sequence, _)| plan.shares.contains_key(&sequence.number));
        let with_row = |work, position: usize| {
            let more = pace.with_chunk(work, position..position + 1);
            (more, pace.predict(more) - pace.predict(work))
        };
        // A recurrent state is saved before its draft, and can replay only so many accepted tokens.
        let most = self.demand.state_pool().map_or(usize::MAX, |_| MAX_REPLAYED);
        for length in 0..self.options.draft_tokens.min(self.demand.chunk_tokens - 1).min(most) {
            open.retain(|(it, _)| it.tokens.len() + length + 1 < it.request.final_length());
            if open.is_empty() || plan.spare_rows == 0 {
                return;
            }
            let drafts = open.iter().map(|(sequence, chance)| Draft {
                sequence: sequence.number,
                request: &sequence.request,
                tokens: &sequence.tokens,
                draft: &plan.shares[&sequence.number].draft,
                chance: *chance,
                row_seconds: with_row(plan.work, sequence.tokens.len() + length).1,
            });
            let drafts: Vec<_> = drafts.collect();
            let mut proposals = self.drafter.propose(&drafts, &mut forecast).into_iter();
            open.retain_mut(|(sequence, chance)| {
                let Some(Proposal { token, chance: odds }) = proposals.next().flatten() else {
                    return false;
                };
                *chance *= odds;
                let (work, row_seconds) = with_row(plan.work, sequence.tokens.len() + length);
                let is_taken = forecast.pays(*chance, row_seconds)
                    && plan.spare_rows > 0
                    && sequence.grow(&mut self.pools, &self.demand, length + 1);
                if is_taken {
                    plan.shares.entry(sequence.number).or_default().draft.push(token);
                    (plan.work, plan.spare_rows) = (work, plan.spare_rows - 1);
                    forecast.seconds += row_seconds;
                    forecast.tokens += *chance;
                }
                is_taken
            });
        }
    }
}
