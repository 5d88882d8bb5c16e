//! The names that clients may give as `model`.

use axum::http::StatusCode;

use crate::backend::AdapterName;
use crate::error::ApiError;
use crate::request::quote;

/// The longest name that a pattern matches, since the answer repeats the name.
const MAX_MATCHED_BYTES: usize = 256;

#[derive(Clone)]
pub struct ModelNames {
    /// The name that metrics and the cluster's status show.
    pub own: String,
    /// Other names, and patterns in which `*` stands for any text.
    pub aliases: Vec<String>,
}

fn is_pattern(name: &str) -> bool {
    name.contains('*')
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, later)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = later.rsplit_once('*').unwrap_or(("", later));
    let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let found =
        |inner| middle.split('*').try_fold(inner, |it, part| Some(str::split_once(it, part)?.1));
    name.len() <= MAX_MATCHED_BYTES && inner.and_then(found).is_some()
}

impl ModelNames {
    /// Sorts the names of `--served-model-name`. The first of `given` that is no pattern is the
    /// model's own name, or else `source` is.
    pub fn new(given: &[String], source: &str) -> Self {
        let mut aliases: Vec<String> = Vec::new();
        for name in given.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
            aliases.extend((!aliases.iter().any(|it| it == name)).then(|| name.into()));
        }
        let own = aliases.iter().position(|name| !is_pattern(name));
        Self { own: own.map_or_else(|| source.into(), |index| aliases.remove(index)), aliases }
    }

    /// Returns the names that are not patterns.
    pub fn exact(&self) -> impl Iterator<Item = &String> {
        [&self.own].into_iter().chain(self.aliases.iter().filter(|name| !is_pattern(name)))
    }

    /// Fails for a name that the base model would answer to once its adapter is removed.
    pub fn check_adapter(&self, name: &str) -> Result<(), String> {
        if self.exact().any(|exact| exact == name) {
            return Err(format!("{name} is the model's own name"));
        }
        self.aliases.iter().find(|pattern| matches(pattern, name)).map_or(Ok(()), |pattern| {
            Err(format!(
                "the adapter {name} matches {pattern:?} of --served-model-name, so the base model \
                 would answer if the adapter were mistyped or removed; use a narrower pattern"
            ))
        })
    }

    /// Returns the adapter named `asked`, or `None` for the model itself.
    pub fn find(
        &self,
        asked: &str,
        mut adapters: Vec<AdapterName>,
    ) -> Result<Option<AdapterName>, ApiError> {
        if self.exact().any(|name| name == asked) {
            return Ok(None);
        }
        if let Some(index) = adapters.iter().position(|adapter| adapter.name == asked) {
            return Ok(Some(adapters.swap_remove(index)));
        }
        // A router with other patterns may have added the adapter.
        let is_safe = |pattern: &&String| !adapters.iter().any(|it| matches(pattern, &it.name));
        let usable = self.aliases.iter().filter(is_safe);
        if usable.clone().any(|pattern| matches(pattern, asked)) {
            return Ok(None);
        }
        let known: Vec<_> =
            [&self.own].into_iter().chain(usable).map(|it| format!("{it:?}")).collect();
        let message = format!(
            "the model {} does not exist; this server has {}, and --served-model-name gives it more \
             names, or patterns such as claude-*",
            quote(&asked.into()),
            known.join(", ")
        );
        Err(ApiError::new(StatusCode::NOT_FOUND, message)
            .with_param("model")
            .with_code("model_not_found"))
    }
}
