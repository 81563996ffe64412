//! `forget`.

use std::time::Duration;

use anyhow::Result;

use super::{
    Exit,
    flags::{Common, Scope},
    inspect::no_such_key,
    output::{key_count, note, print_json, print_line},
    service::{Service, explain, within},
};
use crate::proto::ForgetRequest;

/// Forgetting a tenant walks the whole table, and the server allows that an hour.
const PATIENCE: Duration = Duration::from_mins(61);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["key", "all"]).required(true))]
pub struct Arguments {
    /// Remove this key
    #[arg(long, requires = "operation")]
    key: Option<String>,

    /// Remove every key of the --tenant
    #[arg(long, requires = "tenant", conflicts_with = "operation")]
    all: bool,

    #[command(flatten)]
    scope: Scope,

    /// Also remove keys that are running or in doubt
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    common: Common,
}

pub async fn run(arguments: Arguments) -> Result<Exit> {
    let service = Service::new(&arguments.common.connection)?;
    let mut request = ForgetRequest {
        force: arguments.force,
        ..ForgetRequest::default()
    };
    if let Some(key) = arguments.key {
        request.id = Some(arguments.scope.id(key, &service));
    } else {
        request.namespace = service.namespace.clone();
        request.tenant = arguments.scope.tenant.unwrap_or_default();
    }
    let id = request.id.clone();
    // Never resent: the request may have run again by then, and its new result must stay.
    let answer = within(PATIENCE, service.client.admin().forget(request)).await;
    let answer = answer.map_err(explain)?;
    if arguments.common.json {
        print_json("ForgetResponse", &answer)?;
    } else {
        print_line(format!("forgot {}", key_count(answer.forgotten_count)))?;
    }
    if answer.unfinished_count > 0 {
        let kept = key_count(answer.unfinished_count);
        note(format!(
            "kept {kept} running or in doubt; --force removes those too"
        ));
    }
    Ok(match id {
        Some(id) if answer.forgotten_count == 0 => no_such_key(&id),
        _ => Exit::after_skipping(answer.unfinished_count),
    })
}
