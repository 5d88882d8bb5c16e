//! Downloads attachments from the hosts that the operator has listed.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, Url, redirect};
use trackyard_media::MAX_FILE_BYTES;
use trackyard_service::Charge;

use crate::buffer::Buffer;
use crate::error::ApiError;

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

/// The allowed hosts. Each has a port, unless it uses the scheme's default port.
#[derive(Clone, Default)]
struct Hosts(Arc<[(String, Option<u16>)]>);

impl Hosts {
    fn allow(&self, url: &Url) -> bool {
        let is_listed = |(host, port): &(String, Option<u16>)| {
            let has_port = *port == url.port() || *port == url.port_or_known_default();
            url.host_str() == Some(host) && has_port
        };
        ["http", "https"].contains(&url.scheme()) && self.0.iter().any(is_listed)
    }
}

/// Downloads the attachments that requests give as links. The default value refuses every link.
#[derive(Default)]
pub struct Fetcher(Option<(Hosts, Client)>);

fn host_and_port(text: &str) -> Result<(String, Option<u16>), String> {
    // A URL drops its scheme's default port, so only two schemes together show every port.
    let [plain, secure] = ["http", "https"].map(|it| Url::parse(&format!("{it}://{text}")).ok());
    let found = plain.zip(secure).filter(|_| !text.contains(['/', '@', '*', '?', '#']));
    let found = found.and_then(|(a, b)| Some((a.host_str()?.into(), a.port().or(b.port()))));
    found.ok_or_else(|| format!("{text:?} is no host, or host:port"))
}

impl Fetcher {
    pub fn new(hosts: &[String]) -> Result<Self, String> {
        if hosts.is_empty() {
            return Ok(Self(None));
        }
        let hosts = Hosts(hosts.iter().map(|it| host_and_port(it)).collect::<Result<_, _>>()?);
        let listed = hosts.clone();
        let policy = redirect::Policy::custom(move |attempt| {
            match listed.allow(attempt.url()) && attempt.previous().len() <= MAX_REDIRECTS {
                true => attempt.follow(),
                false => attempt.error("refused"),
            }
        });
        let client = Client::builder().timeout(TIME_LIMIT).redirect(policy).referer(false);
        let client = client.user_agent(concat!("trackyard/", env!("CARGO_PKG_VERSION"))).build();
        Ok(Self(Some((hosts, client.map_err(|cause| cause.to_string())?))))
    }

    /// Downloads `url`. The download stops soon after [`MAX_FILE_BYTES`].
    pub(super) async fn get(
        &self,
        url: Url,
        param: &str,
        charge: Charge,
    ) -> Result<Buffer, ApiError> {
        let invalid = |complaint: &str| ApiError::invalid(param, complaint);
        let Some((hosts, client)) = &self.0 else {
            return Err(invalid("is a link, and this server fetches none; send a data URL"));
        };
        if !hosts.allow(&url) {
            return Err(invalid("is a link to a host that this server does not fetch from"));
        }
        let failed = |cause: reqwest::Error| {
            let cause = match cause.status() {
                Some(status) => format!("its host answered with {status}"),
                None if cause.is_timeout() => format!("it took more than {TIME_LIMIT:?}"),
                None if cause.is_redirect() => {
                    format!(
                        "it redirects to a host that is not allowed, or over {MAX_REDIRECTS} times"
                    )
                }
                None => "the connection failed".into(),
            };
            invalid(&format!("could not be fetched: {cause}"))
        };
        let response = client.get(url).send().await.and_then(|it| it.error_for_status());
        let (mut response, mut file) = (response.map_err(failed)?, Buffer::new(charge));
        while file.bytes.len() <= MAX_FILE_BYTES
            && let Some(chunk) = response.chunk().await.map_err(failed)?
        {
            file.push(&chunk)?;
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_allowed_by_its_whole_name_and_port() {
        let hosts = ["A.example", "b.example:8080", "c.example:443", "[::1]:81"];
        let hosts = Hosts(hosts.map(|it| host_and_port(it).unwrap()).into());
        let allow = |url: &&str| hosts.allow(&url.parse().unwrap());
        let good = ["http://a.example/x", "https://a.example", "http://b.example:8080"];
        assert!(good.iter().chain(&["https://c.example", "http://[::1]:81"]).all(allow));
        let ports =
            ["http://a.example:81", "http://b.example", "http://c.example", "ftp://a.example"];
        let names = ["http://a.example.org", "http://x.a.example", "http://a.example@d.example"];
        assert!(!ports.iter().chain(&names).any(allow));
        assert!(["", "*.example", "http://a.example"].iter().all(|it| host_and_port(it).is_err()));
    }
}
