//! Embedded SQLite, for one replica: one writer, WAL, and a sync at every commit.

use std::{
    collections::HashSet,
    fs::{File, OpenOptions},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use sqlx::{
    Connection, QueryBuilder,
    sqlite::{SqliteConnectOptions, SqliteConnection, SqliteJournalMode, SqliteSynchronous},
};
use uuid::Uuid;

use super::{
    Loaded, Page, Result, Risks, SMALL_RESPONSE_BYTES, Scan, Store, StoreError, Unfinished, Write,
    connections::Connections, row, sql,
};
use crate::domain::{KeyHash, Time};

const NOW: &str = "SELECT CAST(unixepoch('subsec') * 1000000 AS INTEGER)";

pub struct Sqlite {
    path: PathBuf,
    writer: Connections<SqliteConnection>,
    /// For the clock, and for loads.
    readers: Connections<SqliteConnection>,
    /// A listing can't take a connection from a call.
    chores: Connections<SqliteConnection>,
}

impl Sqlite {
    /// Takes what follows `sqlite:` in the URL.
    pub fn open(location: &str) -> Result<Self> {
        let path = location.strip_prefix("//").unwrap_or(location);
        if path.is_empty() || path.contains('?') || path == ":memory:" || path.starts_with("file:")
        {
            return Err(StoreError::Misconfigured(
                "a SQLite URL is a file's path with no parameters, such as sqlite://onceward.db or sqlite:///var/lib/onceward/keys.db".to_owned(),
            ));
        }
        let options = SqliteConnectOptions::new()
            .filename(path)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(2))
            // Without this, macOS only hands the data to the drive's cache.
            .pragma("fullfsync", "on");
        let writing = options
            .clone()
            .journal_mode(SqliteJournalMode::Wal)
            .pragma("cache_size", "-16384")
            .pragma("temp_store", "memory")
            .pragma("wal_autocheckpoint", "16384")
            .pragma("journal_size_limit", "134217728");
        Ok(Self {
            path: path.into(),
            writer: Connections::new(writing, 1, classify),
            readers: Connections::new(options.clone(), 128, classify),
            chores: Connections::new(options, 2, classify),
        })
    }

    /// Made here, because SQLite would let every user of the machine read the stored responses.
    fn create_file(&self) -> std::io::Result<()> {
        let mut options: OpenOptions = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        // Closing any descriptor of a file drops the process's locks on it, so never open it twice.
        match options.write(true).create_new(true).open(&self.path) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    async fn prepare_schema(&self, migrate: bool) -> Result<()> {
        let created = self.create_file();
        created.map_err(|error| StoreError::Misconfigured(error.to_string()))?;
        let migrator = sql::configure(sqlx::migrate!("migrations/sqlite"));
        let mut connection = self.writer.connect().await?;
        let mut transaction = begin(&mut connection).await.map_err(classify)?;
        if migrate {
            let migrated = migrator.run_direct(None, &mut *transaction, false).await;
            migrated.map_err(|error| sql::migration_error(error, classify))?;
        }
        let applied = sqlx::query_scalar(sql::APPLIED).fetch_all(&mut *transaction);
        if !applied
            .await
            .is_ok_and(|all| sql::is_current(&migrator, &all))
        {
            return Err(sql::schema_is_behind());
        }
        // SQLite opens a file that it can't write as read-only, and says so only at a write.
        let probe = sqlx::query("DELETE FROM onceward_keys WHERE rowid IS NULL");
        probe.execute(&mut *transaction).await.map_err(classify)?;
        transaction.commit().await.map_err(classify)?;
        connection.close().await.map_err(classify)
    }
}

fn classify(error: sqlx::Error) -> StoreError {
    let Some(database) = error.as_database_error() else {
        return StoreError::Unavailable(error.to_string());
    };
    let message = database.message().to_owned();
    let code = database.code().and_then(|code| code.parse::<u32>().ok());
    match code.map(|extended| extended & 0xff) {
        // Too big, a constraint, a type.
        Some(18..=20) => StoreError::BadRow(message),
        // A permission, read-only, corrupt, can't open, not a database.
        Some(3 | 8 | 11 | 14 | 26) => StoreError::Misconfigured(message),
        _ => StoreError::Unavailable(message),
    }
}

async fn begin(db: &mut SqliteConnection) -> sqlx::Result<sqlx::SqliteTransaction<'_>> {
    db.begin_with("BEGIN IMMEDIATE").await
}

/// A JSON array of `[id, expected version]`, so that one prepared statement serves any count.
fn id_list(entries: impl Iterator<Item = (KeyHash, Option<i64>)>) -> String {
    let entries: Vec<_> = entries.map(|(hash, v)| (sql::id_of(hash), v)).collect();
    serde_json::to_string(&entries).expect("ids and numbers are valid JSON")
}

