//! Redis and Valkey, shared by any number of replicas. Each call is one script, which is atomic.
//!
//! | Key | Holds |
//! |---|---|
//! | `PREFIX:key:ID` | A row. Redis expires it once it is finished |
//! | `PREFIX:all` | Every id, in order, for listing |
//! | `PREFIX:unfinished` | The ids of unfinished rows, in order |
//! | `PREFIX:expiring` | Runs of ids, scored by when they can leave `all` |

mod session;
pub(crate) mod value;

use std::{collections::BTreeMap, convert::identity, sync::LazyLock};

use async_trait::async_trait;
use redis::{FromRedisValue, Script, ScriptInvocation};

use self::session::{Session, Target};
use super::{
    Loaded, Options, Page, Result, Risks, SMALL_RESPONSE_BYTES, SWEEP_GRACE, Scan, Store,
    Unfinished, Write, connections::Connections, location, row,
};
use crate::domain::{Key, KeyHash, Record, State, Time};

/// Redis runs one script at a time. A second writer has its batch ready for when the first ends.
const WRITERS: usize = 2;

/// A script holds up every other call, so it reads at most this many rows.
const STRIDE: usize = 500;

const URL_PARAMETERS: [&str; 4] = ["prefix", "sslrootcert", "sslcert", "sslkey"];

static WRITE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("write.lua")));
static LOAD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("load.lua")));
static WALK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("walk.lua")));
static SWEEP: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("sweep.lua")));

/// A script, because the server refuses one that may write whenever it can't save or replicate.
static NOW: LazyLock<Script> =
    LazyLock::new(|| Script::new("#!lua flags=allow-oom\nreturn redis.call('TIME')"));

pub struct Redis {
    /// One for each writer, the clock and the waiters' poll, made as they are needed.
    calls: Connections<Session>,
    /// Listing and sweeping can't take a connection from a call.
    chores: Connections<Session>,
    row_prefix: String,
    all: String,
    unfinished: String,
    expiring: String,
}

impl Redis {
    pub fn open(url: &str, options: Options) -> Result<Self> {
        let url = location::parse(url, &URL_PARAMETERS)?;
        let target = Target::new(&url, options)?;
        let prefix = session::parameter(&url, "prefix").unwrap_or_else(|| "onceward".to_owned());
        Ok(Self {
            calls: Connections::new(target.clone(), 128, identity),
            chores: Connections::new(target, 3, identity),
            row_prefix: format!("{prefix}:key:"),
            all: format!("{prefix}:all"),
            unfinished: format!("{prefix}:unfinished"),
            expiring: format!("{prefix}:expiring"),
        })
    }

    fn row_key(&self, hash: KeyHash) -> Vec<u8> {
        let mut id = [0; 32];
        hex::encode_to_slice(hash.0, &mut id).expect("a byte takes two digits");
        [self.row_prefix.as_bytes(), &id].concat()
    }

    /// One stride of an index.
    async fn walk(&self, index: &str, after: Option<KeyHash>) -> Result<Page> {
        let start = after.map_or_else(|| "-".to_owned(), |id| format!("({}", hex::encode(id.0)));
        let mut script = WALK.key(index);
        script.arg(&self.row_prefix).arg(start).arg(STRIDE);
        let found: Vec<(String, Vec<u8>)> = invoke(&self.chores, &script).await?;
        let (mut rows, mut last) = (Vec::new(), None);
        for (id, front) in &found {
            let hash = KeyHash(hex::FromHex::from_hex(id).map_err(|_| row::corrupt())?);
            if !front.is_empty() {
                rows.push(value::decode(hash, front, &[])?);
            }
            last = Some(hash);
        }
        Ok(Page {
            rows,
            resume_after: last.filter(|_| found.len() == STRIDE),
        })
    }
}

async fn invoke<T: FromRedisValue + Send>(
    connections: &Connections<Session>,
    script: &ScriptInvocation<'_>,
) -> Result<T> {
    let reply = connections.run(|session, _| {
        Box::pin(async move { Ok(script.invoke_async(session.checked().await?).await?) })
    });
    reply.await
}

