//! An empty database for one test.

use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Sqlite,
    Postgres,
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

impl Database {
    pub async fn new(engine: Engine) -> Self {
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
                let schema = format!("test_{}", uuid::Uuid::new_v4().simple());
                let mut admin = PgConnection::connect(&server).await.unwrap();
                let create = AssertSqlSafe(format!("CREATE SCHEMA {schema}"));
                sqlx::raw_sql(create).execute(&mut admin).await.unwrap();
                let mut url = url::Url::parse(&server).unwrap();
                url.query_pairs_mut()
                    .append_pair("options", &format!("-csearch_path={schema}"));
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
        }
    }
}
