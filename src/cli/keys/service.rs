//! Calls to the server, with deadlines and resends.

use std::time::Duration;

use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};
use tonic::{Code, Response, Status};

use crate::{
    cli::connect::Connection,
    client::{CallError, Client},
    domain::parse_namespace,
    proto::{KeyId, KeyRecord, LookupRequest},
};

/// Longer than the server waits for its store, so that its own answer comes first.
pub const PATIENCE: Duration = Duration::from_secs(15);

pub struct Service {
    pub client: Client,
    pub namespace: String,
}

impl Service {
    pub fn new(connection: &Connection) -> Result<Self> {
        let namespace = connection.namespace.clone().unwrap_or_default();
        Ok(Self {
            namespace: parse_namespace("--namespace", namespace)?,
            client: connection
                .builder()?
                .share(false)
                .timeout(PATIENCE)
                .build()?,
        })
    }

    pub async fn lookup(&self, id: &KeyId) -> Result<Option<KeyRecord>> {
        let lookup = || {
            self.client.lookup(LookupRequest {
                id: Some(id.clone()),
            })
        };
        Ok(resending(lookup).await?.record)
    }
}

/// Makes a call that is safe to repeat, and repeats it a few times while that may help.
pub async fn resending<T, F: Future<Output = Result<T, CallError>>>(
    call: impl FnMut() -> F,
) -> Result<T> {
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_times(3);
    let answer = call.retry(pauses).when(CallError::is_transient).await;
    answer.map_err(explain)
}

pub fn explain(error: CallError) -> anyhow::Error {
    if error.reason.is_empty() {
        anyhow::Error::new(error).context("no answer from the server (see --url or ONCEWARD_URL)")
    } else if error.code == Code::Unauthenticated {
        anyhow::Error::new(error).context("set a valid token in ONCEWARD_TOKEN")
    } else {
        error.into()
    }
}

/// Awaits a call to `AdminService`, which has no deadline of its own.
pub async fn within<T>(
    patience: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, CallError> {
    let late = |_| Status::deadline_exceeded(format!("gave up after {patience:?}"));
    let answer = tokio::time::timeout(patience, call).await.map_err(late)?;
    Ok(answer?.into_inner())
}
