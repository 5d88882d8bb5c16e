//! The feed-forward halves of layers: a dense MLP, or a gate with its experts.

use anyhow::Result;
use trackyard_kernels::{Device, Encoding, Gating, Squash};
use trackyard_model::LayerId;

use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::BodyInput;
use super::weights::{Linear, Mlp, WeightLoader};
use super::workspace::Workspace;

pub(super) struct Dense<D: Device>(pub Mlp<D>);

impl<D: Device> Body<D> for Dense<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        _: &mut BatchContext<D>,
        input: &BodyInput<D>,
        update: &mut D::Rows,
    ) -> Result<Output> {
        work.products.mlp(&self.0, input.rows, update)?;
        Ok(Output::Update)
    }

    fn is_feed_forward(&self) -> bool {
        true
    }
}

/// All of an expert layer that stays on the track. The routed experts are with the executors.
pub(super) struct Moe<D: Device> {
    layer: LayerId,
    gate: Linear<D>,
    gating: Gating,
    choice_bias: Option<D::Vector>,
    /// The encoding in which the routed experts take their rows.
    encoding: Encoding,
    shared: Option<SharedExpert<D>>,
}

struct SharedExpert<D: Device> {
    mlp: Mlp<D>,
    gate: Option<Linear<D>>,
}

impl<D: Device> Moe<D> {
    pub fn load(loader: &mut WeightLoader<D>, layer: LayerId) -> Result<Self> {
        let spec = &loader.model.spec.experts[&layer];
        let shared = match &spec.shared {
            Some(shared) => Some(SharedExpert {
                mlp: loader.mlp(&shared.mlp)?,
                gate: loader.optional_linear(&shared.gate)?,
            }),
            None => None,
        };
        Ok(Self {
            layer,
            gate: loader.linear(&spec.gate)?,
            gating: spec.gating,
            choice_bias: loader.optional_vector(&spec.choice_bias)?,
            encoding: spec.encoding,
            shared,
        })
    }

    pub fn has_shared_expert(&self) -> bool {
        self.shared.is_some()
    }
}

impl<D: Device> Body<D> for Moe<D> {
    /// Submits the routed experts' pairs. The update is the shared expert's output, if any.
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: &BodyInput<D>,
        update: &mut D::Rows,
    ) -> Result<Output> {
        let Workspace { device, executors, products, buffers: [logits, gates, ..], .. } = work;
        let &BodyInput { rows, step_basis, step_share } = input;
        products.linear(&self.gate, rows, logits)?;
        let (bias, routes) = (self.choice_bias.as_ref(), executors.routes(context.index));
        device.gate(logits, self.gating, bias, step_basis, step_share, routes)?;
        if self.encoding != self.gate.whole()?.encoding {
            device.encode(rows, self.encoding, &mut products.operand)?;
        }
        let (adapters, scratch) = (&context.expert_adapters, &mut products.scratch);
        executors.submit(
            device,
            context.index,
            self.layer,
            adapters,
            &products.operand,
            scratch,
        )?;

        // The shared expert runs while the rows are away.
        let Some(SharedExpert { mlp, gate }) = &self.shared else { return Ok(Output::Nothing) };
        products.mlp(mlp, rows, update)?;
        if let Some(gate) = gate {
            products.linear(gate, rows, gates)?;
            device.modulate(update, gates, Squash::Sigmoid)?;
        }
        Ok(Output::Update)
    }

    fn routed_experts(&self) -> Option<LayerId> {
        Some(self.layer)
    }

    fn is_feed_forward(&self) -> bool {
        true
    }
}
