//! The flags of every command that calls a server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::client::{Builder, Client};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server: host:port, http://host:port or https://host:port
    #[arg(long, env = "ONCEWARD_URL", default_value = "http://127.0.0.1:50051")]
    pub url: String,

    /// The bearer token. Prefer the variable, because other users can see arguments
    #[arg(long, env = "ONCEWARD_TOKEN", hide_env_values = true)]
    token: Option<String>,

    /// The namespace of the keys [default: default]
    #[arg(long, env = "ONCEWARD_NAMESPACE")]
    pub namespace: Option<String>,

    /// Trust these PEM certificates instead of the system's
    #[arg(long, env = "ONCEWARD_CA", value_name = "FILE")]
    ca: Option<PathBuf>,

    /// A PEM certificate for mutual TLS
    #[arg(
        long,
        env = "ONCEWARD_CLIENT_CERT",
        value_name = "FILE",
        requires = "client_key"
    )]
    client_cert: Option<PathBuf>,

    /// That certificate's PEM private key
    #[arg(
        long,
        env = "ONCEWARD_CLIENT_KEY",
        value_name = "FILE",
        requires = "client_cert"
    )]
    client_key: Option<PathBuf>,
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Connection {
    /// The same settings for another server.
    pub fn at(&self, url: String) -> Self {
        Self {
            url,
            ..self.clone()
        }
    }

    pub fn builder(&self) -> Result<Builder> {
        let mut builder = Client::builder(&self.url);
        if let Some(token) = &self.token {
            builder = builder.token(token);
        }
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(namespace);
        }
        if let Some(ca) = &self.ca {
            builder = builder.ca(read(ca)?);
        }
        if let (Some(certificate), Some(key)) = (&self.client_cert, &self.client_key) {
            builder = builder.identity(read(certificate)?, read(key)?);
        }
        Ok(builder)
    }
}
