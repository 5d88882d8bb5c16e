//! Compiles generations' grammars. A track has no tokenizer, so a router tells it the spellings.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use trackyard_grammar::{Compiler, Guide};
use trackyard_wire::generation::{Failure, Grammar, Spellings};
use trackyard_wire::prefix::PrefixKey;

/// Routers may disagree on the tokenizer while they are being replaced.
const KEPT_VOCABULARIES: usize = 2;
/// For the other choices of a request, and the next turn of an agent.
const KEPT_GRAMMARS: usize = 16;

/// The latest first. They are scoped as prefixes are, so that speed gives none away.
type Compiled = VecDeque<((PrefixKey, Grammar), Guide)>;
type Slot = Arc<(Spellings, OnceLock<Result<Compiler, String>>)>;

pub(crate) struct Grammars {
    vocab_size: usize,
    kept: usize,
    /// By digest, the newest last.
    known: Mutex<Vec<([u8; 32], Slot)>>,
    /// One compiles at a time, since that takes a core from the model.
    compiled: Arc<tokio::sync::Mutex<Compiled>>,
}

pub(crate) fn unfollowable(cause: impl std::fmt::Display) -> Failure {
    Failure::Invalid(format!("the constraint cannot be enforced: {cause}"))
}

impl Grammars {
    pub fn new(vocab_size: usize, keeps_grammars: bool) -> Self {
        let kept = if keeps_grammars { KEPT_GRAMMARS } else { 0 };
        Self { vocab_size, kept, known: Mutex::default(), compiled: Arc::default() }
    }

    fn slot(&self, grammar: &Grammar) -> Option<Slot> {
        self.known.lock().iter().find(|it| it.0 == grammar.spellings).map(|it| it.1.clone())
    }

    pub fn has_spellings(&self) -> bool {
        !self.known.lock().is_empty()
    }

    pub fn can_read(&self, grammar: &Grammar) -> bool {
        self.slot(grammar).is_some()
    }

    pub fn learn(&self, spellings: Spellings) {
        let (digest, mut known) = (spellings.digest(), self.known.lock());
        if spellings.0.len() == self.vocab_size && known.iter().all(|it| it.0 != digest) {
            let surplus = (known.len() + 1).saturating_sub(KEPT_VOCABULARIES);
            known.drain(..surplus);
            known.push((digest, Arc::new((spellings, OnceLock::new()))));
        }
    }

    /// At the place after `generated`.
    pub async fn guide(
        &self,
        grammar: Grammar,
        scope: PrefixKey,
        generated: Vec<u32>,
    ) -> Result<Guide, Failure> {
        let slot =
            self.slot(&grammar).ok_or_else(|| unfollowable("its tokens are not the model's"))?;
        let (key, kept) = ((scope, grammar), self.kept);
        let mut compiled = self.compiled.clone().lock_owned().await;
        let compile = move || {
            let found = compiled.iter().position(|(known, _)| *known == key);
            let start = match found.and_then(|index| compiled.remove(index)) {
                Some((_, start)) => start,
                None => {
                    slot.1.get_or_init(|| Compiler::new(&slot.0)).as_ref()?.compile(&key.1.lark)?
                }
            };
            let mut guide = start.independent();
            compiled.push_front((key, start));
            compiled.truncate(kept);
            drop(compiled);
            guide.advance(&generated).map(|()| guide)
        };
        spawn_blocking(compile).await.map_err(unfollowable)?.map_err(unfollowable)
    }
}
