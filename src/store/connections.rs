//! Connections with a deadline on every use.
//!
//! sqlx's pool pings a connection on each return, which is a second round trip for every write, and
//! hangs on a silent server. Here a connection is kept only after a use that ended well.

use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Result, StoreError, WRITE_WINDOW};

const TIMEOUT: Duration = WRITE_WINDOW.saturating_add(Duration::from_millis(250));

/// A driver's connection.
pub trait Connection: Sized + Send {
    type Options: Send + Sync;
    type Error;

    fn open(options: &Self::Options) -> impl Future<Output = Result<Self, Self::Error>> + Send;

    /// Frees what an idle connection doesn't need.
    fn rest(&mut self) {}

    fn end(self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

pub struct Connections<C: Connection> {
    options: C::Options,
    slots: Semaphore,
    idle: Mutex<Vec<C>>,
    classify: fn(C::Error) -> StoreError,
}

impl<C: Connection> Connections<C> {
    pub fn new(options: C::Options, limit: usize, classify: fn(C::Error) -> StoreError) -> Self {
        Self {
            options,
            slots: Semaphore::new(limit),
            idle: Mutex::default(),
            classify,
        }
    }

    /// A connection of the caller's own, for work that may take long.
    pub async fn connect(&self) -> Result<C> {
        within_timeout(async { C::open(&self.options).await.map_err(self.classify) }).await
    }

    /// The `&'a ()` tells the compiler that `work` may borrow from its caller as well.
    pub async fn run<'a, T>(
        &self,
        work: impl for<'c> FnOnce(&'c mut C, &'c &'a ()) -> BoxFuture<'c, Result<T, C::Error>>,
    ) -> Result<T> {
        let attempt = async {
            let _slot = self.slots.acquire().await;
            let idle = self.idle.lock().pop();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let value = work(&mut connection, &&()).await.map_err(self.classify)?;
            connection.rest();
            self.idle.lock().push(connection);
            Ok(value)
        };
        let result = within_timeout(attempt).await;
        if let Err(StoreError::Unavailable(_)) = result {
            // The others most likely lead to the same restarted, silent or demoted server.
            self.idle.lock().clear();
        }
        result
    }

    pub async fn close(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        for connection in idle {
            tokio::time::timeout(TIMEOUT, connection.end()).await.ok();
        }
    }
}

pub async fn within_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent =
        |_| StoreError::Unavailable(format!("the database gave no answer within {TIMEOUT:?}"));
    tokio::time::timeout(TIMEOUT, work).await.map_err(silent)?
}

/// A certificate that is refused stays refused, unlike other failures of the network.
pub fn is_tls_failure(error: &std::io::Error) -> bool {
    (error.get_ref()).is_some_and(|inner| inner.is::<rustls::Error>())
}
