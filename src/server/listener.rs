//! Accepts connections and serves HTTP/1.1 and 2 on them, within limits on their number and age.

use std::{convert::Infallible, hash::BuildHasher, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use metrics::Gauge;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream, lookup_host},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use crate::{proto::CONNECTION_WINDOW_BYTES, reload::Reloading};

/// High, because waiting Begins that filled a connection would keep out the Complete they wait for.
const MAX_STREAMS_PER_CONNECTION: u32 = 16_384;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// An old connection has this long to finish its calls, which outlasts the longest wait.
const AGE_GRACE: Duration = Duration::from_secs(75);

/// Of a name's addresses, IPv4 ones come first.
pub async fn resolve(flag: &str, address: &str) -> Result<SocketAddr> {
    let resolved = lookup_host(address)
        .await
        .ok()
        .and_then(|found| found.min());
    resolved.with_context(|| format!("{flag} must be HOST:PORT, such as 127.0.0.1:8000"))
}

pub fn bind(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // The usual backlog of 128 drops connections when a fleet reconnects at once.
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address} ({flag})"))
}

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<Reloading<ServerConfig>>,
    pub max_connections: usize,
    pub max_age: Duration,
    pub connections: Gauge,
}

impl Listener {
    /// Serves until `drain` is cancelled and the calls under way are answered.
    pub async fn serve<F, R>(self, handler: F, drain: CancellationToken)
    where
        F: Fn(Request<Incoming>) -> R + Clone + Send + Sync + 'static,
        R: Future<Output = Response<Body>> + Send + 'static,
    {
        let http = Arc::new(http_settings());
        let (mut open, mut warned) = (JoinSet::new(), None);
        loop {
            self.connections.set(open.len() as f64);
            let accepted = tokio::select! {
                biased;
                () = drain.cancelled() => break,
                Some(_) = open.join_next() => continue,
                accepted = self.socket.accept() => accepted,
            };
            match accepted {
                Ok((stream, peer)) if open.len() < self.max_connections => {
                    let connection = Connection {
                        http: http.clone(),
                        max_age: spread(self.max_age, peer),
                        drain: drain.clone(),
                    };
                    let tls = self
                        .tls
                        .as_ref()
                        .map(|tls| TlsAcceptor::from(tls.load_full()));
                    open.spawn(connection.open(stream, tls, handler.clone()));
                }
                Ok(_) => {
                    if warned.is_none_or(|at: Instant| at.elapsed() > WARNING_INTERVAL) {
                        warned = Some(Instant::now());
                        tracing::warn!("closing new connections, because {} are open", open.len());
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
        drop(self.socket);
        while open.join_next().await.is_some() {}
    }
}

/// Up to a tenth shorter, so that callers who connected together don't reconnect together.
fn spread(age: Duration, peer: SocketAddr) -> Duration {
    let step = foldhash::fast::RandomState::default().hash_one(peer) % 100;
    age - age / 1000 * step as u32
}

fn http_settings() -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(32 << 10);
    http.http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        // A caller whose calls all time out resets them all, and must keep its connection.
        .max_pending_accept_reset_streams(MAX_STREAMS_PER_CONNECTION as usize)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // Holds a usual batch, and stops a large request early if it is refused.
        .initial_stream_window_size(256 << 10)
        .max_header_list_size(16 << 10)
        .auto_date_header(false)
        .keep_alive_interval(Duration::from_secs(30))
        .keep_alive_timeout(Duration::from_secs(20));
    http
}

struct Connection {
    http: Arc<auto::Builder<TokioExecutor>>,
    max_age: Duration,
    drain: CancellationToken,
}

impl Connection {
    async fn open<F, R>(self, stream: TcpStream, tls: Option<TlsAcceptor>, handler: F)
    where
        F: Fn(Request<Incoming>) -> R + Send + Sync + 'static,
        R: Future<Output = Response<Body>> + Send + 'static,
    {
        // A peer that says nothing must not keep its place.
        let handshake = timeout(HANDSHAKE_TIMEOUT, async {
            stream.set_nodelay(true)?;
            let stream: Box<dyn Stream> = match tls {
                Some(tls) => Box::new(tls.accept(stream).await?),
                None => stream.peek(&mut [0]).await.map(|_| Box::new(stream))?,
            };
            std::io::Result::Ok(stream)
        });
        let stream = match self.drain.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => stream,
            Some(Ok(Err(error))) => return tracing::debug!(%error, "a handshake failed"),
            _ => return,
        };
        let service = service_fn(move |request| {
            futures_util::FutureExt::map(handler(request), Ok::<_, Infallible>)
        });
        let served = self
            .http
            .serve_connection_with_upgrades(TokioIo::new(stream), service);
        let mut served = std::pin::pin!(served);
        tokio::select! {
            _ = served.as_mut() => return,
            _ = timeout(self.max_age, self.drain.cancelled()) => {}
        }
        served.as_mut().graceful_shutdown();
        timeout(AGE_GRACE, served).await.ok();
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
