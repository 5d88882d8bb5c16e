//! Problems with one right answer, which a model gets as a chat without examples.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::answers::Answer;
use crate::files::objects;
use crate::table::{ANSWER, Columns, QUESTION, table};
use crate::{Estimate, Figure, Server, read_text};

const MGSM: Columns<2> = Columns { names: [QUESTION, ANSWER], description: "question, answer" };
const MMLU: Columns<6> = Columns {
    names: [QUESTION, &["a"], &["b"], &["c"], &["d"], ANSWER],
    description: "question, four choices, answer",
};
/// The longest label of a row of totals. "Gesamtergebnis" and "Total général" fit, and no word
/// problem does.
const MAX_LABEL_CHARACTERS: usize = 16;

pub(crate) struct Problem {
    pub prompt: String,
    pub answer: Answer,
}

/// A named set of problems.
pub struct Task {
    pub name: String,
    pub(crate) problems: Vec<Problem>,
}

/// How a model did on one problem.
#[derive(Clone, Copy)]
pub struct Outcome {
    is_right: bool,
    has_answer: bool,
    is_cut_off: bool,
    prompt_tokens: f64,
}

fn arithmetic(question: &str, answer: &str) -> Result<Problem> {
    ensure!(!question.trim().is_empty(), "the question is empty");
    let prompt = format!(
        "{}\n\nThink step by step, and end with \"Answer:\" and the number.",
        question.trim()
    );
    Ok(Problem { prompt, answer: Answer::number(answer)? })
}

/// Returns whether a cell is a label such as "Total" or "Average:", in whatever language.
fn is_label(cell: &str) -> bool {
    let is_wording = |it: char| it.is_alphabetic() || " :-".contains(it);
    cell.chars().count() <= MAX_LABEL_CHARACTERS
        && cell.split_whitespace().count() <= 2
        && cell.chars().all(is_wording)
}

fn problems_in(path: &Path, read: impl Fn(&str) -> Result<Vec<Problem>>) -> Result<Vec<Problem>> {
    let problems = read(&read_text(path)?).with_context(|| path.display().to_string())?;
    ensure!(!problems.is_empty(), "{}: it has no problems", path.display());
    Ok(problems)
}

fn named(kind: &str, path: &Path, problems: Vec<Problem>) -> Task {
    Task {
        name: format!("{kind} {}", path.file_name().unwrap_or(path.as_os_str()).display()),
        problems,
    }
}

fn tables_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let is_hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    paths.retain(|path| {
        path.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")) && !is_hidden(path)
    });
    ensure!(!paths.is_empty(), "it has no .csv files");
    paths.sort();
    Ok(paths)
}

impl Task {
    /// Reads JSON lines with a `question`, and an `answer` that ends in `####` and a number.
    pub fn gsm8k(path: &Path) -> Result<Self> {
        let problem = |object: &Value| {
            let question = object["question"].as_str().context("it has no \"question\"")?;
            let answer = object.get("answer").context("it has no \"answer\"")?;
            let answer = answer.as_str().map_or_else(|| answer.to_string(), String::from);
            arithmetic(question, answer.rsplit("####").next().unwrap_or_default())
        };
        Ok(named("gsm8k", path, problems_in(path, |text| objects(text, problem))?))
    }

    /// Reads a table of questions and numeric answers.
    pub fn mgsm(path: &Path) -> Result<Self> {
        let problem = |[question, answer]: &[String; 2]| {
            let problem = arithmetic(question, answer)?;
            ensure!(!is_label(question), "{question:?} is no question; remove a row of totals");
            Ok(problem)
        };
        Ok(named("mgsm", path, problems_in(path, |text| table(text, MGSM, problem))?))
    }

    /// Reads multiple-choice problems from one table, or from a folder with a table for each
    /// subject.
    pub fn mmlu(path: &Path) -> Result<Self> {
        let problem = |[question, a, b, c, d, answer]: &[String; 6]| {
            let prompt = format!(
                "{question}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\n\nAnswer with the letter alone."
            );
            Ok(Problem { prompt, answer: Answer::letter(answer)? })
        };
        let paths = if path.is_dir() {
            tables_in(path).with_context(|| path.display().to_string())?
        } else {
            vec![path.into()]
        };
        let mut problems = Vec::new();
        for path in paths {
            problems.extend(problems_in(&path, |text| table(text, MMLU, problem))?);
        }
        Ok(named("mmlu", path, problems))
    }

    /// Keeps at most `most` problems, evenly spaced, since files are often sorted by subject.
    pub fn limit(&mut self, most: usize) {
        let (count, mut passed) = (self.problems.len(), 0);
        self.problems.retain(|_| {
            passed += most.min(count);
            (passed - most.min(count)).div_ceil(count) < passed.div_ceil(count)
        });
    }

    pub fn size(&self) -> usize {
        self.problems.len()
    }

    /// Asks `server` every problem, `streams` at a time, and calls `done` after each.
    pub async fn run(
        &self,
        server: &impl Server,
        streams: usize,
        max_tokens: u32,
        done: impl Fn(),
    ) -> Result<Vec<Outcome>> {
        let ask = async |(index, problem): (usize, &Problem)| {
            let messages = json!([{"role": "user", "content": problem.prompt}]);
            let body = json!({"messages": messages, "temperature": 0, "max_tokens": max_tokens});
            let reply = server.post("/v1/chat/completions", body).await?;
            let choice = &reply["choices"][0];
            ensure!(choice["message"].is_object(), "the server's reply has no message");
            done();
            let parts = choice["message"]["content"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|part| &part["text"]);
            let said: String =
                parts.chain([&choice["message"]["content"]]).filter_map(Value::as_str).collect();
            let given = problem.answer.given_in(&said);
            let outcome = Outcome {
                is_right: given == Some(problem.answer),
                has_answer: given.is_some(),
                is_cut_off: choice["finish_reason"] == "length",
                prompt_tokens: reply["usage"]["prompt_tokens"].as_f64().unwrap_or(f64::NAN),
            };
            Ok((index, outcome))
        };
        let outcomes =
            stream::iter(self.problems.iter().enumerate()).map(ask).buffer_unordered(streams);
        let mut outcomes: Vec<_> =
            outcomes.try_collect().await.with_context(|| self.name.clone())?;
        outcomes.sort_by_key(|(index, _)| *index);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }

    pub fn figures(&self, own: &[Outcome], reference: Option<&[Outcome]>) -> Vec<Figure> {
        let count = own.len();
        let share = |all: &[Outcome], has: fn(&&Outcome) -> bool| {
            Estimate::proportion(all.iter().filter(has).count(), count)
        };
        let mut estimates = vec![("accuracy", share(own, |it| it.is_right))];
        if let Some(reference) = reference {
            let only = |a: &[Outcome], b: &[Outcome]| {
                a.iter().zip(b).filter(|(a, b)| a.is_right && !b.is_right).count()
            };
            estimates.push(("reference accuracy", share(reference, |it| it.is_right)));
            estimates.push((
                "paired difference",
                Estimate::paired(only(own, reference), only(reference, own), count),
            ));
        }
        estimates.push(("no answer found", share(own, |it| !it.has_answer)));
        estimates.push(("cut off", share(own, |it| it.is_cut_off)));
        let value = own.iter().map(|it| it.prompt_tokens).sum::<f64>() / count as f64;
        estimates.extend(
            value.is_finite().then_some(("prompt tokens", Estimate { value, interval: None })),
        );
        estimates
            .into_iter()
            .map(|(measure, estimate)| Figure { task: self.name.clone(), measure, estimate, count })
            .collect()
    }
}
