//! A running sequence's prefix, which grows with its tokens, and the moments to copy it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use trackyard_engine::{PrefixHit, lasting_pages};
use trackyard_generation::{Generation, PREFIX_BLOCK_TOKENS, PrefixKey, Tile};

use super::copy::Prefix;
use super::memory::Memory;
use super::store::Target;

/// The pause between two looks at the cache, which does not announce its new pages.
const LOOK_PAUSE: Duration = Duration::from_millis(100);

/// A sequence's tokens so far. Dropping it tells its cursors that the sequence has ended.
pub(crate) struct Context {
    scope: PrefixKey,
    tokens: Vec<u32>,
    /// The tiles, without their pixels.
    tiles: Vec<(u32, Tile)>,
    prompt_tokens: usize,
    /// The key of each whole page.
    keys: watch::Sender<Vec<PrefixKey>>,
    pub(super) adapter: Option<u32>,
    /// A prompt that is scored is computed whole wherever it runs.
    pub(super) is_scored: bool,
    pub(super) is_resumed: bool,
}

impl Context {
    pub fn of(generation: &Generation) -> Self {
        let tokens = [&generation.prompt[..], &generation.generated].concat();
        let bare =
            |(at, tile): &(u32, Tile)| (*at, Tile { pixels: Default::default(), ..tile.clone() });
        let (scope, tiles): (_, Vec<_>) =
            (generation.cache_scope, generation.tiles.iter().map(bare).collect());
        Self {
            keys: watch::Sender::new(scope.chain(&tokens, 0, &tiles).collect()),
            scope,
            tokens,
            tiles,
            prompt_tokens: generation.prompt.len(),
            adapter: generation.adapter,
            is_scored: generation.score_prompt,
            is_resumed: !generation.generated.is_empty(),
        }
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if self.tokens.len().is_multiple_of(PREFIX_BLOCK_TOKENS) {
            self.keys.send_modify(|keys| {
                let (last, first) =
                    (keys.last().unwrap_or(&self.scope), keys.len() * PREFIX_BLOCK_TOKENS);
                keys.extend(last.chain(&self.tokens, first, &self.tiles));
            });
        }
    }

    /// Returns the keys of the pages that the sequence could skip. Its last token is always run.
    pub(super) fn skippable_keys(&self) -> Vec<PrefixKey> {
        self.keys.borrow()[..self.tokens.len().saturating_sub(1) / PREFIX_BLOCK_TOKENS].into()
    }

    pub(super) fn cursor(&self) -> Cursor {
        Cursor {
            live: self.keys.subscribe(),
            keys: Vec::new(),
            prompt_pages: Some(lasting_pages(self.prompt_tokens)),
            hit: PrefixHit::default(),
            is_over: false,
        }
    }
}

/// Follows how much of a sequence this track has computed.
pub(super) struct Cursor {
    live: watch::Receiver<Vec<PrefixKey>>,
    keys: Vec<PrefixKey>,
    /// The pages that the next turn is likely to share, until the cursor has passed them.
    prompt_pages: Option<usize>,
    hit: PrefixHit,
    is_over: bool,
}

impl Cursor {
    /// Returns the keys of the pages that were computed at the last look.
    pub fn keys(&self) -> &[PrefixKey] {
        &self.keys[..self.hit.shared_pages]
    }

    /// Returns the number of whole pages in the sequence, computed or not.
    pub fn all_pages(&self) -> usize {
        self.keys.len()
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Looks again after a pause. Returns whether the prefix is then one that a later turn may
    /// want: the prompt's, or the whole sequence's. Returns `None` after that last one.
    pub async fn advance(&mut self, memory: &Memory) -> Option<bool> {
        if self.is_over {
            return None;
        }
        let ending = async { while self.live.changed().await.is_ok() {} };
        let has_ended = timeout(LOOK_PAUSE, ending).await.is_ok();
        if has_ended {
            memory.cache.settle().await;
        }
        self.keys.extend(&self.live.borrow()[self.keys.len()..]);
        let keys = &self.keys[..self.prompt_pages.unwrap_or(self.keys.len())];
        let prefix = Prefix { demand: &memory.cache.sizes.demand, keys };
        let hit = prefix.found_in(memory as &dyn Target, self.hit.pages);
        // Pages that a preempted sequence has lost were there once, and may have been copied.
        self.hit = PrefixHit { shared_pages: hit.shared_pages.max(self.hit.shared_pages), ..hit };
        let is_past_prompt =
            self.prompt_pages.take_if(|pages| *pages == hit.shared_pages).is_some();
        self.is_over = has_ended && !is_past_prompt;
        Some(is_past_prompt || has_ended)
    }
}
