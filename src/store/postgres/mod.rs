//! PostgreSQL, shared by any number of replicas. The hot statements are functions in the migrations.

mod padding;
mod write;

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use async_trait::async_trait;
use sqlx::{
    ConnectOptions, Connection, Postgres as Driver, Transaction,
    postgres::{PgConnectOptions, PgConnection, PgSslMode},
};

use self::padding::Padding;
use super::{
    Loaded, Page, Result, Risks, SMALL_RESPONSE_BYTES, Scan, Store, StoreError, Unfinished, Write,
    connections::Connections, location, sql,
};
use crate::domain::{KeyHash, Time};

const WRITERS: usize = 3;

const URL_PARAMETERS: [&str; 12] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

/// The outer test spares a key that was acquired again meanwhile. `+ 0` keeps it off the expiry index.
macro_rules! sweep_query {
    ($column:literal, $locking:literal) => {
        concat!(
            "WITH swept AS (
                DELETE FROM onceward_keys
                WHERE state + 0 > 2 AND due_at < $2 AND ",
            $column,
            " = ANY (ARRAY(
                    SELECT ",
            $column,
            " FROM onceward_keys
                    WHERE state > 2 AND due_at >= $1 AND due_at < $2
                    ORDER BY due_at LIMIT $3 ",
            $locking,
            "
                ))
                RETURNING due_at
            )
            SELECT count(*), max(due_at) FROM swept"
        )
    };
}

/// Spares a search of the primary key for each row, and waits for no write and no other sweeper.
const SWEEP_BY_PLACE: &str = sweep_query!("ctid", "FOR UPDATE SKIP LOCKED");

/// Citus can do neither. This locks rows in id order, as writes lock them.
const SWEEP_BY_ID: &str = sweep_query!("id", "");

pub struct Postgres {
    /// One for each writer, the clock and the waiters' poll, made as they are needed.
    calls: Connections<PgConnection>,
    /// Listing and sweeping can't take a connection from a call.
    chores: Connections<PgConnection>,
    has_citus: AtomicBool,
    padding: Padding,
    /// Where a sweep with more to do goes on. Until a vacuum, the index keeps what was swept.
    swept_until: AtomicI64,
}

impl Postgres {
    pub fn open(url: &str) -> Result<Self> {
        let options = parse_url(url)?;
        Ok(Self {
            calls: Connections::new(options.clone(), 128, classify),
            chores: Connections::new(options, 3, classify),
            has_citus: AtomicBool::new(false),
            padding: Padding::default(),
            swept_until: AtomicI64::new(i64::MIN),
        })
    }

    /// The lock belongs to the transaction, so it holds behind a pooler and ends with a failure.
    async fn migrate(&self) -> Result<()> {
        let mut connection = self.chores.connect().await?;
        let lock = "BEGIN; SELECT pg_advisory_xact_lock(hashtext('onceward migrations'))";
        let mut transaction = connection.begin_with(lock).await.map_err(classify)?;
        let migrated = migrator().run_direct(None, &mut *transaction, false).await;
        migrated.map_err(|error| sql::migration_error(error, classify))?;
        transaction.commit().await.map_err(classify)
    }
}

fn migrator() -> sqlx::migrate::Migrator {
    sql::configure(sqlx::migrate!("migrations/postgres"))
}

fn parse_url(url: &str) -> Result<PgConnectOptions> {
    let url = location::parse(url, &URL_PARAMETERS)?;
    let mut options = PgConnectOptions::from_url(&url).map_err(location::invalid)?;
    // In these modes sqlx would ignore the CA, and take any certificate.
    if url.query_pairs().any(|(name, _)| name == "sslrootcert")
        && matches!(
            options.get_ssl_mode(),
            PgSslMode::Allow | PgSslMode::Prefer | PgSslMode::Require
        )
    {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    let name = options
        .get_application_name()
        .unwrap_or("onceward")
        .to_owned();
    // PgBouncer refuses this start-up parameter, and nothing here is a float.
    Ok(options.application_name(&name).extra_float_digits(None))
}

fn classify(error: sqlx::Error) -> StoreError {
    let Some(database) = error.as_database_error() else {
        return sql::transport_error(&error);
    };
    let message = database.message().to_owned();
    let code = database.code().unwrap_or_default();
    match (code.get(..2).unwrap_or_default(), code.as_ref()) {
        (_, "40P01" | "40001") => StoreError::Contended(message),
        ("22" | "23" | "54", _) => StoreError::BadRow(message),
        // A login, a database, a schema, a privilege or the encoding.
        ("28" | "3D" | "3F" | "42" | "P0", _) => StoreError::Misconfigured(message),
        _ => StoreError::Unavailable(message),
    }
}

/// Stale statistics must not turn an index scan into a table scan. An index scan also marks the
/// entries of dead rows, which a bitmap scan would visit again every time.
async fn begin_chore(connection: &mut PgConnection) -> sqlx::Result<Transaction<'_, Driver>> {
    let settings = "BEGIN; SET LOCAL statement_timeout = '3s'; SET LOCAL jit = off;
        SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
        SET LOCAL enable_mergejoin = off; SET LOCAL enable_hashjoin = off;
        SET LOCAL plan_cache_mode = force_custom_plan";
    connection.begin_with(settings).await
}

