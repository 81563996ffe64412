//! An empty database for one test.

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, SqliteConnection};
use tempfile::TempDir;

use super::PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Sqlite,
    Postgres,
    MySql,
    MariaDb,
    Redis,
}

pub struct Database {
    pub engine: Engine,
    pub url: String,
    _folder: Option<TempDir>,
}

/// The server that the ignored tests run on. They fail without one.
pub fn server_url(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("set {variable} to a server for tests"))
}

pub async fn redis_connection(url: &str) -> redis::RedisResult<redis::aio::MultiplexedConnection> {
    let patient = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(Some(PATIENCE));
    redis::Client::open(url)?
        .get_multiplexed_async_connection_with_config(&patient)
        .await
}

impl Database {
    pub async fn new(engine: Engine) -> Self {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let (url, folder) = match engine {
            Engine::Sqlite => {
                let folder = tempfile::tempdir().unwrap();
                (
                    format!("sqlite://{}/keys.db", folder.path().display()),
                    Some(folder),
                )
            }
            Engine::Postgres => {
                // A schema is far cheaper than a database, and leaves extensions in reach.
                let server = server_url("ONCEWARD_TEST_POSTGRES_URL");
                let mut admin = PgConnection::connect(&server).await.unwrap();
                let create = AssertSqlSafe(format!("CREATE SCHEMA {name}"));
                sqlx::raw_sql(create).execute(&mut admin).await.unwrap();
                let mut url = url::Url::parse(&server).unwrap();
                url.query_pairs_mut()
                    .append_pair("options", &format!("-csearch_path={name}"));
                (url.into(), None)
            }
            Engine::MySql | Engine::MariaDb => {
                let server = server_url(match engine {
                    Engine::MySql => "ONCEWARD_TEST_MYSQL_URL",
                    _ => "ONCEWARD_TEST_MARIADB_URL",
                });
                let mut admin = MySqlConnection::connect(&server).await.unwrap();
                let create = AssertSqlSafe(format!("CREATE DATABASE {name}"));
                sqlx::raw_sql(create).execute(&mut admin).await.unwrap();
                let mut url = url::Url::parse(&server).unwrap();
                url.set_path(&name);
                (url.into(), None)
            }
            Engine::Redis => {
                let mut url = url::Url::parse(&server_url("ONCEWARD_TEST_REDIS_URL")).unwrap();
                url.query_pairs_mut().append_pair("prefix", &name);
                (url.into(), None)
            }
        };
        Self {
            engine,
            url,
            _folder: folder,
        }
    }

    pub async fn row_count(&self) -> i64 {
        let query = "SELECT count(*) FROM onceward_keys";
        match self.engine {
            Engine::Sqlite => {
                let mut db = SqliteConnection::connect(&self.url).await.unwrap();
                sqlx::query_scalar(query).fetch_one(&mut db).await.unwrap()
            }
            Engine::Postgres => {
                let mut db = PgConnection::connect(&self.url).await.unwrap();
                sqlx::query_scalar(query).fetch_one(&mut db).await.unwrap()
            }
            Engine::MySql | Engine::MariaDb => {
                let mut db = MySqlConnection::connect(&self.url).await.unwrap();
                sqlx::query_scalar(query).fetch_one(&mut db).await.unwrap()
            }
            Engine::Redis => {
                let (_, prefix) = self.url.rsplit_once("prefix=").unwrap();
                let mut db = redis_connection(&self.url).await.unwrap();
                let mut keys = redis::cmd("KEYS");
                keys.arg(format!("{prefix}:key:*"));
                let keys: Vec<String> = keys.query_async(&mut db).await.unwrap();
                keys.len() as i64
            }
        }
    }
}
