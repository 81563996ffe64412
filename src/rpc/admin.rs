//! `AdminService`. The gateway has checked the role; namespaces are checked here.

use std::{sync::Arc, time::Duration};

use prost::Message;
use uuid::Uuid;

use super::{caller::Caller, replies, requests};
use crate::{
    coordinator::{Coordinator, Forgotten, Listing},
    domain::{Answer, Key, KeyHash, Refusal, Time, check_name, parse_namespace},
    proto::{self, MAX_MESSAGE_BYTES},
    store::Scan,
    telemetry::{Telemetry, logs::AUDIT},
};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;

/// Forgetting a tenant walks the whole table.
const FORGET_PATIENCE: Duration = Duration::from_hours(1);

pub struct Admin {
    coordinator: Arc<Coordinator>,
    telemetry: Arc<Telemetry>,
    replica_id: Uuid,
}

impl Admin {
    pub fn new(coordinator: Arc<Coordinator>, telemetry: Arc<Telemetry>) -> Self {
        Self {
            coordinator,
            telemetry,
            replica_id: Uuid::new_v4(),
        }
    }
}

/// Logs who did what when dropped, because a change can commit although its caller has gone.
struct Audit<'a> {
    caller: &'a Caller,
    action: &'static str,
    namespace: String,
    tenant: String,
    key: Option<Key>,
    force: bool,
    /// The state that Resolve was asked for.
    state: Option<&'static str>,
    forgotten: Forgotten,
    result: &'static str,
}

impl<'a> Audit<'a> {
    fn new(caller: &'a Caller, action: &'static str, target: &Target, force: bool) -> Self {
        let (namespace, tenant, key) = match target {
            Target::Key(key) => (&key.namespace, &key.tenant, Some(key.clone())),
            Target::Tenant { namespace, tenant } => (namespace, tenant, None),
        };
        Self {
            caller,
            action,
            namespace: namespace.clone(),
            tenant: tenant.clone(),
            key,
            force,
            state: None,
            forgotten: Forgotten::default(),
            result: "CANCELLED",
        }
    }

    fn close<T>(mut self, result: Result<T, Refusal>) -> Result<T, Refusal> {
        self.result = result
            .as_ref()
            .map_or_else(|refusal| refusal.reason.name(), |_| "OK");
        result
    }
}

impl Drop for Audit<'_> {
    fn drop(&mut self) {
        tracing::info!(
            target: AUDIT,
            by = self.caller.principal.name,
            namespace = self.namespace,
            tenant = self.tenant,
            operation = self.key.as_ref().map(|key| &key.operation),
            key = self.key.as_ref().map(|key| &key.key),
            force = self.force,
            state = self.state,
            forgotten = self.state.is_none().then_some(self.forgotten.count),
            result = self.result,
            trace_id = self.caller.trace.id(),
            "{}", self.action
        );
    }
}

enum Target {
    Key(Key),
    Tenant { namespace: String, tenant: String },
}

fn target(request: proto::ForgetRequest) -> Result<Target, Refusal> {
    match (request.id, request.namespace, request.tenant) {
        (id @ Some(_), namespace, tenant) if namespace.is_empty() && tenant.is_empty() => {
            requests::key(id).map(Target::Key)
        }
        (None, namespace, tenant) if !tenant.is_empty() => {
            check_name("tenant", &tenant)?;
            let namespace = parse_namespace("namespace", namespace)?;
            Ok(Target::Tenant { namespace, tenant })
        }
        _ => Err(Refusal::invalid(
            "set either id, or namespace and a non-empty tenant",
        )),
    }
}

fn listing(request: proto::ListKeysRequest) -> Result<Listing, Refusal> {
    let filter = |field, name: String| {
        check_name(field, &name).map(|()| Some(name).filter(|name| !name.is_empty()))
    };
    let time = |bound: Option<prost_types::Timestamp>, unset| {
        let micros = |t: prost_types::Timestamp| {
            t.seconds
                .saturating_mul(1_000_000)
                .saturating_add(i64::from(t.nanos / 1000))
        };
        Time(bound.map_or(unset, micros))
    };
    let limit = match usize::try_from(request.page_size) {
        Ok(0) => DEFAULT_PAGE_SIZE,
        Ok(size @ ..=MAX_PAGE_SIZE) => size,
        _ => {
            return Err(Refusal::invalid(
                "page_size must be from 1 to 500, or unset",
            ));
        }
    };
    let after =
        (!request.page_token.is_empty()).then(|| hex::FromHex::from_hex(&request.page_token));
    let after = after.transpose().map_err(|_| {
        Refusal::invalid("page_token must be the next_page_token of the page before")
    })?;
    Ok(Listing {
        scan: Scan {
            namespace: parse_namespace("namespace", request.namespace)?,
            tenant: filter("tenant", request.tenant)?,
            operation: filter("operation", request.operation)?,
            state: requests::state(request.state)?,
            after: after.map(KeyHash),
            limit,
        },
        created: time(request.created_after, i64::MIN)..time(request.created_before, i64::MAX),
    })
}

