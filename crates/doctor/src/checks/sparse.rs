//! Checks filters, an indexer's picks, and sparse attention.

use std::ops::Range;

use anyhow::Result;
use trackyard_kernels::{
    AttentionShape, Device, Filter, PAGE_TOKENS, PageFormat, Paged, Rope, RowsLayout, Segment,
    Sparse, Tensor,
};

use super::checker::Checker;
use crate::data::{random, rows};

/// The length of the sequence. Only the rows from [`FIRST_QUERY`] on are queries.
const TOKENS: usize = 600;
const FIRST_QUERY: usize = 590;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);
/// The ranges of queries that steps take, all at once and in chunks.
const STEPS: [&[usize]; 2] = [&[FIRST_QUERY, TOKENS], &[FIRST_QUERY, 591, 592, 599, TOKENS]];

fn batch_of<D: Device>(device: &D, positions: Range<usize>) -> Result<D::Batch> {
    let mut batch = D::Batch::default();
    let pages = (0..PAGES as u32).rev().take(positions.end.div_ceil(PAGE_TOKENS));
    device.set_batch(
        &[Segment::new(positions.start, positions.len(), pages.collect())],
        &mut batch,
    )?;
    Ok(batch)
}

fn filled<D: Device>(device: &D, format: PageFormat, values: &[f32]) -> Result<D::Cache> {
    let mut cache = device.new_cache(format, PAGES)?;
    let all = rows(device, values, values.len() / TOKENS)?;
    device.append(&mut cache, &all, &batch_of(device, 0..TOKENS)?)?;
    Ok(cache)
}

/// Returns the rows at these positions, of a sequence's rows of `width`.
fn rows_at<D: Device>(device: &D, all: &[f32], width: usize, at: &Range<usize>) -> Result<D::Rows> {
    rows(device, &all[at.start * width..at.end * width], width)
}

/// Runs `step` from each of `ends` to the next, and joins the results.
fn in_steps<D: Device>(
    device: &D,
    ends: &[usize],
    mut step: impl FnMut(Range<usize>, &mut D::Batch, &mut D::Rows) -> Result<()>,
) -> Result<Vec<f32>> {
    let (mut results, mut out) = (Vec::new(), D::Rows::default());
    for ends in ends.windows(2) {
        step(ends[0]..ends[1], &mut batch_of(device, ends[0]..ends[1])?, &mut out)?;
        results.extend(device.download_rows(&out)?);
    }
    Ok(results)
}

/// Filters the first positions, where earlier rows are missing, and rotates the results there and
/// halfway back. The filter has the length of its vector in place of the vector.
fn filter<D: Device>(device: &D, filter: Filter<usize>, ends: &[usize]) -> Result<Vec<f32>> {
    const WIDTH: usize = 22;
    let load = |&count: &usize| {
        device.load_vector(&Tensor::from_floats(&random(2, count * WIDTH), WIDTH)?)
    };
    let (layout, filter) = (filter.layout(WIDTH), filter.try_map(load)?);
    let cache = filled(device, PageFormat::rows(layout), &random(1, TOKENS * layout.width()))?;
    let ends: Vec<_> = ends.iter().map(|end| end - FIRST_QUERY).collect();
    in_steps(device, &ends, |_, batch, out| {
        device.filter(&Paged { cache: &cache, batch }, &filter, out)?;
        let (shape, rope) = (AttentionShape::new(1, 0, WIDTH, 1.0), Rope::new(100.0, WIDTH));
        device.rotate(out, &shape, Rope { lag: filter.ratio() - 1, ..rope }, batch)?;
        Ok(device.rotate(out, &shape, Rope { pairs: 3, is_inverse: true, ..rope }, batch)?)
    })
}