/// In milliseconds, but rounded up to a second, so that a batch shares one entry in `expiring`.
fn native_expiry(record: &Record) -> Option<i64> {
    let seconds = (record.due_at + SWEEP_GRACE).0 / 1_000_000 + 1;
    (!record.state.is_unfinished()).then_some(seconds * 1000)
}

fn selects(scan: &Scan, key: &Key, record: &Record) -> bool {
    key.namespace == scan.namespace
        && (scan.tenant.as_ref()).is_none_or(|tenant| *tenant == key.tenant)
        && (scan.operation.as_ref()).is_none_or(|operation| *operation == key.operation)
        && (scan.state).is_none_or(|state| state.is_unfinished() || state == record.state)
}

#[async_trait]
impl Store for Redis {
    fn writers(&self) -> usize {
        WRITERS
    }

    /// There is no schema to migrate.
    async fn prepare(&self, _migrate: bool) -> Result<Risks> {
        let accepted = self.chores.run(|session, _| Box::pin(session.check()));
        Ok(Risks {
            crash: accepted.await?,
            failover: Some("Redis replicates asynchronously"),
        })
    }

    async fn now(&self) -> Result<Time> {
        let (seconds, micros): (i64, i64) = invoke(&self.calls, &NOW.prepare_invoke()).await?;
        Ok(Time(seconds * 1_000_000 + micros))
    }

    async fn load(&self, keys: &[KeyHash], budget_bytes: usize) -> Result<Vec<(KeyHash, Loaded)>> {
        let mut script = LOAD.arg(SMALL_RESPONSE_BYTES);
        script.arg(budget_bytes);
        for &hash in keys {
            script.key(self.row_key(hash));
        }
        let values: Vec<Vec<u8>> = invoke(&self.calls, &script).await?;
        let rows = keys.iter().zip(values).filter(|(_, v)| !v.is_empty());
        rows.map(|(&hash, value)| Ok((hash, value::decode_loaded(hash, &value)?)))
            .collect()
    }

    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        let mut script = WRITE.arg(deadline.0);
        script.key(&[&self.all, &self.unfinished, &self.expiring]);
        for write in writes {
            script.key(self.row_key(write.key.hash));
            match write.expected_version {
                Some(version) => script.arg(&version.to_be_bytes()[..]),
                None => script.arg(""),
            };
            script.arg(value::encode(write.key, write.record));
            match native_expiry(write.record) {
                Some(millis) => script.arg(millis),
                None => script.arg(""),
            };
        }
        let missed: Vec<usize> = invoke(&self.calls, &script).await?;
        Ok(missed.into_iter().map(|at| writes[at].key.hash).collect())
    }

    async fn scan(&self, scan: &Scan) -> Result<Page> {
        let index = if scan.state.is_some_and(State::is_unfinished) {
            &self.unfinished
        } else {
            &self.all
        };
        let mut page = self.walk(index, scan.after).await?;
        page.rows.retain(|(key, record)| selects(scan, key, record));
        if page.rows.len() > scan.limit {
            page.rows.truncate(scan.limit);
            page.resume_after = page.rows.last().map(|(key, _)| key.hash);
        }
        Ok(page)
    }

    async fn count_unfinished(&self, now: Time) -> Result<Vec<Unfinished>> {
        let mut counts = BTreeMap::new();
        let mut after = None;
        loop {
            let page = self.walk(&self.unfinished, after).await?;
            for (key, record) in page.rows {
                let count = counts.entry(key.namespace.clone()).or_insert(Unfinished {
                    namespace: key.namespace,
                    total: 0,
                    due: 0,
                    earliest_due_at: record.due_at,
                });
                count.total += 1;
                count.due += u64::from(record.due_at <= now);
                count.earliest_due_at = count.earliest_due_at.min(record.due_at);
            }
            after = page.resume_after;
            if after.is_none() {
                return Ok(counts.into_values().collect());
            }
        }
    }

    /// Each row already expires after the same grace that `before` allows for.
    async fn sweep(&self, _before: Time, limit: usize) -> Result<usize> {
        let mut script = SWEEP.key(&[&self.all, &self.expiring]);
        script.arg(&self.row_prefix).arg(limit);
        invoke(&self.chores, &script).await
    }

    async fn close(&self) {
        tokio::join!(self.calls.close(), self.chores.close());
    }
}