impl Admin {
    pub async fn list_keys(
        &self,
        caller: &Caller,
        request: proto::ListKeysRequest,
    ) -> Result<proto::ListKeysResponse, Refusal> {
        let listing = listing(request)?;
        caller.authorize(&listing.scan.namespace)?;
        let listed = self
            .coordinator
            .list(listing, &caller.context(Duration::ZERO))
            .await?;
        let mut resume_after = listed.resume_after;
        let (mut records, mut bytes) = (Vec::new(), 0);
        for (key, record, state) in listed.records {
            let hash = key.hash;
            let summary = replies::summary(key, &record, state);
            bytes += summary.encoded_len();
            records.push(summary);
            if bytes > MAX_MESSAGE_BYTES / 2 {
                resume_after = Some(hash);
                break;
            }
        }
        caller.make_room(bytes)?;
        Ok(proto::ListKeysResponse {
            records,
            next_page_token: resume_after
                .map(|hash| hex::encode(hash.0))
                .unwrap_or_default(),
        })
    }

    pub async fn resolve(
        &self,
        caller: &Caller,
        request: proto::ResolveRequest,
    ) -> Result<proto::ResolveResponse, Refusal> {
        let (force, state) = (request.force, requests::state(request.state)?);
        let (key, resolve) = requests::resolve(request)?;
        let mut audit = Audit::new(caller, "Resolve", &Target::Key(key.clone()), force);
        audit.state = state.map(|state| state.name());
        let outcome = async {
            caller.authorize(&key.namespace)?;
            self.coordinator
                .call(key.clone(), resolve, &caller.context(Duration::ZERO))
                .await
        };
        let record = match audit.close(outcome.await)? {
            Answer::Found { record, state } => Some(replies::summary(key, &record, state)),
            _ => replies::mismatch()?,
        };
        Ok(proto::ResolveResponse { record })
    }

    pub async fn forget(
        &self,
        caller: &Caller,
        request: proto::ForgetRequest,
    ) -> Result<proto::ForgetResponse, Refusal> {
        let force = request.force;
        let target = target(request)?;
        let context = caller.context(FORGET_PATIENCE);
        let mut audit = Audit::new(caller, "Forget", &target, force);
        let outcome = async {
            caller.authorize(&audit.namespace)?;
            let (coordinator, done) = (&self.coordinator, &mut audit.forgotten);
            match target {
                Target::Tenant { namespace, tenant } => {
                    coordinator
                        .forget_tenant(namespace, tenant, force, &context, done)
                        .await?;
                }
                Target::Key(key) => {
                    coordinator.forget(vec![key], force, &context, done).await?;
                    if done.unfinished > 0 {
                        return Err(Refusal::key_unfinished());
                    }
                }
            }
            Ok(*done)
        };
        let outcome = outcome.await;
        let forgotten = audit.close(outcome)?;
        Ok(proto::ForgetResponse {
            forgotten_count: forgotten.count,
            unfinished_count: forgotten.unfinished,
        })
    }

    pub async fn get_stats(
        &self,
        caller: &Caller,
        request: proto::GetStatsRequest,
    ) -> Result<proto::GetStatsResponse, Refusal> {
        let mut wanted = None;
        if !request.namespace.is_empty() {
            caller.authorize(wanted.insert(parse_namespace("namespace", request.namespace)?))?;
        }
        let deadline = caller.context(Duration::ZERO).deadline;
        let stats = tokio::time::timeout_at(deadline, self.coordinator.stats()).await;
        let mut stats = stats.map_err(|_| Refusal::store_unavailable())??;
        let is_wanted = |namespace: &str| {
            caller.principal.may_use(namespace) && wanted.as_ref().is_none_or(|w| w == namespace)
        };
        stats.retain(|stats| is_wanted(&stats.namespace));
        let namespaces = stats.into_iter().map(|stats| proto::NamespaceStats {
            namespace: stats.namespace,
            running_count: stats.running,
            in_doubt_count: stats.in_doubt,
            oldest_in_doubt_age: stats.oldest_in_doubt_age.and_then(replies::duration),
        });
        Ok(proto::GetStatsResponse {
            namespaces: namespaces.collect(),
            begin_counts: self.telemetry.metrics.begin_counts(is_wanted),
            replica_id: self.replica_id.to_string(),
        })
    }
}
