//! The real front end over a model that a test plays: `scripted FOLDER CONTEXT_TOKENS URL NAME...`
//!
//! Each prompt is posted to the URL as text, and the reply is the answer. An answer that the
//! request's grammar does not allow fails, since no track could have written it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, stream};
use trackyard_api::{
    AdapterName, ApiConfig, Backend, EventStream, ModelNames, RequestMetrics, TextModel, routes,
};
use trackyard_generation::{Event, Failure, FinishReason, Generation, ScoredToken, Spellings};
use trackyard_grammar::{Compiler, TRIAL_COMMAND};
use trackyard_media::READER_COMMAND;
use trackyard_metrics::Metrics;
use trackyard_privacy::Privacy;
use trackyard_service::{Readiness, serve_http};

struct Model {
    text: TextModel,
    spellings: Spellings,
    compiler: Compiler,
    url: String,
}

impl Model {
    async fn answer(&self, generation: &Generation) -> Result<Vec<Event>> {
        let spelling = |&id: &u32| self.spellings.0[id as usize].0.clone();
        let prompt: Vec<u8> = generation.prompt.iter().flat_map(spelling).collect();
        let reply = reqwest::Client::new().post(&self.url).body(prompt).send().await?;
        let mut tokens = self.text.tokenize(&reply.error_for_status()?.text().await?)?;
        tokens.extend(generation.end_tokens.first());
        if let Some(grammar) = &generation.grammar {
            let mut guide = self.compiler.compile(&grammar.lark).map_err(|it| anyhow!(it))?;
            for (index, &id) in tokens.iter().enumerate() {
                let is_end = generation.end_tokens.contains(&id);
                if is_end && guide.is_complete() {
                    break;
                }
                let mask = guide.allowed(&generation.end_tokens).map_err(|it| anyhow!(it))?;
                ensure!(mask[id as usize / 32] >> (id % 32) & 1 == 1, "token {index} is ruled out");
                guide
                    .advance(if is_end { &[] } else { &tokens[index..=index] })
                    .map_err(|it| anyhow!(it))?;
            }
        }
        let is_cut = tokens.len() > generation.max_tokens as usize;
        let reason = if is_cut { FinishReason::Length } else { FinishReason::EndToken };
        let event = |id| Event::Token(ScoredToken { id, logprob: 0.0, top: Vec::new() });
        let events = tokens.into_iter().take(generation.max_tokens as usize).map(event);
        Ok(events.chain([Event::Finished(reason)]).collect())
    }
}

struct Scripted {
    model: Arc<Model>,
    context_tokens: usize,
}

#[async_trait]
impl Backend for Scripted {
    fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    fn adapters(&self) -> Vec<AdapterName> {
        Vec::new()
    }

    async fn generate(&self, generations: Vec<Generation>) -> Result<Vec<EventStream>, Failure> {
        try_join_all(generations.into_iter().map(|generation| self.resume(generation))).await
    }

    async fn resume(&self, generation: Generation) -> Result<EventStream, Failure> {
        let model = self.model.clone();
        let events = async move {
            let events = model.answer(&generation).await.unwrap_or_else(|cause| {
                eprintln!("the script has failed: {cause:#}");
                vec![Event::Failed(Failure::Internal(format!("{cause:#}")))]
            });
            stream::iter(events).skip(generation.generated.len())
        };
        Ok(events.flatten_stream().boxed())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (folder, context_tokens, url, names) = match &arguments[..] {
        [command] if command == TRIAL_COMMAND => return Ok(trackyard_grammar::serve_one()?),
        [command] if command == READER_COMMAND => return Ok(trackyard_media::serve_one()?),
        [folder, tokens, url, names @ ..] => (folder, tokens.parse()?, url.clone(), names),
        _ => bail!("usage: scripted FOLDER CONTEXT_TOKENS URL NAME..."),
    };
    let config: serde_json::Value =
        std::fs::read_to_string(format!("{folder}/config.json"))?.parse()?;
    let vocab_size = config["vocab_size"].as_u64().context("the config has no vocab_size")?;
    let load = || TextModel::load(folder.as_ref(), vocab_size as usize);
    let (text, names) = (load()?, ModelNames::new(names, folder));
    let spellings = text.spellings();
    let compiler = Compiler::new(&spellings).map_err(|cause| anyhow!(cause))?;
    let model = Arc::new(Model { text, spellings, compiler, url });
    let metrics = Metrics::new(&Default::default(), "scripted");
    let requests = Arc::new(RequestMetrics::new(&metrics, &names.own, false)?);
    let config = ApiConfig {
        names,
        keys: Default::default(),
        origins: Vec::new(),
        guard: None,
        fetcher: Default::default(),
        privacy: Privacy::Plain,
    };
    let backend = Arc::new(Scripted { model, context_tokens });
    let routes = routes(config, load()?, backend, requests, Default::default(), Default::default())
        .merge(trackyard_service::routes(Readiness::new("scripted"), metrics.registry().clone()));
    let listener = trackyard_service::HttpListener::bind("127.0.0.1:0".parse()?).await?;
    println!("serves the API at {}", listener.url());
    serve_http(listener, routes, Default::default()).await;
    Ok(())
}
