//! Builds the HTTP front end of `serve`, `router` and `proxy` from the API's flags.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use trackyard_api::{
    ApiConfig, ApiKeys, EncoderShape, Fetcher, Guard, GuardConfig, ModelNames, Origin, TextModel,
};
use trackyard_cluster::{ModelRecord, Node};
use trackyard_model::{Adapter, Checkpoint, ModelSpec, TextFolder};
use trackyard_privacy::Privacy;
use trackyard_router::{AdapterOptions, Served, ShardId, TextFiles, check_adapter_name};
use trackyard_seal::Policy;
use trackyard_service::HttpListener;

use crate::flags::{self, Access, Api, Pages};
use crate::memory::adapter_record;
use crate::private::read_file;

pub fn guard(flags: flags::Guard) -> Result<Option<Guard>> {
    let Some(url) = flags.guard_url else { return Ok(None) };
    let config = GuardConfig {
        url,
        model: flags.guard_model,
        key: flags.guard_key,
        categories: flags::split_pairs(&flags.guard_category, ';'),
        is_plain: flags.guard_plain,
        sees_images: flags.guard_sees_images,
    };
    Guard::new(config).map(Some).map_err(anyhow::Error::msg)
}

fn api_keys(access: &Access, admin_key: Option<&str>) -> Result<ApiKeys> {
    let key = access.api_key.as_deref();
    ensure!(
        !key.is_some_and(|key| key.contains(',')),
        "--api-key takes one key, without commas; for several, use --api-keys FILE"
    );
    let mut keys = ApiKeys::one("default", key);
    if let Some(path) = &access.api_keys {
        keys = keys.with_file(path).context("--api-keys")?;
    }
    let is_shared = admin_key.is_some_and(|key| keys.name_of(key.as_bytes()).is_some());
    ensure!(!is_shared, "--admin-key must differ from --api-key and the keys of --api-keys");
    Ok(keys)
}

pub fn origins(pages: &Pages, keys: &ApiKeys) -> Result<Vec<Origin>> {
    ensure!(
        keys.are_required() || !pages.cors_origin.iter().any(Origin::is_any),
        "--cors-origin * needs an API key, or any web page could use this server"
    );
    Ok(pages.cors_origin.clone())
}

pub fn fetcher(hosts: &[String]) -> Result<Fetcher> {
    Fetcher::new(hosts).map_err(anyhow::Error::msg).context("--fetch-host")
}

pub fn text_model(folder: &Path, spec: &ModelSpec) -> Result<TextModel> {
    let encoder = spec.encoder.as_ref().map(|encoder| EncoderShape {
        placeholder: encoder.placeholder,
        tile_pixels: encoder.tile_pixels(),
        tile_tokens: encoder.tile_tokens(),
    });
    Ok(TextModel::with_encoder(folder, spec.vocab_size, encoder)?)
}

/// Reads all the files that [`text_model`] needs.
pub fn text_files(checkpoint: &Checkpoint, folder: &TextFolder) -> Result<TextFiles> {
    let mut files = TextFiles::from([("config.json".into(), checkpoint.config.clone().into())]);
    for (path, name) in folder.files() {
        files.insert(name.into(), read_file(&path)?.into());
    }
    Ok(files)
}

/// Reads the text files, and checks them and the weight format against the policy.
fn verified_text_files(
    checkpoint: &Checkpoint,
    folder: &TextFolder,
    policy: &Policy,
) -> Result<TextFiles> {
    policy.check_format(checkpoint.spec.weights.name())?;
    let files = text_files(checkpoint, folder)?;
    files.iter().try_for_each(|(name, bytes)| policy.check_file(name, bytes))?;
    Ok(files)
}

/// Refuses the flags that need the router to read requests.
fn check_private(api: &Api) -> Result<()> {
    for (is_given, flag) in [
        (api.guard.guard_url.is_some(), "--guard-url"),
        (!api.fetch_host.is_empty(), "--fetch-host"),
    ] {
        ensure!(
            !is_given,
            "a private router reads no request, so {flag} belongs to `trackyard proxy`"
        );
    }
    Ok(())
}

