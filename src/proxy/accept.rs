//! Accepts callers' connections. Unlike the server's, they know their peer and have no age limit,
//! because an event stream or a WebSocket may last for days.

use std::{convert::Infallible, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use axum::response::Response;
use http::{HeaderValue, Request};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use metrics::Gauge;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Longer than gateways keep an idle connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(60);

/// One connection's other end. It counts against the limit for as long as it is held.
pub struct Peer {
    pub ip: IpAddr,
    pub ip_text: HeaderValue,
    connections: Gauge,
    _place: OwnedSemaphorePermit,
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.connections.decrement(1);
    }
}

/// Serves until `drain` is cancelled and the requests under way are answered.
pub async fn serve<F, R>(
    socket: TcpListener,
    limit: usize,
    connections: Gauge,
    handle: F,
    drain: CancellationToken,
) where
    F: Fn(Request<Incoming>, &Arc<Peer>) -> R + Clone + Send + Sync + 'static,
    R: Future<Output = Result<Response, Infallible>> + Send + 'static,
{
    let (places, open) = (Arc::new(Semaphore::new(limit)), TaskTracker::new());
    // Past the limit, connections wait in the kernel's backlog.
    let next = async || (places.clone().acquire_owned().await, socket.accept().await);
    while let Some((Ok(place), accepted)) = drain.run_until_cancelled(next()).await {
        match accepted {
            Ok((stream, address)) => {
                let ip = address.ip().to_canonical();
                connections.increment(1);
                let peer = Peer {
                    ip,
                    ip_text: ip.to_string().try_into().expect("an address is ASCII"),
                    connections: connections.clone(),
                    _place: place,
                };
                open.spawn(converse(
                    stream,
                    Arc::new(peer),
                    handle.clone(),
                    drain.child_token(),
                ));
            }
            Err(error) => {
                tracing::warn!(%error, "accepting failed; is `ulimit -n` too low?");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
    drop(socket);
    open.close();
    open.wait().await;
}

async fn converse<F, R>(stream: TcpStream, peer: Arc<Peer>, handle: F, drain: CancellationToken)
where
    F: Fn(Request<Incoming>, &Arc<Peer>) -> R + Send + Sync + 'static,
    R: Future<Output = Result<Response, Infallible>> + Send + 'static,
{
    stream.set_nodelay(true).ok();
    let mut first_byte = [0];
    let spoke = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first_byte));
    if !matches!(drain.run_until_cancelled(spoke).await, Some(Ok(_))) {
        return;
    }
    let mut http = auto::Builder::new(TokioExecutor::new());
    (http.http1().timer(TokioTimer::new()))
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(64 << 10);
    (http.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(256)
        .max_header_list_size(64 << 10)
        .keep_alive_interval(Duration::from_secs(60));
    let service = service_fn(|request| handle(request, &peer));
    let mut served = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    if drain.run_until_cancelled(served.as_mut()).await.is_none() {
        served.as_mut().graceful_shutdown();
        served.await.ok();
    }
}
