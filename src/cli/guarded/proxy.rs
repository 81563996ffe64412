//! `onceward proxy`.

use std::{io::Write, process::ExitCode};

use anyhow::Result;

use super::Holding;
use crate::{
    cli::{
        connect::Connection,
        serve::{Logging, shutdown_signal},
    },
    domain::parse_namespace,
    proxy::{Config, Proxy},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: Config,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    holding: Holding,

    #[command(flatten)]
    connection: Connection,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    arguments.logging.init();
    let shutdown = shutdown_signal()?;
    let namespace = arguments.connection.namespace.clone();
    parse_namespace("--namespace", namespace.unwrap_or_default())?;
    let client = arguments.connection.builder()?.build()?;
    let proxy = Proxy::bind(arguments.config).await?;
    let (address, metrics) = (proxy.address, proxy.metrics_address);
    let banner = format!("onceward is proxying on http://{address}, metrics on http://{metrics}");
    writeln!(std::io::stdout(), "{banner}").ok();
    proxy
        .run(client, arguments.holding.policy(), shutdown)
        .await;
    Ok(ExitCode::SUCCESS)
}
