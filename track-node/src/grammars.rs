//! Compiles generations' grammars. A track has no tokenizer, so a router tells it the spellings.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use trackyard_grammar::{Compiler, Guide};
use trackyard_wire::generation::{Failure, Grammar, Spellings};

/// Routers may disagree on the tokenizer while they are being replaced.
const KEPT_VOCABULARIES: usize = 2;

type Slot = Arc<(Spellings, OnceLock<Result<Compiler, String>>)>;

pub(crate) struct Grammars {
    vocab_size: usize,
    /// By digest, the newest last.
    known: Mutex<Vec<([u8; 32], Slot)>>,
    /// Compiling takes a core from the model.
    turn: Arc<Semaphore>,
}

pub(crate) fn unfollowable(cause: impl std::fmt::Display) -> Failure {
    Failure::Invalid(format!("the constraint cannot be enforced: {cause}"))
}

impl Grammars {
    pub fn new(vocab_size: usize) -> Self {
        Self { vocab_size, known: Mutex::default(), turn: Arc::new(Semaphore::new(1)) }
    }

    fn slot(&self, grammar: &Grammar) -> Option<Slot> {
        self.known.lock().iter().find(|it| it.0 == grammar.spellings).map(|it| it.1.clone())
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
    pub async fn guide(&self, grammar: Grammar, generated: Vec<u32>) -> Result<Guide, Failure> {
        let slot =
            self.slot(&grammar).ok_or_else(|| unfollowable("its tokens are not the model's"))?;
        let turn = self.turn.clone().acquire_owned().await;
        let compile = move || {
            let _turn = turn;
            let compiler = slot.1.get_or_init(|| Compiler::new(&slot.0)).as_ref()?;
            let mut guide = compiler.compile(&grammar.lark)?;
            guide.advance(&generated).map(|()| guide)
        };
        spawn_blocking(compile).await.map_err(unfollowable)?.map_err(unfollowable)
    }
}
