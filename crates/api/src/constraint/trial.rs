//! Tries a request's grammar before a track sees it, so that a refusal can name the parameter.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use tokio::sync::OnceCell;
use trackyard_generation::{Failure, PrefixKey};
use trackyard_grammar::{Fault, Job, Refusal, Trials};
use trackyard_privacy::Privacy;

use super::lark::refusal;
use crate::error::ApiError;

/// An agent sends the same tools with every turn.
const KEPT_VERDICTS: usize = 1024;

/// Requests that come together share one trial.
type Verdict = Arc<OnceCell<Result<(), Fault>>>;

/// The lanes bound what one process spends on trials, however many front ends it has.
static TRIALS: LazyLock<Trials> =
    LazyLock::new(|| Trials::new(Trials::MEMORY_BYTES, Privacy::Plain));
/// By scope and grammar, the latest first.
static VERDICTS: Mutex<VecDeque<([PrefixKey; 2], Verdict)>> = Mutex::new(VecDeque::new());

pub struct Trial {
    pub(super) job: Job,
    /// The parameter to blame for the whole grammar, and that for each of the job's parts.
    pub(super) param: String,
    pub(super) part_params: Vec<String>,
    /// For [`ApiError::renamed`], where the request was translated from another API.
    pub own_names: &'static [(&'static str, &'static str)],
    /// Verdicts are shared as prefixes are, so that speed gives no other client's grammar away.
    pub scope: PrefixKey,
}

fn verdict(key: [PrefixKey; 2]) -> Verdict {
    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    let found = verdicts.iter().position(|(known, _)| *known == key);
    let (_, verdict) = found.and_then(|index| verdicts.remove(index)).unwrap_or_default();
    verdicts.push_front((key, verdict.clone()));
    verdicts.truncate(KEPT_VERDICTS);
    verdict
}

async fn try_out(job: Job) -> Result<Result<(), Fault>, Failure> {
    // The program of the unit tests has no subcommand to start.
    if cfg!(test) {
        return Ok(job.run());
    }
    match TRIALS.run(Arc::new(job)).await {
        Ok(_) => Ok(Ok(())),
        Err(Refusal::Fault(fault)) => Ok(Err(fault)),
        Err(Refusal::Failed(failure)) => Err(failure),
    }
}

impl Trial {
    /// Dropping the future stops the work.
    pub async fn run(self) -> Result<(), ApiError> {
        let verdict = verdict([self.scope, PrefixKey::scope(&[self.job.lark.as_bytes()])]);
        let tried = verdict.get_or_try_init(|| try_out(self.job)).await?;
        tried.clone().map_err(|Fault { part, cause }| {
            let param = part.and_then(|part| self.part_params.get(part));
            refusal(param.unwrap_or(&self.param), cause).renamed(self.own_names)
        })
    }
}
