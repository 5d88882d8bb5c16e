//! Compiles generations' grammars, within a budget of memory. A track has no tokenizer, so a router
//! tells it the spellings.

mod budget;
mod masks;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::spawn_blocking;
use trackyard_engine::Constraint;
use trackyard_generation::{Failure, Generation, Grammar, PrefixKey, Spellings};
use trackyard_grammar::{Compiler, Job, Refusal, Trials};
use trackyard_metrics::Metrics;
use trackyard_privacy::Privacy;

use self::budget::{Budget, Lease};
use self::masks::{Compiled, Masks, unfollowable};

/// So many vocabularies are kept, since routers may disagree while they are being replaced.
const KEPT_VOCABULARIES: usize = 2;
/// So many grammars are kept for the other choices of a request, and the next turn of an agent.
const KEPT_GRAMMARS: usize = 16;
/// Compilations may take so many eighths of the memory for grammars.
const COMPILING_EIGHTHS: u64 = 3;
/// Resumed sequences take turns at replaying so many tokens, on so many threads.
const REPLAYED_TOKENS: usize = 64;
const REPLAY_THREADS: usize = 2;

/// A vocabulary, and its compiler once a grammar has needed that.
type Vocabulary = Arc<(Spellings, OnceLock<Result<Compiler, String>>)>;
/// Sequences that come together share one compilation.
type Entry = Arc<OnceCell<Result<Arc<Compiled>, String>>>;

pub(crate) struct Grammars {
    vocab_size: usize,
    memory_bytes: u64,
    kept: usize,
    /// The vocabularies by digest, with the newest last.
    known: Mutex<Vec<([u8; 32], Vocabulary)>>,
    trials: Trials,
    replays: Arc<Semaphore>,
    budget: Arc<Budget>,
    /// The compiled grammars, latest first. They are scoped as prefixes are, so speed gives none
    /// away.
    cache: Mutex<VecDeque<([PrefixKey; 2], Entry)>>,
}

impl Grammars {
    /// Compilations, the cache and the sequences' guides share `memory_bytes`.
    pub fn new(
        vocab_size: usize,
        memory_bytes: u64,
        privacy: Privacy,
        metrics: &Metrics,
    ) -> Result<Self> {
        let compiling_bytes = (memory_bytes / 8 * COMPILING_EIGHTHS).min(Trials::MEMORY_BYTES);
        let help = "Memory that compiled grammars take, cached and in use";
        let gauge = metrics.exact().gauge("grammar_bytes", help)?;
        Ok(Self {
            vocab_size,
            memory_bytes,
            kept: if privacy.shares_caches() { KEPT_GRAMMARS } else { 0 },
            known: Mutex::default(),
            trials: Trials::new(compiling_bytes, privacy),
            replays: Semaphore::new(REPLAY_THREADS).into(),
            budget: Budget::new(memory_bytes - compiling_bytes, gauge),
            cache: Mutex::default(),
        })
    }

    fn vocabulary(&self, grammar: &Grammar) -> Option<Vocabulary> {
        self.known.lock().iter().find(|it| it.0 == grammar.spellings).map(|it| it.1.clone())
    }

    pub fn has_spellings(&self) -> bool {
        !self.known.lock().is_empty()
    }

    pub fn can_read(&self, grammar: &Grammar) -> bool {
        self.vocabulary(grammar).is_some()
    }

    pub fn learn(&self, spellings: Spellings) {
        let (digest, mut known) = (spellings.digest(), self.known.lock());
        if spellings.0.len() == self.vocab_size && known.iter().all(|it| it.0 != digest) {
            let surplus = (known.len() + 1).saturating_sub(KEPT_VOCABULARIES);
            known.drain(..surplus);
            known.push((digest, Arc::new((spellings, OnceLock::new()))));
        }
    }

    fn limit(&self) -> String {
        format!("the track has {} for grammars (--grammar-memory)", ByteSize(self.memory_bytes))
    }

