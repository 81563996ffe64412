//! PostgreSQL, shared by any number of replicas. The hot statements are functions in the migrations.

use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use sqlx::{
    ConnectOptions, Connection, Postgres as Driver, Transaction,
    postgres::{PgArguments, PgConnectOptions, PgConnection, PgSslMode},
    query::QueryScalar,
};
use uuid::Uuid;

use super::{
    Loaded, Page, Result, Risks, SMALL_RESPONSE_BYTES, Scan, Store, StoreError, Unfinished, Write,
    connections::Connections, location, row, sql,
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

pub struct Postgres {
    /// One for each writer, the clock and the waiters' poll, made as they are needed.
    calls: Connections<PgConnection>,
    /// Listing and sweeping can't take a connection from a call.
    chores: Connections<PgConnection>,
    has_citus: AtomicBool,
}

impl Postgres {
    pub fn open(url: &str) -> Result<Self> {
        let options = parse_url(url)?;
        Ok(Self {
            calls: Connections::new(options.clone(), 128, classify),
            chores: Connections::new(options, 3, classify),
            has_citus: AtomicBool::new(false),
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

    /// If a worker fails between the two phases of a commit, Citus reports success, and the worker
    /// shows its old rows until it is recovered. They stay locked, so any other version is proof.
    async fn confirm_on_workers(&self, writes: &[Write<'_>], missed: &[KeyHash]) -> Result<()> {
        let written: Vec<_> = (writes.iter())
            .filter(|w| !missed.contains(&w.key.hash))
            .collect();
        let query = sqlx::query_as("SELECT id, version FROM onceward_keys WHERE id = ANY ($1)")
            .bind(column(&written, |w| sql::id_of(w.key.hash)));
        let shown = self.calls.run(|db, _| Box::pin(query.fetch_all(db))).await;
        // Whatever went wrong, something was written.
        let shown = shown.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        let shown: foldhash::HashMap<Uuid, i64> = shown.into_iter().collect();
        let is_behind =
            |w: &&Write<'_>| shown.get(&sql::id_of(w.key.hash)).copied() == w.expected_version;
        if written.iter().any(is_behind) {
            let cause = "a Citus worker has not finished a commit";
            return Err(StoreError::Unavailable(cause.to_owned()));
        }
        Ok(())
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

type WriteQuery<'q> = QueryScalar<'q, Driver, Vec<Uuid>, PgArguments>;

fn column<'a, T>(writes: &[&'a Write<'a>], value: impl Fn(&'a Write<'a>) -> T) -> Vec<T> {
    writes.iter().copied().map(value).collect()
}

fn bind_records<'q>(query: WriteQuery<'q>, writes: &[&'q Write<'q>]) -> WriteQuery<'q> {
    query
        .bind(column(writes, |w| sql::id_of(w.key.hash)))
        .bind(column(writes, |w| w.record.version))
        .bind(column(writes, |w| w.record.due_at.0))
        .bind(column(writes, |w| row::state_code(w.record.state)))
        .bind(column(writes, |w| row::encode_details(w.record)))
        .bind(column(writes, |w| &w.record.response[..]))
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
        let (inserts, updates): (Vec<_>, Vec<_>) =
            writes.iter().partition(|w| w.expected_version.is_none());
        let query = sqlx::query_scalar(
            "SELECT onceward_write($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11,
                $12, $13, $14, $15, $16, $17, $18)",
        );
        let query = bind_records(query.bind(deadline.0), &inserts)
            .bind(column(&inserts, |w| w.key.namespace.as_str()))
            .bind(column(&inserts, |w| w.key.tenant.as_str()))
            .bind(column(&inserts, |w| w.key.operation.as_str()))
            .bind(column(&inserts, |w| w.key.key.as_str()));
        let query = bind_records(query, &updates).bind(column(&updates, |w| w.expected_version));
        // All rows, not the first: the row is sent before the commit, which can still fail.
        let missed = self
            .calls
            .run(|db, _| Box::pin(query.fetch_all(db)))
            .await?;
        let missed: Vec<_> = missed.into_iter().flatten().map(sql::hash_of).collect();
        if self.has_citus.load(Ordering::Relaxed) && missed.len() < writes.len() {
            self.confirm_on_workers(writes, &missed).await?;
        }
        Ok(missed)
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
        // The outer test spares a key that was acquired again meanwhile. `+ 0` keeps it off the
        // expiry index, so that rows are locked in id order, as writes lock them.
        let query = sqlx::query(
            "DELETE FROM onceward_keys
            WHERE state + 0 > 2 AND due_at < $1 AND id = ANY (ARRAY(
                SELECT id FROM onceward_keys WHERE state > 2 AND due_at < $1
                ORDER BY due_at LIMIT $2
            ))",
        );
        let query = query.bind(before.0).bind(sql::to_i64(limit));
        let deleted = self.chores.run(|db, _| {
            Box::pin(async move {
                let mut transaction = begin_chore(db).await?;
                let deleted = query.execute(&mut *transaction).await?.rows_affected();
                transaction.commit().await.map(|()| deleted)
            })
        });
        Ok(usize::try_from(deleted.await?).unwrap_or(limit))
    }

    async fn close(&self) {
        tokio::join!(self.calls.close(), self.chores.close());
    }
}
