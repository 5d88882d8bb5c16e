//! Tries a request's grammar before a track sees it, so that a refusal can name the parameter.

use std::sync::{Arc, LazyLock};

use trackyard_grammar::{Fault, Job, Refusal, Trials};

use super::lark::refusal;
use crate::error::ApiError;

/// The lanes bound what one process spends on trials, however many front ends it has.
static TRIALS: LazyLock<Trials> = LazyLock::new(|| Trials::new(Trials::MOST_BYTES, false));

pub struct Trial {
    pub(super) job: Job,
    /// The parameter to blame for the whole grammar, and that for each of the job's parts.
    pub(super) param: String,
    pub(super) part_params: Vec<String>,
    /// For [`ApiError::renamed`], where the request was translated from another API.
    pub own_names: &'static [(&'static str, &'static str)],
}

impl Trial {
    /// Dropping the future stops the work.
    pub async fn run(self) -> Result<(), ApiError> {
        // The program of the unit tests has no subcommand to start.
        let tried = match cfg!(test) {
            true => self.job.run().map_err(Refusal::Fault),
            false => TRIALS.run(Arc::new(self.job)).await.map(drop),
        };
        tried.map_err(|refused| match refused {
            Refusal::Fault(Fault { part, cause }) => {
                let param = part.and_then(|part| self.part_params.get(part));
                refusal(param.unwrap_or(&self.param), cause).renamed(self.own_names)
            }
            Refusal::Failed(failure) => failure.into(),
        })
    }
}