    /// Evicts the oldest unused grammars as far as needed. The caller holds `beside_bytes` already.
    fn lease(&self, bytes: u64, beside_bytes: u64) -> Result<Lease, Failure> {
        if !self.budget.could_lease(bytes, beside_bytes) {
            let (size, limit) = (ByteSize(bytes + beside_bytes), self.limit());
            return Err(unfollowable(format!("it is too large at {size}, as {limit}")));
        }
        let is_unused = |entry: &Entry| matches!(entry.get(), Some(Ok(compiled)) if Arc::strong_count(compiled) == 1);
        loop {
            if let Some(lease) = self.budget.lease(bytes) {
                return Ok(lease);
            }
            let mut cache = self.cache.lock();
            let oldest = cache.iter().rposition(|(_, entry)| is_unused(entry));
            let full = || format!("other requests' constraints fill the memory: {}", self.limit());
            cache.remove(oldest.ok_or_else(|| Failure::Overloaded(full()))?);
        }
    }

    fn entry(&self, grammar: &Grammar, scope: PrefixKey) -> Entry {
        let key = [scope, PrefixKey::scope(&[&grammar.spellings, grammar.lark.as_bytes()])];
        let mut cache = self.cache.lock();
        let found = cache.iter().position(|(known, _)| *known == key);
        let (_, entry) = found.and_then(|index| cache.remove(index)).unwrap_or_default();
        cache.push_front((key, entry.clone()));
        cache.truncate(self.kept);
        entry
    }

    /// Compiles a grammar. The inner error is the grammar's own, and may be cached.
    async fn compile(&self, grammar: Grammar) -> Result<Result<Arc<Compiled>, String>, Failure> {
        let vocabulary = self
            .vocabulary(&grammar)
            .ok_or_else(|| unfollowable("its tokens are not the model's"))?;
        let job = Arc::new(Job { lark: grammar.lark, parts: Vec::new() });
        let passed = match self.trials.run(job.clone()).await {
            Ok(passed) => passed,
            Err(Refusal::Fault(fault)) => {
                return Ok(Err(format!("{}; {}", fault.cause, self.limit())));
            }
            Err(Refusal::Failed(failure)) => return Err(failure),
        };
        let compile = move || {
            let compiler = vocabulary.1.get_or_init(|| Compiler::new(&vocabulary.0)).as_ref()?;
            let start = compiler.compile(&job.lark)?;
            Ok((start.bytes()?, start, passed))
        };
        let (guide_bytes, start, passed) =
            match spawn_blocking(compile).await.map_err(unfollowable)? {
                Ok(compiled) => compiled,
                Err(cause) => return Ok(Err(cause)),
            };
        let lease = self.lease(passed.bytes.max(guide_bytes), 0)?;
        Ok(Ok(Arc::new(Compiled { start, guide_bytes, lease })))
    }

    /// Follows `grammar` through what `generation` has generated. Dropping the future ends the
    /// work.
    pub async fn masks(&self, grammar: Grammar, generation: &Generation) -> Result<Masks, Failure> {
        let entry = self.entry(&grammar, generation.cache_scope);
        let compiled = entry.get_or_try_init(|| self.compile(grammar)).await?;
        let compiled = compiled.clone().map_err(unfollowable)?;
        let lease = self.lease(compiled.guide_bytes, compiled.lease.bytes)?;
        let end_tokens = generation.end_tokens.clone();
        let mut masks = self.in_turn(move || Masks::new(compiled, lease, end_tokens)).await?;
        for tokens in generation.generated.chunks(REPLAYED_TOKENS).map(<[u32]>::to_vec) {
            masks = self.in_turn(move || masks.advance(&tokens).map(|()| masks)).await?;
        }
        self.in_turn(move || masks.prepare().map(|()| masks)).await
    }

    async fn in_turn(
        &self,
        work: impl FnOnce() -> Result<Masks, Failure> + Send + 'static,
    ) -> Result<Masks, Failure> {
        let turn = self.replays.clone().acquire_owned().await;
        let work = move || {
            let _turn = turn;
            work()
        };
        spawn_blocking(work).await.map_err(unfollowable)?
    }
}
