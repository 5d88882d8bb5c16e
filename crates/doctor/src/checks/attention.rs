//! Checks RoPE and attention.

use anyhow::Result;
use trackyard_kernels::{AttentionShape, Device, PAGE_TOKENS, PageFormat, Rope, Segment};
use trackyard_model::random_tensor;

use super::checker::{Checker, compare};
use crate::data::{random, rows};

/// The lengths of two sequences, which share every step while both last.
const LENGTHS: [usize; 2] = [530, 45];

/// Attends in chunks that cycle through these sizes, over scattered pages that are full of NaN.
fn attend<D: Device>(
    device: &D,
    shape: &AttentionShape,
    window: Option<usize>,
    chunks: &[usize],
) -> Result<Vec<f32>> {
    let (width, page_count) = (shape.qkv_width(), 2 * LENGTHS[0].div_ceil(PAGE_TOKENS));
    let mut cache = device.new_cache(PageFormat::attention(*shape), page_count)?;
    let mut batch = D::Batch::default();
    let mut out = D::Rows::default();
    // The cases with a window also apply RoPE to only part of a head, and have sinks.
    let plain = Rope::new(1000.0, shape.head_width);
    let partial = Rope { first: 4, pairs: 5, adjacent: true, amplitude: 1.2, ..plain };
    let rope = window.map_or(plain, |_| partial);
    let sinks = random_tensor(9, 1, shape.heads)?;
    let sinks = window.map(|_| device.load_vector(&sinks)).transpose()?;
    let everywhere = Segment::new(0, page_count * PAGE_TOKENS, (0..page_count as u32).collect());
    let spoiled = rows(device, &vec![f32::NAN; everywhere.rows * width], width)?;
    device.set_batch(&[everywhere], &mut batch)?;
    device.append(&mut cache, &spoiled, &batch)?;

    let inputs = [0, 1].map(|sequence| random(sequence as u64, LENGTHS[sequence] * width));
    let (mut results, mut start) = ([Vec::new(), Vec::new()], 0);
    for chunk in chunks.iter().cycle() {
        let (mut segments, mut qkv) = (Vec::new(), Vec::new());
        for sequence in (0..2).filter(|&sequence| start < LENGTHS[sequence]) {
            let end = LENGTHS[sequence].min(start + chunk);
            let pages = (0..(page_count - sequence) as u32).rev().step_by(2);
            segments.push(Segment::new(
                start,
                end - start,
                pages.take(end.div_ceil(PAGE_TOKENS)).collect(),
            ));
            qkv.extend(&inputs[sequence][start * width..end * width]);
        }
        if segments.is_empty() {
            break;
        }
        let mut qkv = rows(device, &qkv, width)?;
        device.set_batch(&segments, &mut batch)?;
        device.rotate(&mut qkv, shape, rope, &mut batch)?;
        device.append(&mut cache, &qkv, &batch)?;
        device.attend(&cache, &qkv, window, sinks.as_ref(), &mut batch, &mut out)?;
        let mut values = device.download_rows(&out)?.into_iter();
        for (segment, result) in segments.iter().zip(&mut results) {
            result.extend(values.by_ref().take(segment.rows * shape.heads * shape.value_width()));
        }
        start += chunk;
    }
    Ok(results.concat())
}

/// Attends bidirectionally, as an encoder does: many rows see all positions, and a few see those of
/// two pages.
fn attend_bidirectionally<D: Device>(device: &D) -> Result<Vec<f32>> {
    let (shape, count) = (AttentionShape::new(2, 2, 72, 0.7), 260);
    let mut cache = device.new_cache(PageFormat::attention(shape), 17)?;
    let qkv = rows(device, &random(1, count * shape.qkv_width()), shape.qkv_width())?;
    let mut batch = D::Batch::default();
    let mut out = D::Rows::default();
    device.set_batch(&[Segment::new(0, count, (0..17).collect())], &mut batch)?;
    device.append(&mut cache, &qkv, &batch)?;
    let segments = [(count - 20, (0..17).collect(), count), (20, vec![3, 16], 20)];
    let segments = segments.map(|(rows, pages, attended_length)| Segment {
        attended_length: Some(attended_length),
        ..Segment::new(0, rows, pages)
    });
    device.set_batch(&segments, &mut batch)?;
    device.attend(&cache, &qkv, None, None, &mut batch, &mut out)?;
    Ok(device.download_rows(&out)?)
}

pub(super) fn check<D: Device>(checker: &mut Checker<D>) -> Result<()> {
    compare!(checker, "attention both ways 2×72", 0.002, |d| attend_bidirectionally(d)?);
    let cases = [
        (3, 1, 10, None),
        (4, 2, 64, Some(300)),
        (2, 1, 128, None),
        (1, 1, 250, Some(5)),
        (1, 1, 300, Some(5)),
    ];
    let latent = [((3, 1, 576, Some(40)), Some(512)), ((66, 1, 18, Some(2)), Some(9))];
    let cases = cases.map(|case| (case, None)).into_iter().chain(latent);
    for ((heads, kv_heads, head_width, window), latent_width) in cases {
        let scale = 6.0 / (head_width as f32).sqrt();
        let shape = AttentionShape { heads, kv_heads, head_width, scale, latent_width };
        let seen = window.map_or(String::new(), |window| format!(", window {window}"));
        let name = format!("rope, attention {heads}×{head_width}{seen}");
        let whole = attend(&*checker.device, &shape, window, &LENGTHS)?;
        checker.close(
            &name,
            &whole,
            &attend(&*checker.reference, &shape, window, &LENGTHS)?,
            0.002,
        );
        let chunked = attend(&*checker.device, &shape, window, &[1, 1, 83, 7, 1, 33])?;
        checker.same(format!("{name}, any chunks"), &chunked, &whole);
    }
    Ok(())
}
