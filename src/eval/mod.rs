//! `trackyard eval`: measures the quality of a model or a server, alone or against a reference.

mod full_vocabulary;
mod subject;

use std::io::{Write, stdout};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde_json::json;
use trackyard_eval::{Chunking, Echoes, Figure, Outcome, Task, read_text};

use self::subject::{Connection, Subject};
use crate::client::printable;
use crate::flags::{Eval, Tasks};
use crate::table::table;

const RETRIEVAL_PROBLEMS: usize = 20;

impl Tasks {
    fn read(&self) -> Result<Vec<Task>> {
        let tasks = self.gsm8k.iter().map(|path| Task::gsm8k(path));
        let tasks = tasks.chain(self.mgsm.iter().map(|path| Task::mgsm(path)));
        let tasks = tasks.chain(self.mmlu.iter().map(|path| Task::mmlu(path)));
        let mut tasks = tasks.collect::<Result<Vec<_>>>()?;
        let limit = self.limit.map(|it| it.get().into());
        tasks.iter_mut().for_each(|task| task.limit(limit.unwrap_or(usize::MAX)));
        if let Some(text) = self.retrieval.as_deref().map(read_text).transpose()? {
            for tokens in &self.retrieval_tokens {
                let task = Task::retrieval(
                    &text,
                    tokens.get() as usize,
                    limit.unwrap_or(RETRIEVAL_PROBLEMS),
                );
                tasks.push(task.context("--retrieval")?);
            }
        }
        Ok(tasks)
    }

    fn chunking(&self) -> Chunking {
        Chunking { count: self.chunks.get(), tokens: self.chunk_length.into() }
    }

    /// Runs the measurements that need an API. If one fails, the earlier ones stay in `replies`.
    async fn ask(
        &self,
        server: &Connection,
        text: Option<&str>,
        tasks: &[Task],
        replies: &mut Replies,
    ) -> Result<()> {
        if let Some(text) = text {
            replies.echoes =
                Some(Echoes::ask(server, text, self.chunking(), self.top_logprobs).await?);
        }
        for task in tasks {
            tracing::info!("asking {} for {}: {} problems", server.name(), task.name, task.size());
            let bar = ProgressBar::new(task.size() as u64);
            let (streams, max_tokens) = (self.streams.get().into(), self.max_tokens.get());
            replies.outcomes.push(task.run(server, streams, max_tokens, || bar.inc(1)).await?);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Replies {
    echoes: Option<Echoes>,
    outcomes: Vec<Vec<Outcome>>,
}

fn describe(figures: &[Figure]) -> String {
    let row = |Figure { task, measure, estimate, count }: &Figure| {
        let interval = estimate.interval.map(|[low, high]| format!("{low:.4} to {high:.4}"));
        [
            printable(task),
            (*measure).into(),
            format!("{:.4}", estimate.value),
            interval.unwrap_or_default(),
            count.to_string(),
        ]
    };
    table(["TASK", "MEASURE", "VALUE", "95% INTERVAL", "COUNT"], figures.iter().map(row))
}

pub async fn run(flags: Eval) -> Result<()> {
    // A file that cannot be read is found before any work is done.
    let tasks = flags.tasks.read()?;
    let mut text = flags.tasks.text.as_deref().map(read_text).transpose()?;
    let subjects = Subject::all(&flags).await?;
    let mut tally = None;
    if let Some(local) = subjects.iter().map(Subject::as_local).collect::<Option<Vec<_>>>()
        && let Some(text) = text.take()
    {
        tally = Some(
            full_vocabulary::tally(&local, &text, flags.tasks.chunking(), &flags.compute).await?,
        );
    }
    // The subjects run one after the other, so that two models never need memory together.
    let mut replies = <[Replies; 2]>::default();
    let mut outcome = Ok(());
    for (subject, replies) in subjects.iter().zip(&mut replies) {
        if outcome.is_ok() && (text.is_some() || !tasks.is_empty()) {
            let ask = async |server: &Connection| {
                flags.tasks.ask(server, text.as_deref(), &tasks, replies).await
            };
            outcome = subject.with_server(&flags, ask).await;
        }
    }
    let [own, reference] = replies;
    if let Some(echoes) = own.echoes {
        tally = echoes.tally(reference.echoes.as_ref()).map_err(|cause| outcome = Err(cause)).ok();
    }
    let mut figures = tally.map_or(Vec::new(), |tally| tally.figures("text"));
    for (index, (task, own)) in tasks.iter().zip(&own.outcomes).enumerate() {
        figures.extend(task.figures(own, reference.outcomes.get(index).map(Vec::as_slice)));
    }
    if !figures.is_empty() {
        let report = if flags.json {
            format!("{:#}", json!({"figures": figures}))
        } else {
            describe(&figures)
        };
        writeln!(stdout(), "{report}")?;
    }
    outcome
}
