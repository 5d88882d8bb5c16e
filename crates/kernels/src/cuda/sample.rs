//! Sends draws to `sample.cu`, and reads tokens back.

use bytemuck::{cast_slice, cast_slice_mut};

use super::driver::Address;
use super::handle::Cuda;
use super::mirrored::{NO_TOKEN, mirrored};
use super::rows::Rows;
use super::scratch::Scratch;
use crate::sampling::check_draws;
use crate::{Adjustment, Draw, Pick, Result, Scored};

mirrored! {
    struct DrawView {
        uniform: f64,
        given: u32,
        alternatives: u32,
        first_adjustment: u32,
        adjustments: u32,
        temperature: f32,
        top_k: u32,
        top_p: f32,
        min_p: f32,
        mask: u32,
        unused: u32,
    }
    struct ScoredView { token: u32, logprob: f32 }
    struct Sampling {
        logits: Address,
        draws: Address,
        adjustments: Address,
        masks: Address,
        results: Address,
        work: Address,
        vocabulary: u32,
        results_per_row: u32,
        scale: f32,
        unused: u32,
    }
}

fn view(
    draw: &Draw,
    vocabulary: usize,
    adjustments: &mut Vec<Adjustment>,
    masks: &mut Vec<u32>,
) -> DrawView {
    let alternatives = draw.alternatives.min(vocabulary) as u32;
    match &draw.pick {
        Pick::Given(token) => DrawView { given: *token, alternatives, ..DrawView::default() },
        Pick::Sampled(sampler) => {
            let first_adjustment = adjustments.len() as u32;
            adjustments.extend(&sampler.adjustments);
            let mask = if sampler.allowed.is_empty() { NO_TOKEN } else { masks.len() as u32 };
            masks.extend(&sampler.allowed);
            DrawView {
                mask,
                unused: 0,
                uniform: sampler.uniform,
                given: NO_TOKEN,
                alternatives,
                first_adjustment,
                adjustments: sampler.adjustments.len() as u32,
                temperature: sampler.temperature,
                top_k: sampler.top_k.min(vocabulary) as u32,
                top_p: sampler.top_p,
                min_p: sampler.min_p,
            }
        }
    }
}

pub(super) fn sample(
    cuda: &Cuda,
    logits: &Rows,
    scale: f32,
    draws: &[Draw],
    scratch: &mut Scratch,
) -> Result<Vec<Option<Scored>>> {
    check_draws(draws, logits.shape())?;
    let (queue, mut adjustments, mut masks) = (&cuda.queue, Vec::new(), Vec::new());
    let views: Vec<_> =
        draws.iter().map(|draw| view(draw, logits.width, &mut adjustments, &mut masks)).collect();
    let per_row = 1 + views.iter().map(|view| view.alternatives as usize).max().unwrap_or(0);
    let mut results = vec![ScoredView::default(); draws.len() * per_row];
    let [draws, adjustments, masks] = scratch
        .draws
        .write_tables(queue, [cast_slice(&views), cast_slice(&adjustments), cast_slice(&masks)])?;
    let sampling = Sampling {
        logits: logits.view().values,
        draws,
        adjustments,
        masks,
        results: scratch.results.reserve(queue, size_of_val(&results[..]))?,
        work: scratch.work.reserve(queue, 3 * logits.count * logits.width * size_of::<u32>())?,
        vocabulary: logits.width as u32,
        results_per_row: per_row as u32,
        scale,
        unused: 0,
    };
    queue.launch(cuda.kernels.sample.sized_for(logits.width), [logits.count, 1], &sampling);
    queue.download([(sampling.results, cast_slice_mut(&mut results))])?;
    let scored = results.chunks(per_row).map(|row| {
        let mut found = row.iter().map(|r| (r.token, r.logprob)).take_while(|r| r.0 != NO_TOKEN);
        found.next().map(|(token, logprob)| Scored {
            token,
            logprob,
            alternatives: found.collect(),
        })
    });
    Ok(scored.collect())
}
