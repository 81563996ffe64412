//! What the SQL engines share: migrations, and turning query results into the store's types.

use sqlx::{
    ConnectOptions,
    migrate::{MigrateError, Migrator},
};

use super::{
    Loaded, Page, Result, Scan, StoreError, Unfinished,
    connections::{Connection, is_tls_failure},
    row::{self, Columns},
};
use crate::domain::{Key, KeyHash, State, Time};
use uuid::Uuid;

/// A scan that isn't served by an index reads at most this many rows in one call.
pub const SCAN_STRIDE: i64 = 20_000;

/// Id, version, due time, state, details and response. The last two are null when deferred.
pub type LoadedRow = (Uuid, i64, i64, i16, Option<Vec<u8>>, Option<Vec<u8>>);

/// Id, version, due time, state, details, tenant, operation and key.
pub type ScannedRow = (Uuid, i64, i64, i16, Vec<u8>, String, String, String);

/// Namespace, total, due and the earliest due time.
pub type CountedRow = (String, i64, i64, i64);

pub const APPLIED: &str = "SELECT version FROM onceward_migrations WHERE success";

pub const COUNT_UNFINISHED: &str = "
    SELECT namespace, count(*), count(CASE WHEN due_at <= $1 THEN 1 END), min(due_at)
    FROM onceward_keys WHERE state <= 2
    GROUP BY namespace ORDER BY namespace";

/// The last id of the stride that starts at $1, unless the table ends first.
pub const STRIDE_END: &str =
    "SELECT id FROM onceward_keys WHERE id >= $1 ORDER BY id LIMIT 1 OFFSET $2";

/// Takes the first and last id, the namespace, tenant, operation and state, and a limit.
macro_rules! scan_query {
    ($rows:literal) => {
        concat!(
            "WITH candidates AS MATERIALIZED (
                SELECT id FROM onceward_keys
                WHERE ", $rows, " AND namespace = $3
                    AND ($4 IS NULL OR tenant = $4) AND ($5 IS NULL OR operation = $5)
                    AND ($6 IS NULL OR state = $6)
            )
            SELECT id, version, due_at, state, details, tenant, operation, key FROM onceward_keys
            WHERE id IN (SELECT id FROM candidates WHERE id BETWEEN $1 AND $2 ORDER BY id LIMIT $7)
            ORDER BY id"
        )
    };
}

/// A scan's query and its parameters $1 and $6.
pub struct ScanPlan {
    pub query: &'static str,
    pub first_id: Uuid,
    pub state: Option<i16>,
    pub by_stride: bool,
}

impl ScanPlan {
    pub fn of(scan: &Scan) -> Self {
        let by_stride = !scan.state.is_some_and(State::is_unfinished);
        let next = |after: KeyHash| u128::from_be_bytes(after.0).saturating_add(1);
        Self {
            // Materializing first keeps the planner from walking the whole table in id order.
            query: if by_stride {
                scan_query!("id BETWEEN $1 AND $2")
            } else {
                scan_query!("state <= 2")
            },
            first_id: Uuid::from_u128(scan.after.map_or(0, next)),
            state: scan.state.filter(|_| by_stride).map(row::state_code),
            by_stride,
        }
    }
}

/// Runs a scan, and gives the arguments of [`page`]. A macro, because a function that is generic
/// over sqlx drivers needs a bound for every column type.
macro_rules! scan {
    ($db:expr, $scan:expr) => {{
        let plan = sql::ScanPlan::of($scan);
        let mut stride_end = None;
        if plan.by_stride {
            let query = sqlx::query_scalar(sql::STRIDE_END).bind(plan.first_id);
            stride_end = query.bind(sql::SCAN_STRIDE).fetch_optional($db).await?;
        }
        let rows = sqlx::query_as(plan.query)
            .bind(plan.first_id)
            .bind(stride_end.unwrap_or(uuid::Uuid::max()))
            .bind(&$scan.namespace)
            .bind(&$scan.tenant)
            .bind(&$scan.operation)
            .bind(plan.state)
            .bind(sql::to_i64($scan.limit));
        (rows.fetch_all($db).await?, stride_end)
    }};
}
pub(super) use scan;

