//! The feed-forward halves of layers: a dense MLP, or a gate with its experts.

use anyhow::Result;
use trackyard_kernels::{Device, Encoding, GateTerms, Gating, Squash};
use trackyard_model::LayerId;

use super::micro_batch::BatchContext;
use super::part::{Body, Output};
use super::residual::BodyInput;
use super::weights::{Linear, Mlp, RmsNorm, WeightLoader};
use super::workspace::Workspace;

pub(super) struct Dense<D: Device>(pub Mlp<D>);

impl<D: Device> Body<D> for Dense<D> {
    fn run(
        &self,
        work: &mut Workspace<D>,
        _: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        work.products.mlp(&self.0, input.rows, input.update)?;
        Ok(Output::Update)
    }

    fn is_feed_forward(&self) -> bool {
        true
    }
}

/// All of an expert layer that stays on the track. The routed experts are with the executors.
pub(super) struct Moe<D: Device> {
    layer: LayerId,
    width: usize,
    gate_norm: Option<RmsNorm<D>>,
    gate: Linear<D>,
    gating: Gating,
    /// The experts of each token in turn, where the gate only weights them.
    chosen_by_token: Option<Vec<u64>>,
    weight_scales: Option<D::Vector>,
    choice_bias: Option<D::Vector>,
    /// The encoding in which the routed experts take their rows.
    encoding: Encoding,
    shared: Option<SharedExpert<D>>,
}

struct SharedExpert<D: Device> {
    mlp: Mlp<D>,
    gate: Option<Linear<D>>,
    input_norm: Option<RmsNorm<D>>,
    output_norm: Option<RmsNorm<D>>,
}

impl<D: Device> Moe<D> {
    pub fn load(loader: &mut WeightLoader<D>, layer: LayerId) -> Result<Self> {
        let spec = &loader.model.spec.experts[&layer];
        let shared = match &spec.shared {
            Some(shared) => Some(SharedExpert {
                mlp: loader.mlp(&shared.mlp)?,
                gate: loader.optional_linear(&shared.gate)?,
                input_norm: loader.optional_norm(&shared.input_norm)?,
                output_norm: loader.optional_norm(&shared.output_norm)?,
            }),
            None => None,
        };
        let chosen = spec.chosen_by_token.as_ref().map(|table| loader.model.load_numbers(table));
        Ok(Self {
            layer,
            width: loader.model.spec.width,
            gate_norm: loader.optional_norm(&spec.gate_norm)?,
            chosen_by_token: chosen.transpose()?,
            weight_scales: loader.optional_vector(&spec.weight_scales)?,
            gate: loader.linear(&spec.gate)?,
            gating: spec.gating,
            choice_bias: loader.optional_vector(&spec.choice_bias)?,
            encoding: spec.encoding,
            shared,
        })
    }

    /// Returns the experts that the rows' tokens stand for, if the layer routes by token.
    fn chosen<'a>(
        &self,
        device: &D,
        context: &BatchContext<D>,
        out: &'a mut D::Rows,
    ) -> Result<Option<&'a D::Rows>> {
        let (Some(table), count) = (&self.chosen_by_token, self.gating.top_k) else {
            return Ok(None);
        };
        let tokens = context.carried.tokens.iter().map(|history| history.own() as usize);
        let experts = tokens.flat_map(|token| table.chunks(count).nth(token).unwrap_or_default());
        device.upload_rows(&experts.map(|&it| it as f32).collect::<Vec<_>>(), count, out)?;
        Ok(Some(out))
    }
}

/// Returns the state after a norm of its own if there is one, and otherwise the part's input.
fn own_input<'a, D: Device>(
    device: &D,
    norm: &Option<RmsNorm<D>>,
    input: &BodyInput<'a, D>,
    out: &'a mut D::Rows,
) -> Result<&'a D::Rows> {
    let Some(norm) = norm else { return Ok(input.rows) };
    norm.apply(device, input.state, out).map(|()| &*out)
}

impl<D: Device> Body<D> for Moe<D> {
    /// Submits the routed experts' pairs. The update is the shared expert's output, if any.
    fn run(
        &self,
        work: &mut Workspace<D>,
        context: &mut BatchContext<D>,
        input: BodyInput<D>,
    ) -> Result<Output> {
        let Workspace { device, executors, products, buffers, .. } = work;
        let ([logits, gates, for_gate, for_shared, chosen, _], device) = (buffers, &**device);
        products.linear(
            &self.gate,
            own_input(device, &self.gate_norm, &input, for_gate)?,
            logits,
        )?;
        let terms = GateTerms {
            choice_bias: self.choice_bias.as_ref(),
            weight_scales: self.weight_scales.as_ref(),
            chosen: self.chosen(device, context, chosen)?,
        };
        let routes = executors.routes(context.index);
        device.gate(logits, self.gating, terms, input.step_basis, input.step_share, routes)?;
        if self.gate_norm.is_some() || self.encoding != self.gate.whole()?.encoding {
            device.encode(input.rows, self.encoding, &mut products.operand)?;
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
        let Some(shared) = &self.shared else { return Ok(Output::Nothing) };
        let rows = own_input(device, &shared.input_norm, &input, for_shared)?;
        products.mlp(&shared.mlp, rows, input.update)?;
        if let Some(gate) = &shared.gate {
            products.linear(gate, rows, gates)?;
            device.modulate(input.update, gates, Squash::Sigmoid)?;
        }
        if let Some(norm) = &shared.output_norm {
            norm.apply_to_heads(device, input.update, 0..self.width)?;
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
