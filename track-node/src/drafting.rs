//! Chooses the model that drafts for a track, and sets its memory aside.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use trackyard_engine::{
    DraftMemory, Drafter, ExpertsAt, Forward, GroupRank, MemoryPlan, ModelDrafter, NgramDrafter,
};
use trackyard_kernels::Device;
use trackyard_model::{Checkpoint, Fetch, Model};

use crate::options::DraftOptions;

const LAYER: &str = "the layer for multi-token prediction";

/// A track's memory plan, with the model for which it leaves room.
pub(crate) struct Drafting {
    pub plan: MemoryPlan,
    model: Option<(Model, DraftMemory)>,
    /// Whether the operator has asked for the model, so that the track must not go without it.
    is_required: bool,
}

/// Opens the operator's draft model, if there is one and this node would run it.
pub(crate) async fn open_draft_model(
    options: &DraftOptions,
    served: &Checkpoint,
    rank: GroupRank,
) -> Result<Option<Model>> {
    let Some(draft) = options.model.as_ref().filter(|_| rank.leads()) else { return Ok(None) };
    draft.check_same_tokens(served).await.context("--draft-model")?;
    draft.weights(Fetch::WholeFiles).await.map(Some).context("--draft-model")
}

impl Drafting {
    /// Takes the operator's draft model, or else the checkpoint's prediction layer if that fits
    /// beside the context. `plan` is the one without either.
    pub fn choose(
        device: &impl Device,
        target: &Model,
        draft: Option<Model>,
        experts: &ExpertsAt,
        plan: MemoryPlan,
        options: &DraftOptions,
    ) -> Result<Self> {
        let is_required = options.is_required();
        if !plan.rank.leads() || !plan.options.drafts_with_a_model() {
            return Ok(Self { plan, model: None, is_required });
        }
        let beside = |model: Model| {
            let memory = DraftMemory::new(device, &model.spec, &plan.options)?;
            let (bytes, left) = (ByteSize(memory.bytes), plan.options.without(memory.bytes));
            let plan = MemoryPlan::new(device, &target.spec, plan.rank, experts, left)
                .with_context(|| format!("its {bytes} do not fit"))?;
            anyhow::Ok(Self { plan, model: Some((model, memory)), is_required })
        };
        if let Some(draft) = draft {
            return beside(draft).context("--draft-model");
        }
        if options.requires_layer {
            let found = target.prediction_layer()?.context("the checkpoint has no such layer");
            return found.and_then(beside).context("--draft-layer");
        }
        let context = plan.limits.context_tokens.min(options.context_tokens.unwrap_or(usize::MAX));
        let predicting = || {
            let Some(found) = target.prediction_layer()?.map(beside).transpose()? else {
                return Ok(None);
            };
            let left = found.plan.limits.context_tokens;
            ensure!(left >= context, "it would cut the context from {context} tokens to {left}");
            Ok(Some(found))
        };
        let found = predicting().unwrap_or_else(|cause| {
            tracing::info!("not drafting with {LAYER}: {cause:#}");
            None
        });
        Ok(found.unwrap_or(Self { plan, model: None, is_required }))
    }

    /// Loads the drafter beside the served model.
    pub fn load<D: Device>(self, target: &Forward<D>) -> Result<Box<dyn Drafter>> {
        let Some((model, memory)) = self.model else {
            return Ok(Box::new(NgramDrafter::default()));
        };
        let name = if model.spec.is_prediction_layer() { LAYER } else { "the draft model" };
        let bytes = ByteSize(memory.bytes);
        match ModelDrafter::load(target, &self.plan, model, memory) {
            Ok(drafter) => {
                tracing::info!("drafting with {name}, which takes {bytes}");
                Ok(Box::new(drafter))
            }
            Err(cause) if self.is_required => Err(cause.context(format!("cannot load {name}"))),
            Err(cause) => {
                tracing::warn!("not drafting with {name}: {cause:#}");
                Ok(Box::new(NgramDrafter::default()))
            }
        }
    }
}
