//! SQLite's one writing connection.
//!
//! This is on rusqlite, because sqlx hands every statement to another thread and back. Here a whole
//! transaction is one hand-over, and a row is one step of a prepared statement.

use std::{path::PathBuf, sync::Arc};

use rusqlite::{Connection, OpenFlags, TransactionBehavior::Immediate, params};
use tokio::sync::Mutex;

use super::{BUSY_TIMEOUT, NOW, classify_code};
use crate::{
    domain::{Key, KeyHash, Time},
    store::{Result, StoreError, Write, connections, row},
};

/// Without `fullfsync`, macOS only hands the data to the drive's cache.
const SETTINGS: &str = "
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA cache_size = -16384;
    PRAGMA temp_store = MEMORY; PRAGMA wal_autocheckpoint = 8192; PRAGMA journal_size_limit = 67108864";

const INSERT: &str = "
    INSERT INTO onceward_keys
        (id, version, due_at, state, details, response, namespace, tenant, operation, key)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING";

const UPDATE: &str = "
    UPDATE onceward_keys SET version = ?2, due_at = ?3, state = ?4, details = ?5, response = ?6
    WHERE id = ?1 AND version = ?7";

const SWEEP: &str = "
    DELETE FROM onceward_keys WHERE rowid IN (
        SELECT rowid FROM onceward_keys WHERE state > 2 AND due_at < ? ORDER BY due_at LIMIT ?
    )";

pub struct Writer {
    path: PathBuf,
    connection: Arc<Mutex<Option<Connection>>>,
}

/// A write that another thread can own.
struct Row {
    hash: KeyHash,
    version: i64,
    due_at: i64,
    state: i16,
    details: Vec<u8>,
    response: bytes::Bytes,
    condition: Condition,
}

enum Condition {
    Absent(Key),
    Version(i64),
}

impl Writer {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            connection: Arc::default(),
        }
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let attempt = async {
            let (mut slot, path) = (
                self.connection.clone().lock_owned().await,
                self.path.clone(),
            );
            let done = tokio::task::spawn_blocking(move || {
                let mut connection = slot.take().map_or_else(|| open(&path), Ok)?;
                let value = work(&mut connection)?;
                *slot = Some(connection);
                Ok(value)
            });
            let done = done
                .await
                .map_err(|error| StoreError::Unavailable(error.to_string()))?;
            done.map_err(|error: rusqlite::Error| {
                classify_code(
                    error.sqlite_error().map(|e| e.extended_code),
                    error.to_string(),
                )
            })
        };
        connections::within_timeout(attempt).await
    }

    pub async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        let own = |write: &Write<'_>| Row {
            hash: write.key.hash,
            version: write.record.version,
            due_at: write.record.due_at.0,
            state: row::state_code(write.record.state),
            details: row::encode_details(write.record),
            response: write.record.response.clone(),
            condition: match write.expected_version {
                Some(version) => Condition::Version(version),
                None => Condition::Absent(write.key.clone()),
            },
        };
        let rows: Vec<Row> = writes.iter().map(own).collect();
        // The rows come back, so that the thread that everything waits for doesn't free them.
        let (missed, _) = self
            .run(move |db| Ok((write(db, &rows, deadline)?, rows)))
            .await?;
        missed.ok_or_else(|| StoreError::Unavailable("the write missed its deadline".to_owned()))
    }

    pub async fn sweep(&self, before: Time, limit: i64) -> Result<usize> {
        self.run(move |db| db.prepare_cached(SWEEP)?.execute([before.0, limit]))
            .await
    }

    pub async fn close(&self) {
        let connection = self.connection.lock().await.take();
        // Closing folds the log into the file, which can take a while.
        tokio::task::spawn_blocking(move || drop(connection))
            .await
            .ok();
    }
}

fn open(path: &std::path::Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.execute_batch(SETTINGS)?;
    Ok(connection)
}

/// The keys that missed, or `None` past the deadline.
fn write(
    db: &mut Connection,
    rows: &[Row],
    deadline: Time,
) -> rusqlite::Result<Option<Vec<KeyHash>>> {
    let transaction = db.transaction_with_behavior(Immediate)?;
    // With the one write lock held, nothing can come between this check and the commit.
    if Time(
        transaction
            .prepare_cached(NOW)?
            .query_one([], |row| row.get(0))?,
    ) > deadline
    {
        return Ok(None);
    }
    let mut insert = transaction.prepare_cached(INSERT)?;
    let mut update = transaction.prepare_cached(UPDATE)?;
    let mut missed = Vec::new();
    for row in rows {
        let Row {
            hash,
            version,
            due_at,
            state,
            details,
            ..
        } = row;
        let (id, response) = (hash.0, &row.response[..]);
        let written = match &row.condition {
            Condition::Absent(Key {
                namespace,
                tenant,
                operation,
                key,
                ..
            }) => insert.execute(params![
                id, version, due_at, state, details, response, namespace, tenant, operation, key
            ])?,
            Condition::Version(expected) => update.execute(params![
                id, version, due_at, state, details, response, expected
            ])?,
        };
        if written == 0 {
            missed.push(*hash);
        }
    }
    drop((insert, update));
    transaction.commit()?;
    Ok(Some(missed))
}
