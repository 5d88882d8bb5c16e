//! Single requests to the hub. They block, so none may run on the network thread.
//!
//! The hub answers `/REPOSITORY/resolve/REVISION/FILE` with the file's digest and a redirect: to
//! its own origin for a small file, and to a signed URL that expires for a large one. Only requests
//! to the hub's own origin count against its rate limit.

use std::error::Error;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderMap, RANGE};
use reqwest::{Method, Response, StatusCode, Url, redirect};
use tokio::runtime::Runtime;

use super::retry::Failure;
use super::settings::Settings;
use crate::progress;

const MOST_REDIRECTS: usize = 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// The hub's limits are counted in windows of this length.
const WINDOW_SECONDS: u64 = 300;
/// The wait after a 429 that names none.
const USUAL_WAIT_SECONDS: u64 = 10;
/// The limit on the hub's description of a repository, which takes about 100 bytes for each file.
const MAX_DESCRIPTION_BYTES: usize = 32 << 20;
/// The value that stands for the end of a file whose size the hub has not told.
pub(super) const UNKNOWN_END: u64 = u64::MAX;

/// The HTTP client. It has a thread of its own, so that decrypting a download delays no dispatch.
struct Transport {
    runtime: Runtime,
    http: reqwest::Client,
}

static TRANSPORT: LazyLock<Result<Transport, String>> = LazyLock::new(|| {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("hub").enable_all().build();
    let http = reqwest::Client::builder()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_LIMIT)
        // Downloads that run together are faster on connections of their own.
        .http1_only()
        .user_agent(concat!("trackyard/", env!("CARGO_PKG_VERSION")))
        .build();
    Ok(Transport {
        runtime: runtime.map_err(|cause| cause.to_string())?,
        http: http.map_err(|cause| root_cause(&cause))?,
    })
});

/// Returns an error's root cause. reqwest's own text has the URL, whose signature must stay out of
/// logs.
fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| "the request failed".into(), ToString::to_string)
}

impl Transport {
    fn get() -> Result<&'static Self, Failure> {
        TRANSPORT.as_ref().map_err(|cause| Failure::Permanent(cause.clone()))
    }

    fn with_timeout<T, F: Future<Output = reqwest::Result<T>>>(
        &self,
        limit: Duration,
        url: &Url,
        step: impl FnOnce() -> F,
    ) -> Result<T, Failure> {
        let cause = match self.runtime.block_on(async { tokio::time::timeout(limit, step()).await })
        {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(cause)) => root_cause(&cause),
            Err(_) => format!("no data for {limit:?}"),
        };
        Err(Failure::Transient(format!("{}: {cause}", url.origin().ascii_serialization())))
    }
}

