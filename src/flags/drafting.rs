//! The flags of a draft model.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use trackyard_model::{Checkpoint, Weights};
use trackyard_track_node::DraftOptions;

#[derive(Args, Default)]
pub struct Drafting {
    /// A small model with the same tokenizer, which drafts tokens [default: the checkpoint's own
    /// layer for multi-token prediction, if it has one that fits]
    ///
    /// It is named as --model is. It runs on the track, and changes no answer.
    #[arg(long, env = "TRACKYARD_DRAFT_MODEL", value_name = "MODEL")]
    pub draft_model: Option<String>,
    /// The format of the draft model's weights, as for --weights
    #[arg(long, env = "TRACKYARD_DRAFT_WEIGHTS", value_name = "FORMAT", requires = "draft_model")]
    pub draft_weights: Option<Weights>,
    /// Draft with the checkpoint's layer for multi-token prediction even where that takes memory
    /// from the context or from this machine's experts
    #[arg(long, env = "TRACKYARD_DRAFT_LAYER", value_parser = BoolishValueParser::new())]
    #[arg(conflicts_with = "draft_model")]
    pub draft_layer: bool,
}

impl Drafting {
    /// Finds the draft model, unless speculative decoding is off.
    pub async fn options(&self, engine: &trackyard_engine::Options) -> Result<DraftOptions> {
        if engine.draft_tokens == 0 {
            return Ok(DraftOptions::default());
        }
        ensure!(
            engine.drafts_with_a_model() || self.draft_model.is_none() && !self.draft_layer,
            "a model that drafts learns from one request for the next, so --private takes neither \
             --draft-model nor --draft-layer"
        );
        let mut options = DraftOptions { requires_layer: self.draft_layer, ..Default::default() };
        if let Some(name) = &self.draft_model {
            let found = Checkpoint::find(name, None, self.draft_weights).await;
            options.model = Some(Arc::new(found.context("--draft-model")?));
        }
        Ok(options)
    }
}