async fn adapter_options(
    api: &Api,
    names: &ModelNames,
    base: &Checkpoint,
) -> Result<AdapterOptions> {
    let source = base.source.clone();
    let spec = Arc::new(base.spec.clone());
    let find = move |path: String| {
        let (source, spec) = (source.clone(), spec.clone());
        let found = async move {
            adapter_record(Adapter::find(&path, &source, spec.clone()).await?, spec).await
        };
        found.boxed()
    };
    let mut initial: Vec<(String, _)> = Vec::new();
    for (name, path) in &flags::split_pairs(&api.adapter, ',') {
        check_adapter_name(name, names)?;
        ensure!(initial.iter().all(|(other, _)| other != name), "--adapter has {name} twice");
        initial.push((name.clone(), find(path.clone()).await?));
    }
    Ok(AdapterOptions { initial, find: Box::new(find), admin_key: api.admin_key.clone() })
}

/// A router's listener, tokenizer and model record, which are ready before it joins a cluster.
pub struct FrontEnd {
    pub listener: HttpListener,
    pub served: Served,
    config: ApiConfig,
    text: TextModel,
    adapters: AdapterOptions,
}

impl FrontEnd {
    pub async fn new(
        api: Api,
        privacy: Privacy,
        policy: Option<&Policy>,
    ) -> Result<(Self, Checkpoint)> {
        if privacy.seals_requests() {
            check_private(&api)?;
        }
        let fetcher = fetcher(&api.fetch_host)?;
        let keys = api_keys(&api.access, api.admin_key.as_deref())?;
        let origins = origins(&api.access.pages, &keys)?;
        let mut listener = HttpListener::bind((api.host, api.port).into()).await?;
        if let Some((certificate, key)) =
            api.access.tls_cert.as_ref().zip(api.access.tls_key.as_ref())
        {
            listener = listener.with_tls(certificate, key)?;
        }
        let checkpoint = Checkpoint::find(&api.model, api.revision.as_deref(), api.weights).await?;
        let checkpoint = checkpoint.for_group(api.tracks.into())?;
        let spec = &checkpoint.spec;
        let context_tokens = api.max_model_len.map_or(spec.context_tokens, NonZeroUsize::get);
        ensure!(
            context_tokens <= spec.context_tokens,
            "--max-model-len is {context_tokens}, but the model's limit is {}",
            spec.context_tokens
        );
        let folder = checkpoint.text_files().await?;
        let text = text_model(folder.path(), spec)?;
        let verified = policy.map(|policy| verified_text_files(&checkpoint, &folder, policy));
        let text_files = verified.transpose()?;
        drop(folder);
        let encoding = spec
            .experts
            .values()
            .next()
            .map_or(spec.weights.feed_forward().encoding(), |it| it.encoding);
        let record = ModelRecord {
            source: checkpoint.source.clone(),
            pin: checkpoint.pin.clone(),
            config: checkpoint.config.clone(),
            weights: spec.weights.name().into(),
            activations: encoding.name().into(),
            tracks: api.tracks.into(),
            allow_mixed_numerics: false,
            weights_version: None,
        };
        let shards = spec
            .shards()
            .map(|(id, expert, mlp)| (ShardId::on_track(id.track, id.layer, expert), mlp.bytes()));
        let served = Served { record, shards: shards.collect(), context_tokens, text_files };
        let names = ModelNames::new(&api.served_model_name, &api.model);
        let adapters = adapter_options(&api, &names, &checkpoint).await?;
        let config = ApiConfig { names, keys, origins, guard: guard(api.guard)?, fetcher, privacy };
        Ok((Self { listener, served, config, text, adapters }, checkpoint))
    }

    pub async fn run(self, node: Node, options: trackyard_router::Options) -> Result<()> {
        let address = self.listener.address;
        node.member.send_modify(|member| member.http_address = address.to_string());
        tracing::info!("{} serves the API at {}", node.id, self.listener.url());
        let Self { listener, served, config, text, adapters } = self;
        trackyard_router::run(node, listener, served, config, text, adapters, options).await
    }
}
