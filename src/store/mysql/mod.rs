//! MySQL and MariaDB, shared by any number of replicas.

mod session;
mod statements;

use async_trait::async_trait;
use foldhash::HashMap;
use sqlx::{
    ConnectOptions, FromRow,
    migrate::{Migrate, Migrator},
    mysql::{MySqlConnectOptions, MySqlRow, MySqlSslMode},
};
use uuid::Uuid;

use self::session::{NOW, Session, classify, lost_race, require, require_writable};
use super::{
    Loaded, Page, Result, Risks, Scan, Store, StoreError, Unfinished, Write,
    connections::Connections, location, sql,
};
use crate::domain::{KeyHash, Time};

const WRITERS: usize = 3;

const URL_PARAMETERS: [&str; 5] = ["ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "socket"];

pub struct MySql {
    /// One for each writer, the clock and the waiters' poll, made as they are needed.
    calls: Connections<Session>,
    /// Listing and sweeping can't take a connection from a call.
    chores: Connections<Session>,
}

impl MySql {
    pub fn open(url: &str) -> Result<Self> {
        let url = location::parse(url, &URL_PARAMETERS)?;
        let mut options = MySqlConnectOptions::from_url(&url).map_err(location::invalid)?;
        // In these modes sqlx would ignore the CA, and take any certificate.
        if url.query_pairs().any(|(name, _)| name == "ssl-ca")
            && matches!(
                options.get_ssl_mode(),
                MySqlSslMode::Preferred | MySqlSslMode::Required
            )
        {
            options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
        }
        if options.get_database().is_none() {
            return Err(location::invalid("it needs a /DATABASE after the host"));
        }
        Ok(Self {
            calls: Connections::new(options.clone(), 128, classify),
            chores: Connections::new(options, 3, classify),
        })
    }

    /// The lock ends with the connection. sqlx's own lock is not taken on MariaDB.
    async fn migrate(&self) -> Result<()> {
        let mut db = self.chores.connect().await?;
        let locked = "GET_LOCK(LEFT(CONCAT('onceward ', DATABASE()), 64), 60)";
        let lock = require(locked, "another migration is running");
        db.execute(lock).await.map_err(classify)?;
        let failed = |error| sql::migration_error(error, classify);
        let table = db.0.ensure_migrations_table("onceward_migrations");
        table.await.map_err(failed)?;
        // sqlx would refuse to go on after a migration that was cut short. Ours can run again.
        let forget = "DELETE FROM onceward_migrations WHERE NOT success";
        db.execute(forget.to_owned()).await.map_err(classify)?;
        let migrator = migrator();
        let migrated = migrator.run_direct(None, &mut db.0, false);
        migrated.await.map_err(failed)
    }
}

fn migrator() -> Migrator {
    sql::configure(sqlx::migrate!("migrations/mysql"))
}

async fn fetch<T>(connections: &Connections<Session>, statements: String) -> Result<Vec<T>>
where
    T: for<'r> FromRow<'r, MySqlRow> + Send + 'static,
{
    (connections.run(|db, _| Box::pin(db.fetch(statements)))).await
}

fn only<T>(rows: Vec<T>) -> Result<T> {
    let missing = || StoreError::Unavailable("the database returned no row".to_owned());
    rows.into_iter().next().ok_or_else(missing)
}

async fn try_write(
    db: &mut Session,
    writes: &[Write<'_>],
    deadline: Time,
) -> sqlx::Result<Vec<KeyHash>> {
    let stored: Vec<(Uuid, i64)> = db.fetch(statements::lock(writes)).await?;
    let stored: HashMap<_, _> = stored.into_iter().collect();
    let (hits, missed): (Vec<_>, Vec<_>) = writes.iter().partition(|write| {
        stored.get(&sql::id_of(write.key.hash)).copied() == write.expected_version
    });
    for packet in statements::commit(&hits, deadline) {
        db.execute(packet).await?;
    }
    Ok(missed.iter().map(|write| write.key.hash).collect())
}

#[async_trait]
impl Store for MySql {
    fn writers(&self) -> usize {
        WRITERS
    }

    async fn prepare(&self, migrate: bool) -> Result<Risks> {
        let facts = format!(
            "{}; SELECT COUNT(*), @@innodb_flush_log_at_trx_commit IN (1, 3),
                NOT @@log_bin OR @@sync_binlog = 1, @@max_allowed_packet >= {},
                NOT @@log_bin OR @@binlog_format <> 'STATEMENT'
            FROM information_schema.tables
            WHERE table_schema = DATABASE() AND table_name = 'onceward_migrations'",
            require_writable(),
            statements::MIN_PACKET_BYTES,
        );
        let (has_schema, syncs_log, syncs_binlog, fits_packets, logs_rows): (
            bool,
            bool,
            bool,
            bool,
            bool,
        ) = only(fetch(&self.chores, facts).await?)?;
        for (holds, remedy) in [
            (fits_packets, "set max_allowed_packet to at least 4M"),
            (logs_rows, "set binlog_format to ROW or MIXED"),
        ] {
            if !holds {
                return Err(StoreError::Misconfigured(remedy.to_owned()));
            }
        }
        let mut applied = Vec::new();
        if has_schema {
            let rows: Vec<(i64,)> = fetch(&self.chores, sql::APPLIED.to_owned()).await?;
            applied.extend(rows.into_iter().map(|(version,)| version));
        }
        match (sql::is_current(&migrator(), &applied), migrate) {
            (true, _) => {}
            (false, true) => sql::migrate_in_time(self.migrate()).await?,
            (false, false) => return Err(sql::schema_is_behind()),
        }
        Ok(Risks {
            crash: (!syncs_log)
                .then_some("innodb_flush_log_at_trx_commit is not 1")
                .or((!syncs_binlog).then_some("sync_binlog is not 1")),
            failover: Some("MySQL's replicas may lag, and onceward can't tell whether yours do"),
        })
    }

    async fn now(&self) -> Result<Time> {
        let query = format!("{}; SELECT {NOW}", require_writable());
        let (micros,) = only(fetch(&self.calls, query).await?)?;
        Ok(Time(micros))
    }

    async fn load(&self, keys: &[KeyHash], budget_bytes: usize) -> Result<Vec<(KeyHash, Loaded)>> {
        sql::loaded(fetch(&self.calls, statements::load(keys, budget_bytes)).await?)
    }

    async fn write(&self, writes: &[Write<'_>], deadline: Time) -> Result<Vec<KeyHash>> {
        let written = self.calls.run(|db, _| {
            Box::pin(async move {
                // Each lost race is another writer's progress, and the connection's timeout ends this.
                loop {
                    match try_write(db, writes, deadline).await {
                        Err(error) if lost_race(&error) => db.execute("ROLLBACK".into()).await?,
                        done => return done,
                    };
                }
            })
        });
        written.await
    }

    async fn scan(&self, scan: &Scan) -> Result<Page> {
        let plan = sql::ScanPlan::of(scan);
        let mut stride_end = None;
        if plan.by_stride {
            let mut found = fetch(&self.chores, statements::stride_end(plan.first_id)).await?;
            stride_end = found.pop().map(|(id,)| id);
        }
        let query = statements::scan(scan, &plan, stride_end.unwrap_or(Uuid::max()));
        sql::page(scan, fetch(&self.chores, query).await?, stride_end)
    }

    async fn count_unfinished(&self, now: Time) -> Result<Vec<Unfinished>> {
        let rows = fetch(&self.chores, statements::count_unfinished(now)).await?;
        Ok(sql::unfinished(rows))
    }

    async fn sweep(&self, before: Time, limit: usize) -> Result<usize> {
        let ids: Vec<(Uuid,)> = fetch(&self.chores, statements::expired(before, limit)).await?;
        if ids.is_empty() {
            return Ok(0);
        }
        let delete = statements::delete(ids.into_iter().map(|(id,)| sql::hash_of(id)), before);
        let deleted = self.chores.run(|db, _| Box::pin(db.execute(delete)));
        Ok(usize::try_from(deleted.await?).unwrap_or(limit))
    }

    async fn close(&self) {
        tokio::join!(self.calls.close(), self.chores.close());
    }
}
