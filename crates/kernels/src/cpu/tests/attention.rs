//! Tests of RoPE and attention.

use super::*;
use crate::cpu::batch::Batch;
use crate::{AttentionShape, Element, KvFormat, PAGE_TOKENS, PageFormat, Rope, Segment};

const TOKENS: usize = 150;

/// Attends in chunks, over pages in reverse order that another sequence left full of NaN.
pub(super) fn attend(
    cpu: &Cpu,
    shape: &AttentionShape,
    kv_format: KvFormat,
    window: Option<usize>,
    qkv: &[f32],
    chunk: usize,
) -> Vec<f32> {
    let width = shape.qkv_width();
    let pages: Vec<u32> = (0..(qkv.len() / width).div_ceil(PAGE_TOKENS) as u32).rev().collect();
    let mut cache =
        cpu.new_cache(kv_format.apply(PageFormat::attention(*shape)), pages.len()).unwrap();
    let (mut batch, mut out) = (Batch::default(), Rows::default());
    let mut step = |first_position, input: &[f32]| {
        let mut input = rows(input, width);
        let segment = Segment::new(first_position, input.count, pages.clone());
        cpu.set_batch(&[segment], &mut batch).unwrap();
        cpu.rotate(&mut input, shape, Rope::new(1000.0, shape.head_width), &mut batch).unwrap();
        cpu.append(&mut cache, &input, &batch).unwrap();
        cpu.attend(&cache, &input, window, None, &mut batch, &mut out).unwrap();
        values(&out)
    };
    step(0, &vec![f32::NAN; pages.len() * PAGE_TOKENS * width]);
    qkv.chunks(chunk * width).enumerate().flat_map(|(i, input)| step(i * chunk, input)).collect()
}

fn by_the_formula(shape: &AttentionShape, window: Option<usize>, qkv: &[f32]) -> Vec<f64> {
    let (size, half) = (shape.head_width, shape.head_width / 2);
    let head =
        |position: usize, head: usize| &qkv[position * shape.qkv_width() + head * size..][..size];
    let rotated = |position: usize, index: usize| -> Vec<f32> {
        let values = head(position, index);
        let rotate = |i: usize| {
            let angle = position as f32 * 1000_f32.powf(-((i % half) as f32) / half as f32);
            let partner = if i < half { -values[i + half] } else { values[i - half] };
            values[i] * angle.cos() + partner * angle.sin()
        };
        (0..size).map(rotate).collect()
    };
    let keys: Vec<Vec<_>> = (0..shape.kv_heads)
        .map(|kv_head| (0..TOKENS).map(|p| rotated(p, shape.heads + kv_head)).collect())
        .collect();
    let mut out = Vec::new();
    for position in 0..TOKENS {
        for query_head in 0..shape.heads {
            let kv_head = query_head / (shape.heads / shape.kv_heads);
            let query = rotated(position, query_head);
            let visible = (position + 1).saturating_sub(window.unwrap_or(TOKENS))..position + 1;
            let weight = |p: usize| (dot(&query, &keys[kv_head][p]) * f64::from(shape.scale)).exp();
            let weights: Vec<_> = visible.map(|p| (p, weight(p))).collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            out.extend((0..shape.value_width()).map(|i| {
                let value = |p: usize| match shape.latent_width {
                    Some(_) => f64::from(keys[0][p][i]),
                    None => f64::from(head(p, shape.heads + shape.kv_heads + kv_head)[i]),
                };
                weights.iter().map(|&(p, weight)| weight * value(p)).sum::<f64>() / total
            }));
        }
    }
    out
}

#[test]
fn attention_follows_the_formula_in_chunks_of_any_size() {
    for (heads, kv_heads, head_width, latent_width, window, kv_format, bound) in [
        (3, 1, 18, None, None, KvFormat::F16, 2e-3),
        (2, 2, 6, None, Some(70), KvFormat::F16, 2e-3),
        (2, 1, 80, None, Some(5), KvFormat::F16, 2e-3),
        (19, 1, 26, Some(21), None, KvFormat::F16, 2e-3),
        (51, 1, 10, Some(7), None, KvFormat::F16, 2e-3),
        (3, 1, 18, None, None, KvFormat::Q8, 0.035),
        (2, 2, 6, None, Some(70), KvFormat::Q8, 0.035),
        (2, 1, 80, None, Some(5), KvFormat::Q8, 0.035),
        (7, 1, 64, None, None, KvFormat::Q8, 0.035),
    ] {
        let shape = AttentionShape { heads, kv_heads, head_width, scale: 1.5, latent_width };
        let qkv = random(7, TOKENS * shape.qkv_width());
        let got = on_every_isa(|cpu| {
            let whole = attend(cpu, &shape, kv_format, window, &qkv, TOKENS);
            for chunk in [1, 37] {
                assert!(
                    attend(cpu, &shape, kv_format, window, &qkv, chunk) == whole,
                    "chunks of {chunk}"
                );
            }
            whole
        });
        let error = relative_error(&got, &by_the_formula(&shape, window, &qkv));
        assert!(error < bound, "{shape:?}: {error}");
    }
}

