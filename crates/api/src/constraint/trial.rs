//! Tries a request's grammar before a track sees it, so that a refusal can name the parameter.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use tokio::sync::OnceCell;
use trackyard_generation::{Failure, PrefixKey};
use trackyard_grammar::{Fault, Job, Refusal, Trials};
use trackyard_privacy::Privacy;

use crate::error::ApiError;

/// The number of verdicts that are cached, since an agent sends the same tools with every turn.
const KEPT_VERDICTS: usize = 1024;

/// The result of a trial. Requests that arrive together share one trial.
type Verdict = Arc<OnceCell<Result<(), Fault>>>;

/// The slots for trials, which bound what one process spends however many front ends it has.
static TRIALS: LazyLock<Trials> =
    LazyLock::new(|| Trials::new(Trials::MEMORY_BYTES, Privacy::Plain));
/// The cached verdicts by cache scope and grammar, the latest first.
static VERDICTS: Mutex<VecDeque<([PrefixKey; 2], Verdict)>> = Mutex::new(VecDeque::new());

/// A grammar's test compilation, which has not run yet.
pub struct Trial {
    pub(super) job: Job,
    /// The parameter that an error in the whole grammar names.
    pub(super) param: String,
    /// The parameter that an error in each of the job's parts names.
    pub(super) part_params: Vec<String>,
    /// The pairs for [`ApiError::renamed`], if the request was translated from another API.
    pub own_names: &'static [(&'static str, &'static str)],
    /// The request's cache scope. Verdicts are shared as prefixes are, so that speed gives no other
    /// client's grammar away.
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
    /// Compiles the grammar, unless its verdict is cached. Dropping the future stops the work.
    pub async fn run(self) -> Result<(), ApiError> {
        let verdict = verdict([self.scope, PrefixKey::scope(&[self.job.lark.as_bytes()])]);
        let tried = verdict.get_or_try_init(|| try_out(self.job)).await?;
        tried.clone().map_err(|Fault { part, cause }| {
            let param = part.and_then(|part| self.part_params.get(part));
            ApiError::unenforceable(param.unwrap_or(&self.param), cause).renamed(self.own_names)
        })
    }
}
