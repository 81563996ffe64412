//! Calls the functions that write rows.

use std::sync::atomic::Ordering;

use sqlx::{Postgres as Driver, postgres::PgArguments, query::QueryScalar};
use uuid::Uuid;

use super::{Postgres, padding::Padding};
use crate::{
    domain::{KeyHash, Time},
    store::{Result, StoreError, Write, row, sql},
};

type WriteQuery<'q> = QueryScalar<'q, Driver, Vec<Uuid>, PgArguments>;

fn column<'a, T>(writes: &[&'a Write<'a>], value: impl Fn(&'a Write<'a>) -> T) -> Vec<T> {
    writes.iter().copied().map(value).collect()
}

fn bind_records<'q>(
    query: WriteQuery<'q>,
    writes: &[&'q Write<'q>],
    padding: &Padding,
) -> WriteQuery<'q> {
    query
        .bind(column(writes, |w| sql::id_of(w.key.hash)))
        .bind(column(writes, |w| w.record.version))
        .bind(column(writes, |w| w.record.due_at.0))
        .bind(column(writes, |w| row::state_code(w.record.state)))
        .bind(column(writes, |w| padding.details(w.record)))
        .bind(column(writes, |w| &w.record.response[..]))
}

impl Postgres {
    pub(super) async fn write_rows(
        &self,
        writes: &[Write<'_>],
        deadline: Time,
    ) -> Result<Vec<KeyHash>> {
        self.padding.learn_from(writes);
        let missed = match writes {
            [write] => self.write_one(write, deadline).await?,
            _ => self.write_many(writes, deadline).await?,
        };
        if self.has_citus.load(Ordering::Relaxed) && missed.len() < writes.len() {
            self.confirm_on_workers(writes, &missed).await?;
        }
        Ok(missed)
    }

    /// All rows, not the first: a row is sent before the commit, which can still fail.
    async fn committed<T>(&self, query: QueryScalar<'_, Driver, T, PgArguments>) -> Result<Vec<T>>
    where
        T: Send + Unpin + sqlx::Type<Driver> + for<'r> sqlx::Decode<'r, Driver>,
    {
        self.calls.run(|db, _| Box::pin(query.fetch_all(db))).await
    }

    async fn write_one(&self, write: &Write<'_>, deadline: Time) -> Result<Vec<KeyHash>> {
        let Write { key, record, .. } = write;
        let query = sqlx::query_scalar(
            "SELECT onceward_write_one($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)",
        )
        .bind(deadline.0)
        .bind(sql::id_of(key.hash))
        .bind(record.version)
        .bind(record.due_at.0)
        .bind(row::state_code(record.state))
        .bind(self.padding.details(record))
        .bind(&record.response[..])
        .bind(&key.namespace)
        .bind(&key.tenant)
        .bind(&key.operation)
        .bind(&key.key)
        .bind(write.expected_version);
        let written: Vec<bool> = self.committed(query).await?;
        Ok(Vec::from_iter((written != [true]).then_some(key.hash)))
    }

    async fn write_many(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        let (inserts, updates): (Vec<_>, Vec<_>) =
            writes.iter().partition(|w| w.expected_version.is_none());
        let query = sqlx::query_scalar(
            "SELECT onceward_write($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11,
                $12, $13, $14, $15, $16, $17, $18)",
        );
        let query = bind_records(query.bind(deadline.0), &inserts, &self.padding)
            .bind(column(&inserts, |w| w.key.namespace.as_str()))
            .bind(column(&inserts, |w| w.key.tenant.as_str()))
            .bind(column(&inserts, |w| w.key.operation.as_str()))
            .bind(column(&inserts, |w| w.key.key.as_str()));
        let query = bind_records(query, &updates, &self.padding)
            .bind(column(&updates, |w| w.expected_version));
        let missed = self.committed(query).await?;
        Ok(missed.into_iter().flatten().map(sql::hash_of).collect())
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
