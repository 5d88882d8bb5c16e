//! The flags that say who may call the API, and how.

use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use trackyard_api::Origin;

#[derive(Args, Default)]
pub struct Access {
    /// The key that clients must send
    ///
    /// Its name in logs and metrics is "default". Health checks and metrics need no key.
    #[arg(long, env = "TRACKYARD_API_KEY", value_name = "KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// A file of keys, with a NAME and a KEY on each line
    ///
    /// The file is read again when it changes. Under overload, the names share the cluster fairly.
    #[arg(long, env = "TRACKYARD_API_KEYS", value_name = "FILE")]
    pub api_keys: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM
    ///
    /// The file and the key are read again when they change.
    #[arg(long, env = "TRACKYARD_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, env = "TRACKYARD_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    #[command(flatten)]
    pub pages: Pages,
}

#[derive(Args, Default)]
pub struct Pages {
    /// The origin of a web page that may call the API, such as https://chat.example
    ///
    /// Separate several with commas. * allows every page, and needs an API key.
    #[arg(long, env = "TRACKYARD_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    pub cors_origin: Vec<Origin>,
}