#[async_trait]
impl Store for Postgres {
    fn writers(&self) -> usize {
        WRITERS
    }

    async fn prepare(&self, migrate: bool) -> Result<Risks> {
        let inspect = self.chores.run(|db, _| {
            Box::pin(async move {
                let facts = "SELECT to_regclass('onceward_migrations') IS NOT NULL,
                    current_setting('fsync')::bool,
                    current_setting('synchronous_standby_names') <> '',
                    EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')";
                let (has_schema, fsync, synchronous, has_citus): (bool, bool, bool, bool) =
                    sqlx::query_as(facts).fetch_one(&mut *db).await?;
                self.has_citus.store(has_citus, Ordering::Relaxed);
                let mut applied = Vec::new();
                if has_schema {
                    applied = sqlx::query_scalar(sql::APPLIED).fetch_all(db).await?;
                }
                Ok((applied, fsync, synchronous))
            })
        });
        let (applied, fsync, synchronous) = inspect.await?;
        match (sql::is_current(&migrator(), &applied), migrate) {
            (true, _) => {}
            (false, true) => sql::migrate_in_time(self.migrate()).await?,
            (false, false) => return Err(sql::schema_is_behind()),
        }
        Ok(Risks {
            crash: (!fsync).then_some("fsync is off"),
            failover: (!synchronous).then_some("synchronous_standby_names is empty"),
        })
    }

    async fn now(&self) -> Result<Time> {
        let query = sqlx::query_as(
            "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint,
                current_setting('transaction_read_only')::bool",
        );
        let sample = self.calls.run(|db, _| {
            Box::pin(async move {
                match query.fetch_one(db).await? {
                    (micros, false) => Ok(Time(micros)),
                    // An error, so that the connection is dropped and the name is looked up again.
                    (_, true) => Err(std::io::Error::other("the database is read-only").into()),
                }
            })
        });
        sample.await
    }

    async fn load(&self, keys: &[KeyHash], budget_bytes: usize) -> Result<Vec<(KeyHash, Loaded)>> {
        let query = sqlx::query_as("SELECT * FROM onceward_load($1, $2, $3)")
            .bind(keys.iter().copied().map(sql::id_of).collect::<Vec<_>>())
            .bind(sql::to_i64(SMALL_RESPONSE_BYTES))
            .bind(sql::to_i64(budget_bytes));
        let rows = self.calls.run(|db, _| Box::pin(query.fetch_all(db)));
        sql::loaded(rows.await?)
    }

    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        self.write_rows(writes, deadline).await
    }

    async fn scan(&self, scan: &Scan) -> Result<Page> {
        let found = self.chores.run(|db, _| {
            Box::pin(async move {
                let mut transaction = begin_chore(db).await?;
                let found = sql::scan!(&mut *transaction, scan);
                transaction.commit().await?;
                Ok(found)
            })
        });
        let (rows, stride_end) = found.await?;
        sql::page(scan, rows, stride_end)
    }

    async fn count_unfinished(&self, now: Time) -> Result<Vec<Unfinished>> {
        let query = sqlx::query_as(sql::COUNT_UNFINISHED).bind(now.0);
        let rows = self.chores.run(|db, _| {
            Box::pin(async move {
                let mut transaction = begin_chore(db).await?;
                let rows = query.fetch_all(&mut *transaction).await?;
                transaction.commit().await.map(|()| rows)
            })
        });
        Ok(sql::unfinished(rows.await?))
    }

    async fn sweep(&self, before: Time, limit: usize) -> Result<usize> {
        let has_citus = self.has_citus.load(Ordering::Relaxed);
        let query = sqlx::query_as(if has_citus {
            SWEEP_BY_ID
        } else {
            SWEEP_BY_PLACE
        })
        .bind(self.swept_until.swap(i64::MIN, Ordering::Relaxed))
        .bind(before.0)
        .bind(sql::to_i64(limit));
        let swept = self.chores.run(|db, _| {
            Box::pin(async move {
                let mut transaction = begin_chore(db).await?;
                let swept = query.fetch_one(&mut *transaction).await?;
                transaction.commit().await.map(|()| swept)
            })
        });
        let (count, until): (i64, Option<i64>) = swept.await?;
        if let Some(until) = until.filter(|_| count == sql::to_i64(limit)) {
            self.swept_until.store(until, Ordering::Relaxed);
        }
        Ok(usize::try_from(count).unwrap_or(limit))
    }

    async fn close(&self) {
        tokio::join!(self.calls.close(), self.chores.close());
    }
}