/// What the hub says of one file.
pub(super) struct Link {
    pub commit: String,
    /// The file's digest, and its name among the cache's blobs.
    pub etag: String,
    pub size: Option<u64>,
    url: Url,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn commit(headers: &HeaderMap) -> Option<String> {
    text(headers, "x-repo-commit").filter(|commit| is_hex(commit)).map(Into::into)
}

fn location(reply: &Response) -> Option<Url> {
    let target = text(reply.headers(), "location").filter(|_| reply.status().is_redirection())?;
    reply.url().join(target).ok()
}

/// Returns how long to wait after a 429. The `RateLimit` header reads `"resolvers";r=0;t=55`, which
/// gives the requests that are left and the seconds until there are more.
fn limit_wait(headers: &HeaderMap) -> Duration {
    let spent = text(headers, "ratelimit").unwrap_or_default().split(',').filter_map(|limit| {
        let field = |key| limit.split(';').find_map(|it| it.trim().strip_prefix(key)?.parse().ok());
        field("t=").filter(|_| field("r=") == Some(0_u64))
    });
    let seconds = spent.max().or_else(|| text(headers, "retry-after")?.parse().ok());
    // The hub rounds its seconds down.
    Duration::from_secs(seconds.unwrap_or(USUAL_WAIT_SECONDS).min(WINDOW_SECONDS) + 1)
}

fn refusal(reply: &Response) -> Failure {
    let (status, headers) = (reply.status(), reply.headers());
    let said = text(headers, "x-error-message").map(|it| format!(": {it}")).unwrap_or_default();
    let cause = format!("{} answers {status}{said}", reply.url().origin().ascii_serialization());
    let advised = |advice: &str| Failure::Permanent(format!("{advice} ({cause})"));
    match (status.as_u16(), text(headers, "x-error-code")) {
        (_, Some("EntryNotFound")) => Failure::Missing { commit: commit(headers) },
        (_, Some("RevisionNotFound")) => Failure::NoRevision,
        (_, Some("GatedRepo")) => {
            advised("the repository is gated: ask for access on its page, and set HF_TOKEN")
        }
        (401, _) | (_, Some("RepoNotFound")) => {
            advised("the repository does not exist, or needs an HF_TOKEN that may read it")
        }
        (404, _) => Failure::Missing { commit: None },
        (429, _) => Failure::Limited(limit_wait(headers)),
        (408 | 500.., _) => Failure::Transient(cause),
        _ => Failure::Permanent(cause),
    }
}

impl Settings {
    /// Follows redirects until `is_last` holds for a reply, or one is not a redirect.
    fn request(
        &self,
        method: &Method,
        mut url: Url,
        range: Option<&str>,
        is_last: fn(&HeaderMap) -> bool,
    ) -> Result<Response, Failure> {
        if self.is_offline {
            return Err(Failure::Permanent("HF_HUB_OFFLINE is set".into()));
        }
        let limit = if method == Method::HEAD { self.resolve_limit } else { self.silence_limit };
        let transport = Transport::get()?;
        for _ in 0..MOST_REDIRECTS {
            let request = transport.http.request(method.clone(), url.clone());
            let mut request = request.header(ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(RANGE, range);
            }
            if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            let reply = transport.with_timeout(limit, &url, || request.send())?;
            match location(&reply).filter(|_| !is_last(reply.headers())) {
                Some(next) => url = next,
                None => return Ok(reply),
            }
        }
        Err(Failure::Permanent("the hub redirects without end".into()))
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    pub fn resolve(&self, id: &str, revision: &str, name: &str) -> Result<Link, Failure> {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(id.split('/')).extend(["resolve", revision]);
            path.extend(name.split('/'));
        }
        // A renamed repository redirects too, but does not describe the file yet.
        let reply =
            self.request(&Method::HEAD, url, None, |it| it.contains_key("x-linked-etag"))?;
        let (headers, target) = (reply.headers(), location(&reply));
        if target.is_none() && !reply.status().is_success() {
            return Err(refusal(&reply));
        }
        let etag = text(headers, "x-linked-etag").or(text(headers, "etag"));
        let etag = etag.map(|it| it.trim_start_matches("W/").trim_matches('"')).filter(|etag| {
            !etag.is_empty() && etag.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
        });
        let own_size = text(headers, CONTENT_LENGTH.as_str()).filter(|_| target.is_none());
        let lacks = |header| Failure::Permanent(format!("the hub's answer has no valid {header}"));
        Ok(Link {
            commit: commit(headers).ok_or_else(|| lacks("X-Repo-Commit"))?,
            etag: etag.ok_or_else(|| lacks("ETag"))?.into(),
            size: text(headers, "x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
            url: target.unwrap_or_else(|| reply.url().clone()),
        })
    }

    /// Returns the hub's description of a repository at a revision, which is JSON.
    pub fn describe(&self, id: &str, revision: &str) -> Result<Vec<u8>, Failure> {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "models"]).extend(id.split('/'));
            path.extend(["revision", revision]);
        }
        let mut reply = self.request(&Method::GET, url, None, |_| false)?;
        if !reply.status().is_success() {
            return Err(refusal(&reply));
        }
        let (transport, url, mut body) = (Transport::get()?, reply.url().clone(), Vec::new());
        while let Some(chunk) =
            transport.with_timeout(self.silence_limit, &url, || reply.chunk())?
        {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_DESCRIPTION_BYTES {
                return Err(Failure::Permanent("the hub's list of files is too long".into()));
            }
        }
        Ok(body)
    }

    /// Gives `sink` the bytes of `wanted`. The range's start advances with them, so that a later
    /// call resumes.
    pub fn read(
        &self,
        link: &Link,
        wanted: &mut Range<u64>,
        sink: &mut dyn FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<(), Failure> {
        let is_rest = wanted.end == link.size.unwrap_or(UNKNOWN_END);
        let last = if is_rest { String::new() } else { (wanted.end - 1).to_string() };
        let range = format!("bytes={}-{last}", wanted.start);
        let range = Some(&range[..]).filter(|_| wanted.start > 0 || !is_rest);
        let mut reply = self.request(&Method::GET, link.url.clone(), range, |_| false)?;
        let sent_range = text(reply.headers(), "content-range").unwrap_or_default();
        let mut unwanted = match reply.status() {
            StatusCode::PARTIAL_CONTENT
                if sent_range.starts_with(&format!("bytes {}-", wanted.start)) =>
            {
                0
            }
            // A mirror that knows no ranges can still finish a download.
            StatusCode::OK if is_rest => wanted.start,
            StatusCode::RANGE_NOT_SATISFIABLE if wanted.end == UNKNOWN_END => return Ok(()),
            status if status.is_success() => {
                let length = wanted.end - wanted.start;
                let cause = format!("the hub did not answer with the {length} bytes of a range");
                return Err(Failure::Permanent(cause));
            }
            // Storage services refuse a signature that has expired with various statuses.
            status @ (StatusCode::BAD_REQUEST
            | StatusCode::UNAUTHORIZED
            | StatusCode::FORBIDDEN
            | StatusCode::NOT_FOUND
            | StatusCode::GONE) => {
                return Err(Failure::Expired(format!("the file's link answers {status}")));
            }
            _ => return Err(refusal(&reply)),
        };
        let (transport, url) = (Transport::get()?, reply.url().clone());
        while let Some(chunk) =
            transport.with_timeout(self.silence_limit, &url, || reply.chunk())?
        {
            progress::advance(chunk.len() as u64);
            let skipped = unwanted.min(chunk.len() as u64);
            let new = &chunk[skipped as usize..];
            if new.len() as u64 > wanted.end - wanted.start {
                return Err(Failure::Permanent("the hub sent more than was asked for".into()));
            }
            sink(new)?;
            unwanted -= skipped;
            wanted.start += new.len() as u64;
        }
        match wanted.is_empty() || wanted.end == UNKNOWN_END {
            true => Ok(()),
            false => Err(Failure::Transient("the hub's answer ended early".into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says_within_one_window() {
        for (headers, seconds) in [
            (&[("ratelimit", r#""resolvers";r=0;t=55"#), ("retry-after", "7")][..], 56),
            (&[("ratelimit", r#""api"; r=9; t=200, "resolvers"; r=0; t=3"#)], 4),
            (&[("ratelimit", r#""resolvers";r=9;t=55"#), ("retry-after", "7")], 8),
            (&[("retry-after", "18446744073709551615")], 301),
            (&[("ratelimit", "r=0;t=soon")], 11),
        ] {
            let headers = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
            assert_eq!(limit_wait(&headers.collect()).as_secs(), seconds);
        }
    }
}
