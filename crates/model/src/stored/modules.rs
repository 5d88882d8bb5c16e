//! The sets of modules that a `quantization_config` names, each method in its own notation.

use std::collections::BTreeSet;

use fancy_regex::{Regex, RegexBuilder, escape};

const ROOT: &str = "model.";
/// What follows the root in a model that also has an image encoder.
const NESTED: &str = "language_model.";
/// A pattern that backtracks more than this on [`LONG_NAME`] is refused, since it would stall every
/// node. Looking ahead at each character takes a tenth as much.
const MAX_BACKTRACKS: usize = 2000;
const LONG_NAME: &str =
    "model.language_model.layers.100.block_sparse_moe.shared_experts.1000.gate_up_proj";
/// This is room for a pattern for each module of a large model.
const MAX_REGEX_BYTES: usize = 256 << 20;

/// One name or pattern of a config.
pub(super) enum Pattern {
    Exact(String),
    /// A regular expression that matches from the start of a name, as Python's `re.match` does.
    Regex(String),
}

impl Pattern {
    /// Matches whole names, where a star stands for anything.
    pub fn glob(glob: &str) -> Self {
        if !glob.contains('*') {
            return Self::Exact(glob.into());
        }
        Self::Regex(glob.split('*').map(escape).collect::<Vec<_>>().join(".*") + "$")
    }

    /// Matches the names that have these components, such as `mlp.gate`, anywhere.
    pub fn components(components: &str) -> Self {
        Self::Regex(format!(r"(.*\.)?{}(\.|$)", escape(components.trim_matches('.'))))
    }

    pub fn any() -> Self {
        Self::Regex(String::new())
    }
}

#[derive(Debug, Default)]
pub(super) struct Modules {
    names: BTreeSet<String>,
    /// All other patterns as one, since a large model has 70,000 modules to look up.
    regex: Option<Regex>,
}

impl Modules {
    pub fn new(patterns: impl IntoIterator<Item = Pattern>) -> Result<Self, String> {
        let (mut names, mut choices) = (BTreeSet::new(), Vec::new());
        for pattern in patterns {
            match pattern {
                Pattern::Exact(name) => drop(names.insert(name)),
                Pattern::Regex(regex) => choices.push(format!("(?:{regex})")),
            }
        }
        let build = || {
            let mut builder = RegexBuilder::new(&format!("^(?:{})", choices.join("|")));
            let regex = builder
                .backtrack_limit(MAX_BACKTRACKS)
                .delegate_size_limit(MAX_REGEX_BYTES)
                .build()
                .map_err(Box::new)?;
            regex.is_match(LONG_NAME).map(|_| regex).map_err(Box::new)
        };
        let regex = (!choices.is_empty()).then(build).transpose();
        Ok(Self { names, regex: regex.map_err(|cause| format!("a pattern of modules: {cause}"))? })
    }

    /// Tries both spellings of a language model's module, since a spec that is made from the config
    /// alone does not know which its files use.
    pub fn contains(&self, module: &str) -> bool {
        let has = |module: &str| {
            let is_match = |regex: &Regex| regex.is_match(module).unwrap_or(false);
            self.names.contains(module) || self.regex.as_ref().is_some_and(is_match)
        };
        let other = |rest: &str| match rest.strip_prefix(NESTED) {
            Some(rest) => format!("{ROOT}{rest}"),
            None => format!("{ROOT}{NESTED}{rest}"),
        };
        has(module) || module.strip_prefix(ROOT).is_some_and(|rest| has(&other(rest)))
    }
}