async fn upsert(db: &mut SqliteConnection, mut writes: &[&Write<'_>]) -> sqlx::Result<()> {
    while !writes.is_empty() {
        // Powers of two keep the number of prepared statements small.
        let (chunk, rest) = writes.split_at(1 << writes.len().min(128).ilog2());
        let mut query = QueryBuilder::new("INSERT INTO onceward_keys ");
        query.push_values(chunk, |mut values, Write { key, record, .. }| {
            values
                .push_bind(sql::id_of(key.hash))
                .push_bind(record.version)
                .push_bind(record.due_at.0)
                .push_bind(row::state_code(record.state))
                .push_bind(&key.namespace)
                .push_bind(&key.tenant)
                .push_bind(&key.operation)
                .push_bind(&key.key)
                .push_bind(row::encode_details(record))
                .push_bind(&record.response[..]);
        });
        query.push(
            " ON CONFLICT (id) DO UPDATE SET version = excluded.version, due_at = excluded.due_at,
                state = excluded.state, details = excluded.details, response = excluded.response",
        );
        query.build().execute(&mut *db).await?;
        writes = rest;
    }
    Ok(())
}

#[async_trait]
impl Store for Sqlite {
    fn writers(&self) -> usize {
        1
    }

    async fn prepare(&self, migrate: bool) -> Result<Risks> {
        match self.prepare_schema(migrate).await {
            Ok(()) => Ok(Risks {
                crash: None,
                failover: Some("a SQLite file has no standby"),
            }),
            Err(StoreError::Misconfigured(cause)) => Err(StoreError::Misconfigured(format!(
                "{}: {cause}",
                self.path.display()
            ))),
            Err(other) => Err(other),
        }
    }

    async fn now(&self) -> Result<Time> {
        let query = sqlx::query_scalar(NOW);
        let micros = self.readers.run(|db, _| Box::pin(query.fetch_one(db)));
        micros.await.map(Time)
    }

    async fn load(&self, keys: &[KeyHash], budget_bytes: usize) -> Result<Vec<(KeyHash, Loaded)>> {
        let query = sqlx::query_as(
            "WITH sized AS MATERIALIZED (
                SELECT k.rowid AS at, length(response) <= $2 OR $3 >= sum(length(response))
                    FILTER (WHERE length(response) > $2) OVER (ROWS UNBOUNDED PRECEDING) AS fits
                FROM jsonb_each($1) w CROSS JOIN onceward_keys k ON k.id = unhex(w.value ->> 0, '-')
            )
            SELECT id, version, due_at, state, iif(fits, details), iif(fits, response)
            FROM sized CROSS JOIN onceward_keys k ON k.rowid = at",
        )
        .bind(id_list(keys.iter().map(|&hash| (hash, None))))
        .bind(sql::to_i64(SMALL_RESPONSE_BYTES))
        .bind(sql::to_i64(budget_bytes));
        let rows = self.readers.run(|db, _| Box::pin(query.fetch_all(db)));
        sql::loaded(rows.await?)
    }

    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        let unexpected = sqlx::query_scalar(
            "SELECT unhex(w.value ->> 0, '-')
            FROM jsonb_each($1) w LEFT JOIN onceward_keys k ON k.id = unhex(w.value ->> 0, '-')
            WHERE k.version IS NOT w.value ->> 1",
        )
        .bind(id_list(
            writes.iter().map(|w| (w.key.hash, w.expected_version)),
        ));
        let written = self.writer.run(|db, _| {
            Box::pin(async move {
                let mut transaction = begin(db).await?;
                // With the one write lock held, nothing can come between this check and the commit.
                if Time(sqlx::query_scalar(NOW).fetch_one(&mut *transaction).await?) > deadline {
                    return Err(std::io::Error::other("the write missed its deadline").into());
                }
                let missed: Vec<Uuid> = unexpected.fetch_all(&mut *transaction).await?;
                let missed: HashSet<_> = missed.into_iter().map(sql::hash_of).collect();
                let hits = writes.iter().filter(|w| !missed.contains(&w.key.hash));
                upsert(&mut transaction, &hits.collect::<Vec<_>>()).await?;
                transaction.commit().await?;
                Ok(missed.into_iter().collect())
            })
        });
        written.await
    }

    async fn scan(&self, scan: &Scan) -> Result<Page> {
        let found = self
            .chores
            .run(|db, _| Box::pin(async move { Ok(sql::scan!(&mut *db, scan)) }));
        let (rows, stride_end) = found.await?;
        sql::page(scan, rows, stride_end)
    }

    async fn count_unfinished(&self, now: Time) -> Result<Vec<Unfinished>> {
        let query = sqlx::query_as(sql::COUNT_UNFINISHED).bind(now.0);
        let rows = self.chores.run(|db, _| Box::pin(query.fetch_all(db)));
        Ok(sql::unfinished(rows.await?))
    }

    async fn sweep(&self, before: Time, limit: usize) -> Result<usize> {
        let query = sqlx::query(
            "DELETE FROM onceward_keys WHERE rowid IN (
                SELECT rowid FROM onceward_keys WHERE state > 2 AND due_at < $1
                ORDER BY due_at LIMIT $2
            )",
        );
        let query = query.bind(before.0).bind(sql::to_i64(limit));
        let deleted = self.writer.run(|db, _| Box::pin(query.execute(db))).await?;
        Ok(usize::try_from(deleted.rows_affected()).unwrap_or(limit))
    }

    async fn close(&self) {
        tokio::join!(self.readers.close(), self.chores.close());
        self.writer.close().await;
    }
}