impl<C: sqlx::Connection> Connection for C {
    type Options = C::Options;
    type Error = sqlx::Error;

    async fn open(options: &C::Options) -> sqlx::Result<Self> {
        C::connect_with(&options.clone().disable_statement_logging()).await
    }

    fn rest(&mut self) {
        self.shrink_buffers();
    }

    async fn end(self) {
        if let Err(error) = self.close().await {
            tracing::debug!(%error, "a database connection closed badly");
        }
    }
}

/// For an error that the database itself didn't send.
pub fn transport_error(error: &sqlx::Error) -> StoreError {
    match error {
        sqlx::Error::Tls(_) | sqlx::Error::Configuration(_) => {
            StoreError::Misconfigured(error.to_string())
        }
        sqlx::Error::Io(io) if is_tls_failure(io) => StoreError::Misconfigured(error.to_string()),
        _ => StoreError::Unavailable(error.to_string()),
    }
}

/// Its own table, because the database may hold another sqlx application's. Unknown migrations are
/// accepted, so that an old replica can still start during a rolling upgrade.
pub fn configure(mut migrator: Migrator) -> Migrator {
    migrator.dangerous_set_table_name("onceward_migrations");
    migrator.set_ignore_missing(true).set_locking(false);
    migrator
}

pub fn is_current(migrator: &Migrator, applied: &[i64]) -> bool {
    migrator.iter().all(|step| applied.contains(&step.version))
}

/// A silent server, or a lock that is never released, must not stop the retries for good.
pub async fn migrate_in_time(migrate: impl Future<Output = Result<()>>) -> Result<()> {
    let migrated = tokio::time::timeout(std::time::Duration::from_secs(120), migrate).await;
    migrated.map_err(|_| StoreError::Unavailable("the migration timed out".to_owned()))?
}

pub fn schema_is_behind() -> StoreError {
    StoreError::Unavailable("the schema is missing or behind; run `onceward migrate`".to_owned())
}

pub fn migration_error(error: MigrateError, classify: fn(sqlx::Error) -> StoreError) -> StoreError {
    match error {
        MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => classify(error),
        other => StoreError::Misconfigured(other.to_string()),
    }
}

pub fn to_i64(count: usize) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

pub fn hash_of(id: Uuid) -> KeyHash {
    KeyHash(id.into_bytes())
}

pub fn id_of(hash: KeyHash) -> Uuid {
    Uuid::from_bytes(hash.0)
}

pub fn loaded(rows: Vec<LoadedRow>) -> Result<Vec<(KeyHash, Loaded)>> {
    let convert = |(id, version, due_at, state, details, response): LoadedRow| {
        let loaded = match (details, response) {
            (Some(details), Some(response)) => Loaded::Whole(row::decode(&Columns {
                version,
                due_at,
                state,
                details: &details,
                response: &response,
            })?),
            _ => Loaded::Deferred { version },
        };
        Ok((hash_of(id), loaded))
    };
    rows.into_iter().map(convert).collect()
}

pub fn page(scan: &Scan, rows: Vec<ScannedRow>, stride_end: Option<Uuid>) -> Result<Page> {
    let last_id = match rows.last() {
        Some(last) if rows.len() == scan.limit => Some(last.0),
        _ => stride_end,
    };
    let convert = |(id, version, due_at, state, details, tenant, operation, key): ScannedRow| {
        let key = Key {
            namespace: scan.namespace.clone(),
            tenant,
            operation,
            key,
            hash: hash_of(id),
        };
        let columns = Columns {
            version,
            due_at,
            state,
            details: &details,
            response: &[],
        };
        Ok((key, row::decode(&columns)?))
    };
    Ok(Page {
        rows: rows.into_iter().map(convert).collect::<Result<_>>()?,
        resume_after: last_id.map(hash_of),
    })
}

pub fn unfinished(rows: Vec<CountedRow>) -> Vec<Unfinished> {
    let convert = |(namespace, total, due, earliest): CountedRow| Unfinished {
        namespace,
        total: total.unsigned_abs(),
        due: due.unsigned_abs(),
        earliest_due_at: Time(earliest),
    };
    rows.into_iter().map(convert).collect()
}
