//! Predictions over the whole vocabulary, which only models on this machine can give.

use std::sync::Arc;

use anyhow::{Result, ensure};
use trackyard_api::TextModel;
use trackyard_engine::Layerwise;
use trackyard_eval::{Chunking, Prediction, Tally};
use trackyard_kernels::{Device, KvFormat};
use trackyard_model::{Fetch, Model};

use super::subject::Local;
use crate::devices::on_device;
use crate::flags::Compute;

/// The number of tokens that go through a layer each time that it is loaded.
const TOKENS_AT_ONCE: usize = 1 << 15;

fn measure<D: Device>(
    device: Arc<D>,
    models: &[(Arc<Model>, KvFormat)],
    chunks: &[Vec<u32>],
    chunking: Chunking,
) -> Result<Tally> {
    let mut tally = Tally::default();
    for chunks in chunks.chunks(TOKENS_AT_ONCE / chunking.tokens) {
        let run = |(model, kv_format): &(Arc<Model>, KvFormat)| {
            tracing::info!("running {} chunks in {}", chunks.len(), model.spec.weights);
            Layerwise::run(&device, model, chunks, *kv_format, None)
        };
        let mut runs = models.iter().map(run).collect::<Result<Vec<_>>>()?;
        for (index, tokens) in chunks.iter().enumerate() {
            let predict = |run: &mut Layerwise<D>| {
                let rows =
                    run.logprobs(index, chunking.scored())?.into_iter().zip(chunking.scored());
                Ok(rows.map(|(all, at)| Prediction::Whole(all, tokens[at + 1])).collect())
            };
            let all = runs.iter_mut().map(predict).collect::<Result<Vec<Vec<_>>>>()?;
            tally.add(&all[0], all.get(1).map(Vec::as_slice))?;
        }
    }
    Ok(tally)
}

/// Scores the first model's predictions of `text`, against the second's if there is one.
pub async fn tally(
    locals: &[&Local],
    text: &str,
    chunking: Chunking,
    compute: &Compute,
) -> Result<Tally> {
    let (mut models, mut tokenized) = (Vec::new(), Vec::new());
    for Local { checkpoint, kv_format } in locals {
        let vocabulary = checkpoint.spec.vocab_size;
        let limit = checkpoint.spec.context_tokens;
        ensure!(
            chunking.tokens <= limit,
            "--chunk-length is {}, but the model's limit is {limit}",
            chunking.tokens
        );
        let tokenizer = TextModel::load(checkpoint.text_files().await?.path(), vocabulary)?;
        tokenized.push((vocabulary, chunking.cut(text, |text| Ok(tokenizer.tokenize(text)?))?));
        ensure!(
            tokenized.last() == tokenized.first(),
            "the model and the reference have different tokenizers"
        );
        models.push((Arc::new(checkpoint.weights(Fetch::WholeFiles).await?), *kv_format));
    }
    on_device!(compute.open()?.0, |device| measure(
        Arc::new(device),
        &models,
        &tokenized[0].1,
        chunking
    ))
}
