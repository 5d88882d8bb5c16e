//! Calls for one layer, checked and joined so that each expert is read once for them all.

use anyhow::{Context, Result, ensure};
use trackyard_kernels::{Operand, Pair, Routes};
use trackyard_model::{LayerId, ModelSpec};
use trackyard_placement::READ_COST_TOKENS;
use trackyard_wire::dispatch::{Call, MAX_ROWS};

pub(crate) struct Batch {
    pub layer: LayerId,
    /// The adapter of each row.
    pub adapters: Vec<Option<u32>>,
    pub input: Operand,
    pub routes: Routes,
    /// The batch's work, in the unit of `Load::work`.
    pub work: f64,
}

fn layer_of(call: &Call) -> LayerId {
    LayerId { track: call.track.into(), layer: call.layer.into() }
}

/// Returns whether `next` gains by joining `calls`. Once reading the experts is the lesser part of
/// the time, it would only delay the replies.
pub(crate) fn may_join(spec: &ModelSpec, calls: &[&Call], next: &Call) -> bool {
    let (layer, rows) = (layer_of(next), calls.iter().map(|call| call.rows.len()).sum::<usize>());
    let is_bound_by_reading = |layer: &trackyard_model::ExpertsSpec| {
        rows * layer.gating.top_k <= 2 * READ_COST_TOKENS * layer.experts.len()
    };
    calls.iter().all(|call| layer_of(call) == layer)
        && rows + next.rows.len() <= MAX_ROWS
        && spec.experts.get(&layer).is_some_and(is_bound_by_reading)
}

impl Batch {
    /// Validates and joins calls for one layer, of which there must be at least one.
    pub fn new(model: &ModelSpec, calls: &[&Call]) -> Result<Self> {
        let (layer, rows) =
            (layer_of(calls[0]), calls.iter().map(|call| call.rows.len()).sum::<usize>());
        let spec = model.experts.get(&layer);
        let spec = spec.with_context(|| format!("there are no experts in {layer}"))?;
        ensure!(rows <= MAX_ROWS, "{rows} rows are over the limit of {MAX_ROWS}");
        let (mut routes, top_k) = (Routes::default(), spec.gating.top_k);
        for (row, sent) in (0..).zip(calls.iter().flat_map(|call| &call.rows)) {
            ensure!(sent.experts.len() <= top_k, "a row has over {top_k} experts");
            routes.step_exponents.push(sent.step_exponent);
            let pair = |&(expert, weight): &(u16, f32)| Pair { row, expert: expert.into(), weight };
            routes.pairs.extend(sent.experts.iter().map(pair));
        }
        let mut tokens = vec![0; spec.experts.len()];
        for pair in &routes.pairs {
            tokens.get_mut(pair.expert as usize).into_iter().for_each(|tokens| *tokens += 1);
        }
        let used = tokens.into_iter().zip(&spec.experts).filter(|&(tokens, _)| tokens > 0);
        let work =
            used.map(|(tokens, mlp)| (READ_COST_TOKENS + tokens) as f64 * mlp.bytes() as f64).sum();
        let mut input = Operand::empty(spec.encoding, model.width);
        calls.iter().try_for_each(|call| input.read_rows(call.rows.len(), &call.activations))?;
        let adapters = calls.iter().flat_map(|call| &call.rows).map(|row| row.adapter).collect();
        Ok(Self { layer, adapters, input, routes, work })
    }
}
