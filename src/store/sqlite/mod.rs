//! Embedded SQLite, for one replica: one writer, WAL, and a sync at every commit.

mod writer;

use std::{
    fs::{File, OpenOptions},
    path::PathBuf,
    time::Duration,
};

use async_trait::async_trait;
use sqlx::{
    Connection,
    sqlite::{SqliteConnectOptions, SqliteConnection, SqliteSynchronous},
};

use self::writer::Writer;
use super::{
    Loaded, Page, Result, Risks, SMALL_RESPONSE_BYTES, Scan, Store, StoreError, Unfinished, Write,
    connections::Connections, sql,
};
use crate::domain::{KeyHash, Time};

const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

const NOW: &str = "SELECT CAST(unixepoch('subsec') * 1000000 AS INTEGER)";

pub struct Sqlite {
    path: PathBuf,
    writer: Writer,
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
            .busy_timeout(BUSY_TIMEOUT);
        Ok(Self {
            path: path.into(),
            writer: Writer::new(path.into()),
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
        let mut connection = self.chores.connect().await?;
        let logged = sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&mut connection);
        logged.await.map_err(classify)?;
        let transaction = connection.begin_with("BEGIN IMMEDIATE").await;
        let mut transaction = transaction.map_err(classify)?;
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
    match error.as_database_error() {
        Some(database) => {
            let code = database.code().and_then(|code| code.parse().ok());
            classify_code(code, database.message().to_owned())
        }
        None => StoreError::Unavailable(error.to_string()),
    }
}

fn classify_code(code: Option<i32>, message: String) -> StoreError {
    match code.map(|extended| extended & 0xff) {
        // Too big, a constraint, a type.
        Some(18..=20) => StoreError::BadRow(message),
        // A permission, read-only, corrupt, can't open, not a database.
        Some(3 | 8 | 11 | 14 | 26) => StoreError::Misconfigured(message),
        _ => StoreError::Unavailable(message),
    }
}

/// A JSON array, so that one prepared statement serves any count.
fn id_list(keys: &[KeyHash]) -> String {
    let ids: Vec<_> = keys.iter().copied().map(sql::id_of).collect();
    serde_json::to_string(&ids).expect("ids are valid JSON")
}

#[async_trait]
impl Store for Sqlite {
    /// One makes its rows ready while the other commits.
    fn writers(&self) -> usize {
        2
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
                FROM jsonb_each($1) w CROSS JOIN onceward_keys k ON k.id = unhex(w.value, '-')
            )
            SELECT id, version, due_at, state, iif(fits, details), iif(fits, response)
            FROM sized CROSS JOIN onceward_keys k ON k.rowid = at",
        )
        .bind(id_list(keys))
        .bind(sql::to_i64(SMALL_RESPONSE_BYTES))
        .bind(sql::to_i64(budget_bytes));
        let rows = self.readers.run(|db, _| Box::pin(query.fetch_all(db)));
        sql::loaded(rows.await?)
    }

    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        self.writer.write(writes, deadline).await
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
        self.writer.sweep(before, sql::to_i64(limit)).await
    }

    async fn close(&self) {
        tokio::join!(self.readers.close(), self.chores.close());
        self.writer.close().await;
    }
}