/// Picks by small whole numbers, so that all devices get the same scores, of which many are equal.
fn pick<D: Device>(device: &D, heads: usize, ratio: usize, ends: &[usize]) -> Result<Vec<f32>> {
    const WIDTH: usize = 19;
    let whole = |seed, width| -> Vec<_> {
        random(seed, TOKENS * width).iter().map(|value| (value * 1.5).round()).collect()
    };
    let format = PageFormat::rows(RowsLayout { parts: 1, part_width: WIDTH, ratio });
    let cache = filled(device, format, &whole(1, WIDTH))?;
    let (queries, weights) = (whole(2, heads * WIDTH), whole(3, heads));
    in_steps(device, ends, |at, batch, out| {
        let queries = rows_at(device, &queries, heads * WIDTH, &at)?;
        let weights = (ratio == 1).then(|| rows_at(device, &weights, heads, &at)).transpose()?;
        let keys = Paged { cache: &cache, batch };
        Ok(device.pick(&keys, &queries, weights.as_ref(), 70, &mut Default::default(), out)?)
    })
}

#[derive(Clone, Copy)]
struct Case {
    shape: AttentionShape,
    window: Option<usize>,
    ratio: usize,
    picks: Option<usize>,
}

fn attend<D: Device>(device: &D, case: Case, ends: &[usize]) -> Result<Vec<f32>> {
    let Case { shape, window, ratio, picks } = case;
    let own = filled(device, PageFormat::sparse(shape), &random(1, TOKENS * shape.cached_width()))?;
    let format = PageFormat::rows(RowsLayout { parts: 1, part_width: shape.head_width, ratio });
    let summaries = filled(device, format, &random(2, TOKENS * shape.head_width))?;
    let queries = random(3, TOKENS * shape.query_width());
    let sinks = device.load_vector(&Tensor::from_floats(&random(4, shape.heads), shape.heads)?)?;
    in_steps(device, ends, |at, batch, out| {
        let picked = picks.map(|count| {
            let groups =
                at.clone().flat_map(|row| (0..count).map(move |it| (2 * it + row % 2) as f32));
            rows(device, &groups.collect::<Vec<_>>(), count)
        });
        let picked = picked.transpose()?;
        let sparse = Sparse {
            own: Paged { cache: &own, batch },
            window,
            ratio,
            summaries: window.map(|_| Paged { cache: &summaries, batch }),
            picks: picked.as_ref(),
            sinks: window.map(|_| &sinks),
        };
        let queries = rows_at(device, &queries, shape.query_width(), &at)?;
        Ok(device.attend_sparse(&sparse, &queries, &mut Default::default(), out)?)
    })
}

/// Compares an expression on the device with the reference's, and with itself in other chunks.
macro_rules! compare_in_steps {
    ($checker:expr, $name:expr, $limit:expr, $run:ident($($argument:expr),*)) => {{
        let (name, whole) = ($name, $run(&*$checker.device, $($argument),*, STEPS[0])?);
        $checker.close(&name, &whole, &$run(&*$checker.reference, $($argument),*, STEPS[0])?, $limit);
        let chunked = $run(&*$checker.device, $($argument),*, STEPS[1])?;
        $checker.same(format!("{name}, any chunks"), &chunked, &whole);
    }};
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    for (name, kind) in [
        ("mean", Filter::Mean { ratio: 3 }),
        ("softmax", Filter::Softmax { ratio: 5, overlaps: false, biases: 5 }),
        ("overlapping", Filter::Softmax { ratio: 4, overlaps: true, biases: 8 }),
        ("dilated", Filter::Convolution { taps: 3, dilation: 2, weights: 3 }),
    ] {
        compare_in_steps!(checker, format!("{name} filter"), 1e-5, filter(kind));
    }
    for (heads, ratio) in [(19, 1), (3, 4), (5, 24)] {
        compare_in_steps!(checker, format!("picks of {heads} heads"), 0.0, pick(heads, ratio));
    }
    let shape = |heads, kv_heads, width: usize, latent_width| AttentionShape {
        latent_width,
        ..AttentionShape::new(heads, kv_heads, width, 6.0 / (width as f32).sqrt())
    };
    for (name, shape, window, ratio, picks) in [
        ("picked groups", shape(6, 2, 10, None), None, 4, Some(70)),
        ("picked latents", shape(3, 1, 150, Some(140)), None, 1, Some(40)),
        ("picked summaries", shape(18, 1, 18, Some(18)), Some(9), 4, Some(20)),
        ("all summaries", shape(2, 1, 18, Some(18)), Some(30), 37, None),
    ] {
        let case = Case { shape, window, ratio, picks };
        compare_in_steps!(checker, format!("attention over {name}"), 0.002, attend(case));
    }
    Ok(())
}
