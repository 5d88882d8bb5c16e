//! `trackyard proxy`: the router's front end, over sealed requests.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use trackyard_api::{AdapterName, ApiConfig, ApiKeys, ModelNames, RequestMetrics, TextModel};
use trackyard_cluster::AdapterRecord;
use trackyard_generation::Failure;
use trackyard_metrics::Metrics;
use trackyard_model::{ModelSpec, write_whole};
use trackyard_privacy::Privacy;
use trackyard_proxy::{Router, SealedTracks};
use trackyard_seal::Policy;
use trackyard_seal::relay::ServedModel;
use trackyard_service::{HttpListener, Readiness, serve_http, shutdown_signal};

use crate::flags::Proxy;
use crate::front_end::{fetcher, guard, origins, text_model};

/// The time between two requests for the router's model or tracks.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Asks the router for its model until it answers, since it may start after the proxy.
async fn served_model(router: &Router, readiness: &Readiness) -> Result<ServedModel> {
    loop {
        match router.model().await {
            Err(Failure::Interrupted(cause)) => readiness.wait_for(format!("the router: {cause}")),
            result => return Ok(result?),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Fetches the text files from the router and checks them against the policy. Returns the text
/// model and the model's context length.
async fn load_text(router: &Router, policy: &Policy) -> Result<(TextModel, usize)> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    for name in policy.model.files.keys() {
        let bytes = router.file(name).await.with_context(|| format!("cannot get {name}"))?;
        policy.check_file(name, &bytes)?;
        write_whole(&folder.path().join(name), &bytes)?;
    }
    let weights = policy.model.weights.parse().map_err(anyhow::Error::msg)?;
    let spec = ModelSpec::read(folder.path(), Some(weights))?;
    Ok((text_model(folder.path(), &spec)?, spec.context_tokens))
}

/// Fails if the router has tracks, and none can be trusted.
async fn verify(tracks: &SealedTracks, readiness: &Readiness) -> Result<()> {
    let verdicts = tracks.verify_all().await?;
    match verdicts.iter().find(|verdict| verdict.is_ok()).or(verdicts.first()).cloned() {
        Some(verdict) => verdict.map(|_| readiness.set(None))?,
        None => readiness.wait_for("a track"),
    }
    Ok(())
}

async fn keep_verifying(tracks: &SealedTracks, readiness: &Readiness) -> Infallible {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if let Err(cause) = verify(tracks, readiness).await {
            readiness.wait_for(format!("a verified track: {cause}"));
        }
    }
}

pub async fn run(flags: Proxy) -> Result<()> {
    let policy = Policy::read(&flags.policy)?;
    let guard = guard(flags.guard)?;
    let fetcher = fetcher(&flags.fetch_host)?;
    let keys = ApiKeys::one("default", flags.server.api_key.as_deref());
    let origins = origins(&flags.pages, &keys)?;
    let listener = HttpListener::bind((flags.host, flags.port).into()).await?;
    let router = Router::new(flags.server.base(), flags.server.api_key.clone())?;
    let id = format!("proxy-{:08x}", rand::random::<u32>());
    let readiness = Readiness::new(&id);
    let metrics = Metrics::new(&Default::default(), &id);
    let served = served_model(&router, &readiness).await?;
    let names = ModelNames { own: served.name, aliases: served.aliases };
    let mut adapter_names = policy.model.adapters.keys();
    (adapter_names.try_for_each(|name| names.check_adapter(name)).map_err(anyhow::Error::msg))
        .context("the router gives its model the name of an adapter in the policy")?;
    let (text, context_tokens) = load_text(&router, &policy).await?;
    let adapters = policy.model.adapters.iter().map(|(name, pin)| AdapterName {
        name: name.clone(),
        id: AdapterRecord::id_of(pin),
        pin: pin.clone(),
    });
    let adapters = adapters.collect();
    let wait = Duration::from_secs(flags.repair_wait.into());
    let context_tokens = context_tokens.min(served.context_tokens);
    let tracks = Arc::new(SealedTracks::new(router, policy, adapters, context_tokens, wait));

    verify(&tracks, &readiness).await?;
    let requests = Arc::new(RequestMetrics::new(&metrics, &names.own, false)?);
    // The proxy's own clients send plain requests. It seals them only on their way to a track.
    let config = ApiConfig { names, keys, origins, guard, fetcher, privacy: Privacy::Plain };
    let routes = trackyard_api::routes(
        config,
        text,
        tracks.clone(),
        requests,
        Default::default(),
        Default::default(),
    )
    .merge(trackyard_service::routes(readiness.clone(), metrics.registry().clone()));
    let shutdown = shutdown_signal()?;
    tracing::info!("{id} serves the API at {}", listener.url());
    tokio::select! {
        () = serve_http(listener, routes, shutdown) => Ok(()),
        never = keep_verifying(&tracks, &readiness) => match never {},
    }
}