/// Equal columns and equal scores give the largest sums that 16 bits must hold.
#[test]
fn no_sum_of_8_bit_codes_overflows() {
    let shape = AttentionShape::new(1, 1, 32, 0.0);
    for sign in [1.0, -1.0] {
        // A Hadamard matrix turns a single column into equal ones.
        let one_column = (0..32).map(|column| if column == 0 { sign } else { 0.0 });
        let row: Vec<f32> =
            one_column.clone().map(f32::abs).chain(one_column).chain([sign; 32]).collect();
        for scale in [0.0, 1.0] {
            let (shape, qkv) = (AttentionShape { scale, ..shape }, row.repeat(TOKENS));
            let got = on_every_isa(|cpu| attend(cpu, &shape, KvFormat::Q8, None, &qkv, 37));
            assert!(got.iter().all(|it| (it - sign).abs() < 0.03), "{got:?}");
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_just_the_rows_that_see_it() {
    let shape = AttentionShape::new(1, 1, 16, 1.0);
    for (column, bad, spoiled) in
        [(3, f32::NAN, 70..71), (20, f32::INFINITY, 70..75), (40, f32::NAN, 70..75)]
    {
        let mut qkv = random(3, TOKENS * shape.qkv_width());
        qkv[70 * shape.qkv_width() + column] = bad;
        let got = attend(&cpu(Isa::fastest(), 2), &shape, KvFormat::Q8, Some(5), &qkv, TOKENS);
        for (position, row) in got.chunks(16).enumerate() {
            assert!(row.iter().all(|it| it.is_nan() == spoiled.contains(&position)), "{position}");
        }
    }
}

#[test]
fn a_page_is_sized_by_its_element_and_refused_without_a_kernel() {
    let cpu = cpu(Isa::fastest(), 1);
    let halves = PageFormat::attention(AttentionShape::new(4, 2, 32, 1.0));
    assert_eq!(cpu.cache_page_bytes(halves), PAGE_TOKENS * 2 * 2 * 32 * 2);
    let cache = cpu.new_cache(halves, 3).unwrap();
    assert_eq!(cpu.export_pages(&cache, &[2]).unwrap().len(), cpu.cache_page_bytes(halves));

    let codes = KvFormat::Q8.apply(PageFormat::attention(AttentionShape::new(4, 2, 64, 1.0)));
    assert_eq!(8 * cpu.cache_page_bytes(codes), PAGE_TOKENS * 2 * 2 * 64 * 17 / 2);

    let floats = PageFormat { element: Element::F32, ..halves };
    assert_eq!(cpu.cache_page_bytes(floats), 2 * cpu.cache_page_bytes(halves));
    assert!(cpu.new_cache(floats, 3).err().unwrap().to_string().contains("no kernel reads"));
}

#[test]
fn two_passes_over_many_threads_give_the_bits_of_one() {
    for (heads, kv_heads, head_width, latent_width, window, kv_format) in [
        (6, 2, 40, None, None, KvFormat::F16),
        (2, 1, 96, None, Some(300), KvFormat::F16),
        (6, 2, 40, None, None, KvFormat::Q8),
        (2, 1, 96, None, Some(300), KvFormat::Q8),
        (19, 1, 58, Some(37), None, KvFormat::F16),
        (51, 1, 22, Some(18), None, KvFormat::F16),
    ] {
        let shape = AttentionShape { heads, kv_heads, head_width, scale: 1.5, latent_width };
        let qkv = random(7, 400 * shape.qkv_width());
        let whole = attend(&cpu(Isa::SCALAR, 1), &shape, kv_format, window, &qkv, 400);
        for (isa, chunk) in Isa::available().into_iter().zip([1, 2].into_iter().cycle()) {
            let spread = attend(&cpu(isa, 16), &shape, kv_format, window, &qkv, chunk);
            assert!(spread == whole, "{shape:?} on {isa}");
        }
    }
}
