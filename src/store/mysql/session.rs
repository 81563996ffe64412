//! A connection that behaves the same whatever the server's defaults are.

use sqlx::{
    AssertSqlSafe, Executor, FromRow,
    mysql::{MySqlConnectOptions, MySqlConnection, MySqlDatabaseError, MySqlRow},
};

use crate::store::{StoreError, connections::Connection, sql};

/// Read committed, because otherwise locking an absent row locks a gap, and batches deadlock.
/// MariaDB would turn a long `IN` list into a join, which locks rows in another order.
const SETTINGS: &str = "
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET SESSION autocommit = 1, completion_type = 'NO_CHAIN', sql_safe_updates = 0,
        sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', default_storage_engine = InnoDB,
        sql_select_limit = 18446744073709551615, wait_timeout = 2147483,
        innodb_lock_wait_timeout = 3, lock_wait_timeout = 3
        /*M! , in_predicate_conversion_threshold = 0 */";

pub const NOW: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', SYSDATE(6))";

/// Asked for outright, because `read_only` doesn't stop an administrator's writes.
const WRITABLE: &str = "CAST(@@read_only AS CHAR) IN ('0', 'OFF') AND NOT @@innodb_read_only";

const DUPLICATE_KEY: u16 = 1062;
const DEADLOCK: u16 = 1213;
const WRONG_VALUE_FOR_VARIABLE: u16 = 1231;

/// A statement that fails, and so stops those sent with it, on a server that takes no writes.
pub fn require_writable() -> String {
    require("TRUE", "")
}

/// The same, and it also fails with `complaint` unless `condition` holds. Only a stored program may
/// `SIGNAL`, so this gives a variable either the value that it has, or one that it can't take.
pub fn require(condition: &str, complaint: &str) -> String {
    format!(
        "SET SESSION sql_safe_updates =
            IF({WRITABLE}, IF({condition}, 'OFF', '{complaint}'), 'the database is read-only')"
    )
}

pub struct Session(pub MySqlConnection);

impl Connection for Session {
    type Options = MySqlConnectOptions;
    type Error = sqlx::Error;

    async fn open(options: &MySqlConnectOptions) -> sqlx::Result<Self> {
        let mut connection = MySqlConnection::open(options).await?;
        connection.execute(SETTINGS).await?;
        Ok(Self(connection))
    }

    fn rest(&mut self) {
        self.0.rest();
    }

    async fn end(self) {
        self.0.end().await;
    }
}

impl Session {
    /// Runs any number of statements in one round trip, and gives all their rows.
    pub async fn fetch<T>(&mut self, statements: String) -> sqlx::Result<Vec<T>>
    where
        T: for<'r> FromRow<'r, MySqlRow>,
    {
        let rows = self.0.fetch_all(AssertSqlSafe(statements)).await?;
        rows.iter().map(T::from_row).collect()
    }

    /// The same, for a count of the rows that they changed.
    pub async fn execute(&mut self, statements: String) -> sqlx::Result<u64> {
        let done = self.0.execute(AssertSqlSafe(statements)).await?;
        Ok(done.rows_affected())
    }
}

fn server_error(error: &sqlx::Error) -> Option<&MySqlDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

/// Another transaction got in the way of this one, which is not committed.
pub fn lost_race(error: &sqlx::Error) -> bool {
    server_error(error).is_some_and(|error| matches!(error.number(), DUPLICATE_KEY | DEADLOCK))
}

pub fn classify(error: sqlx::Error) -> StoreError {
    let Some(server) = server_error(&error) else {
        return sql::transport_error(&error);
    };
    let message = server.message().to_owned();
    let class = server.code().and_then(|code| code.get(..2));
    match (server.number(), class.unwrap_or_default()) {
        _ if lost_race(&error) => StoreError::Contended(message),
        (WRONG_VALUE_FOR_VARIABLE, _) => {
            let complaint = message.rsplit('\'').nth(1).unwrap_or(&message);
            StoreError::Unavailable(complaint.to_owned())
        }
        // An account's limits on connections and queries.
        (1203 | 1226, _) => StoreError::Unavailable(message),
        (_, "22") => StoreError::BadRow(message),
        // A host that may not connect, the log's format or a demand for TLS; a login, a database
        // or a privilege.
        (1130 | 1665 | 3159, _) | (_, "28" | "3D" | "42") => StoreError::Misconfigured(message),
        _ => StoreError::Unavailable(message),
    }
}
