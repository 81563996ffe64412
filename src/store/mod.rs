//! Stores load rows, and write them if they are unchanged. They never decide anything.

// A build with only some engines leaves some of what they share unused.
#![cfg_attr(
    not(all(feature = "sqlite", feature = "postgres", feature = "mysql")),
    allow(unused)
)]

mod connections;
mod location;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub mod row;
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::domain::{Key, KeyHash, Record, State, Time};

/// A write must reach the database within this long of being decided.
pub const WRITE_WINDOW: Duration = Duration::from_secs(3);

/// An expired row stays until no write that was decided before its own can still arrive.
pub const SWEEP_GRACE: Duration = Duration::from_secs(5);

/// A response up to this size is loaded whatever the budget.
pub const SMALL_RESPONSE_BYTES: usize = 2 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// May pass. A write may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing was written, and trying again at once is likely to work.
    #[error("{0}")]
    Contended(String),
    /// Nothing was written, because of one of the rows.
    #[error("{0}")]
    BadRow(String),
    /// Lasts until somebody changes the set-up.
    #[error("{0}")]
    Misconfigured(String),
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

pub struct Write<'a> {
    pub key: &'a Key,
    /// `None` expects no row. An update never revives a row that is gone.
    pub expected_version: Option<i64>,
    pub record: &'a Record,
}

#[allow(clippy::large_enum_variant, reason = "nearly every row is whole")]
pub enum Loaded {
    Whole(Record),
    /// Too large for what was left of the budget.
    Deferred {
        version: i64,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Scan {
    pub namespace: String,
    pub tenant: Option<String>,
    pub operation: Option<String>,
    /// Running and in doubt each select all unfinished rows, without reading any others.
    pub state: Option<State>,
    pub after: Option<KeyHash>,
    pub limit: usize,
}

pub struct Page {
    /// In hash order, and without responses.
    pub rows: Vec<(Key, Record)>,
    /// Where to go on. A store may stop early, even with no rows, to keep one call short.
    pub resume_after: Option<KeyHash>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub namespace: String,
    pub total: u64,
    /// Those whose `due_at` has come.
    pub due: u64,
    pub earliest_due_at: Time,
}

/// For each event, why it could lose acknowledged writes. `None` if it can't.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Risks {
    pub crash: Option<&'static str>,
    pub failover: Option<&'static str>,
}

/// Every method gives up by itself when the database is silent.
#[async_trait]
pub trait Store: Send + Sync {
    /// How many concurrent writes suit the engine.
    fn writers(&self) -> usize;

    /// Checks that the schema is current, and with `migrate` makes it so.
    async fn prepare(&self, migrate: bool) -> Result<Risks>;

    /// The database's time. Fails where the database takes no writes.
    async fn now(&self) -> Result<Time>;

    /// The rows that exist. Responses that aren't small add up to at most `budget_bytes`.
    async fn load(&self, keys: &[KeyHash], budget_bytes: usize) -> Result<Vec<(KeyHash, Loaded)>>;

    /// Durably writes each row that is as expected, and returns the keys of the others. The keys
    /// are distinct and sorted. The database refuses all of it after `deadline`.
    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>>;

    async fn scan(&self, scan: &Scan) -> Result<Page>;

    async fn count_unfinished(&self, now: Time) -> Result<Vec<Unfinished>>;

    /// Deletes up to `limit` rows that are not unfinished and were due before `before`.
    async fn sweep(&self, before: Time, limit: usize) -> Result<usize>;

    async fn close(&self);
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Use a Redis that may evict keys or forget acknowledged writes.
    pub allow_unsafe_redis: bool,
}

/// [`open_with`] the safe defaults.
pub fn open(url: &str) -> Result<Arc<dyn Store>> {
    open_with(url, Options::default())
}

/// Picks the engine by the URL's scheme. It doesn't connect yet, and no error quotes the URL.
pub fn open_with(url: &str, options: Options) -> Result<Arc<dyn Store>> {
    let url = url.trim();
    let (scheme, rest) = url.split_once(':').unwrap_or_default();
    let engine = match scheme.to_ascii_lowercase().as_str() {
        "sqlite" => "sqlite",
        "postgres" | "postgresql" => "postgres",
        "mysql" | "mariadb" => "mysql",
        "redis" | "rediss" | "valkey" | "valkeys" => "redis",
        _ => {
            return Err(StoreError::Misconfigured(
                "the database URL must start with sqlite://, postgres://, mysql://, redis:// or rediss://".to_owned(),
            ));
        }
    };
    match engine {
        #[cfg(feature = "sqlite")]
        "sqlite" => Ok(Arc::new(sqlite::Sqlite::open(rest)?)),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(Arc::new(postgres::Postgres::open(url)?)),
        #[cfg(feature = "mysql")]
        "mysql" => Ok(Arc::new(mysql::MySql::open(url)?)),
        #[cfg(feature = "redis")]
        "redis" => Ok(Arc::new(redis::Redis::open(url, options)?)),
        _ => Err(StoreError::Misconfigured(format!(
            "this onceward was built without the Cargo feature `{engine}`"
        ))),
    }
}
