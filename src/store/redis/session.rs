//! A connection that keeps checking that its server is a primary that forgets nothing.

use std::{collections::HashMap, error::Error, sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ErrorKind, InfoDict, IntoConnectionInfo,
    RedisError, TlsCertificates, aio::MultiplexedConnection, io::tcp::TcpSettings,
};
use tokio::time::Instant;
use url::Url;

use crate::store::{
    Options, Result, StoreError,
    connections::{Connection, is_tls_failure},
    location,
};

/// Settings can change while a connection is open.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Each setting, the value that it needs, and what is wrong otherwise.
const SAFE_SETTINGS: [(&str, &str, &str); 4] = [
    ("appendonly", "yes", "appendonly is not yes"),
    ("appendfsync", "always", "appendfsync is not always"),
    (
        "no-appendfsync-on-rewrite",
        "no",
        "no-appendfsync-on-rewrite is not no",
    ),
    (
        "maxmemory-policy",
        "noeviction",
        "maxmemory-policy is not noeviction",
    ),
];

#[derive(Clone)]
pub struct Target {
    client: Client,
    allow_unsafe: bool,
}

pub fn parameter(url: &Url, name: &str) -> Option<String> {
    let found = url.query_pairs().find(|(listed, _)| listed == name);
    found.map(|(_, value)| value.into_owned())
}

impl Target {
    pub fn new(url: &Url, options: Options) -> Result<Self> {
        let read = |name| {
            let content = parameter(url, name).map(std::fs::read).transpose();
            content.map_err(|error| location::invalid(format!("cannot read {name}: {error}")))
        };
        let client_tls = match (read("sslcert")?, read("sslkey")?) {
            (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig {
                client_cert,
                client_key,
            }),
            (None, None) => None,
            _ => return Err(location::invalid("sslcert and sslkey need each other")),
        };
        let info = url.as_str().into_connection_info();
        let info = (info.map_err(location::invalid)?)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match (client_tls, read("sslrootcert")?) {
            (None, None) => Client::open(info),
            (client_tls, root_cert) => {
                let certificates = TlsCertificates {
                    client_tls,
                    root_cert,
                };
                Client::build_with_tls(info, certificates)
            }
        };
        Ok(Self {
            client: client.map_err(location::invalid)?,
            allow_unsafe: options.allow_unsafe_redis,
        })
    }
}

pub struct Session {
    connection: MultiplexedConnection,
    allow_unsafe: bool,
    checked: Option<Instant>,
}

impl Connection for Session {
    type Options = Target;
    type Error = StoreError;

    async fn open(target: &Target) -> Result<Self> {
        // The pool has the one timeout.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let connecting = (target.client).get_multiplexed_async_connection_with_config(&config);
        Ok(Self {
            connection: connecting.await?,
            allow_unsafe: target.allow_unsafe,
            checked: None,
        })
    }
}

impl Session {
    /// The only way to the server.
    pub async fn checked(&mut self) -> Result<&mut MultiplexedConnection> {
        if self.checked.is_none_or(|at| at.elapsed() > CHECK_INTERVAL) {
            self.check().await?;
        }
        Ok(&mut self.connection)
    }

    /// Returns the risk that the operator has accepted, if there is one.
    pub async fn check(&mut self) -> Result<Option<&'static str>> {
        self.check_role().await?;
        let risks = self.risks().await?;
        if !risks.is_empty() && !self.allow_unsafe {
            return Err(StoreError::Misconfigured(format!(
                "this Redis may lose keys, and work would then run twice: {}. Change that, or \
                 accept it with --allow-unsafe-redis",
                risks.join("; ")
            )));
        }
        self.checked = Some(Instant::now());
        Ok(risks.first().copied())
    }

    async fn check_role(&mut self) -> Result<()> {
        let info: InfoDict = (redis::cmd("INFO").query_async(&mut self.connection)).await?;
        let field = |name| info.get::<String>(name).unwrap_or_default();
        let major = field("redis_version").split('.').next().map(str::parse);
        if !matches!(major, Some(Ok(7_u32..)))
            || field("cluster_enabled") == "1"
            || field("role").is_empty()
        {
            return Err(StoreError::Misconfigured(
                "it must be Redis 7 or later, or Valkey, and neither a cluster nor a sentinel"
                    .to_owned(),
            ));
        }
        if field("role") != "master" {
            return Err(StoreError::Unavailable(
                "the database is a read-only replica".to_owned(),
            ));
        }
        Ok(())
    }

    async fn risks(&mut self) -> Result<Vec<&'static str>> {
        let mut query = redis::cmd("CONFIG");
        query.arg("GET").arg(&SAFE_SETTINGS.map(|(name, ..)| name));
        let settings: HashMap<String, String> = match query.query_async(&mut self.connection).await
        {
            Ok(settings) => settings,
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => {
                return Ok(vec![
                    "CONFIG GET is refused, so appendfsync and maxmemory-policy are unknown",
                ]);
            }
            Err(error) => return Err(error.into()),
        };
        let wrong = (SAFE_SETTINGS.into_iter())
            .filter(|&(name, safe, _)| settings.get(name).is_none_or(|value| value != safe));
        Ok(wrong.map(|(.., risk)| risk).collect())
    }
}

/// Never `Contended` or `BadRow`: a script that fails keeps what it has written.
impl From<RedisError> for StoreError {
    fn from(error: RedisError) -> Self {
        let cause = error
            .source()
            .and_then(<dyn Error>::downcast_ref::<Arc<dyn Error + Send + Sync>>);
        let io = cause.and_then(|cause| cause.downcast_ref());
        let lasts = io.is_some_and(is_tls_failure)
            || matches!(
                error.code(),
                Some("NOAUTH" | "NOPERM" | "WRONGPASS" | "DENIED")
            )
            || matches!(
                error.kind(),
                ErrorKind::AuthenticationFailed | ErrorKind::InvalidClientConfig
            );
        // This complaint goes on to quote the command's arguments, which may hold the password.
        let message = error.to_string();
        let message = message
            .split(", with args")
            .next()
            .unwrap_or_default()
            .to_owned();
        if lasts {
            Self::Misconfigured(message)
        } else {
            Self::Unavailable(message)
        }
    }
}
