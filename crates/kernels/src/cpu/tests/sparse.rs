//! Tests of an indexer's picks, and of attention over the picked rows.

use super::*;
use crate::{
    AttentionShape, Backend, PAGE_TOKENS, PageFormat, Paged, RowsLayout, Segment, Sparse, SparseOps,
};

const TOKENS: usize = 32_000;
const PAGES: usize = TOKENS / PAGE_TOKENS;
const WIDTH: usize = 10;
const HEADS: usize = 3;

fn batch(cpu: &Cpu, first: usize) -> <Cpu as Backend>::Batch {
    let mut batch = Default::default();
    let segment = Segment::new(first, TOKENS - first, (0..PAGES as u32).rev().collect());
    cpu.set_batch(&[segment], &mut batch).unwrap();
    batch
}

fn filled(cpu: &Cpu, format: PageFormat, all: &[f32]) -> <Cpu as Backend>::Cache {
    let mut cache = cpu.new_cache(format, PAGES).unwrap();
    cpu.append(&mut cache, &rows(all, WIDTH), &batch(cpu, 0)).unwrap();
    cache
}

/// Returns small whole numbers, whose products are exact and often equal.
fn whole(seed: u64, count: usize) -> Vec<f32> {
    random(seed, count).iter().map(|value| (value * 2.0).round()).collect()
}

#[test]
fn an_indexer_picks_the_best_groups_and_the_earliest_among_equals() {
    let (ratio, count) = (4, 500);
    let (keys, query, weights) =
        (whole(1, TOKENS * WIDTH), whole(2, HEADS * WIDTH), [1.0, -1.0, 2.0]);
    let score = |group: usize| -> f64 {
        let key = &keys[((group + 1) * ratio - 1) * WIDTH..][..WIDTH];
        let heads = query.chunks(WIDTH).zip(weights);
        heads.map(|(head, weight)| dot(head, key).max(0.0) * f64::from(weight)).sum()
    };
    let mut ranked: Vec<_> = (0..TOKENS / ratio).collect();
    ranked.sort_by(|&a, &b| (score(b) + 0.0).total_cmp(&(score(a) + 0.0)));
    assert_eq!(score(ranked[count - 1]), score(ranked[count]), "no tie decides");
    ranked[..count].sort_unstable();
    let picks = on_every_isa(|cpu| {
        let format = PageFormat::rows(RowsLayout { parts: 1, part_width: WIDTH, ratio });
        let paged = Paged { cache: &filled(cpu, format, &keys), batch: &batch(cpu, TOKENS - 1) };
        let (query, weights) = (rows(&query, HEADS * WIDTH), rows(&weights, HEADS));
        let [mut scores, mut out] = <[Rows; 2]>::default();
        cpu.pick(&paged, &query, Some(&weights), count, &mut scores, &mut out).unwrap();
        values(&out).iter().map(|&group| group as usize).collect::<Vec<_>>()
    });
    assert_eq!(picks, ranked[..count]);
}

#[test]
fn attention_depends_on_no_row_but_the_picked_ones() {
    // So many heads take several tasks, each with more than one vector where registers allow it.
    const HEADS: usize = 51;
    let sinks: Vec<_> = random(3, HEADS).iter().map(|sink| 8.0 * sink).collect();
    let picked: Vec<_> = (0..100).map(|pick| pick * 317).collect();
    let (good, query) = (whole(1, picked.len() * WIDTH), random(2, HEADS * WIDTH));
    // A row of NaN would spoil the result even with a weight of zero.
    let mut latents = vec![f32::NAN; TOKENS * WIDTH];
    for (row, good) in picked.iter().zip(good.chunks(WIDTH)) {
        latents[row * WIDTH..][..WIDTH].copy_from_slice(good);
    }
    let expected = query.chunks(WIDTH).zip(&sinks).flat_map(|(head, &sink)| {
        let weights: Vec<_> = good.chunks(WIDTH).map(|row| dot(head, row).exp()).collect();
        let (total, good) = (weights.iter().sum::<f64>() + f64::from(sink).exp(), &good);
        (0..WIDTH).map(move |column| {
            let terms = good.chunks(WIDTH).zip(&weights);
            terms.map(|(row, weight)| f64::from(row[column]) * weight / total).sum()
        })
    });
    let got = on_every_isa(|cpu| {
        let shape = AttentionShape {
            latent_width: Some(WIDTH),
            ..AttentionShape::new(HEADS, 1, WIDTH, 1.0)
        };
        let cache = filled(cpu, PageFormat::sparse(shape), &latents);
        let picks = rows(&picked.iter().map(|&row| row as f32).collect::<Vec<_>>(), picked.len());
        let own = Paged { cache: &cache, batch: &batch(cpu, TOKENS - 1) };
        let sparse = Sparse {
            own,
            window: None,
            ratio: 1,
            summaries: None,
            picks: Some(&picks),
            sinks: Some(&sinks),
        };
        let mut out = Rows::default();
        cpu.attend_sparse(&sparse, &rows(&query, HEADS * WIDTH), &mut Default::default(), &mut out)
            .unwrap();
        values(&out)
    });
    assert!(relative_error(&got, &expected.collect::<Vec<_>>()) < 1e-5);
}
