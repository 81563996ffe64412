//! Accepts callers' connections. Unlike the server's, they know their peer and have no age limit,
//! because an event stream or a WebSocket may last for days.

use std::{
    convert::Infallible,
    net::IpAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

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

/// Hyper's own timeouts start only once it knows the protocol.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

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
    let mut http = auto::Builder::new(TokioExecutor::new());
    (http.http1().timer(TokioTimer::new()))
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(64 << 10);
    (http.http2().timer(TokioTimer::new()))
        .max_concurrent_streams(256)
        .max_header_list_size(64 << 10)
        .keep_alive_interval(Duration::from_secs(60));
    let asked = AtomicBool::new(false);
    let service = service_fn(|request| {
        asked.store(true, Relaxed);
        handle(request, &peer)
    });
    let mut served = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    let mut serving = pin!(async {
        if drain.run_until_cancelled(served.as_mut()).await.is_none() {
            served.as_mut().graceful_shutdown();
            served.await.ok();
        }
    });
    if timeout(FIRST_REQUEST_TIMEOUT, &mut serving).await.is_err() && asked.load(Relaxed) {
        serving.await;
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_connection_that_never_finishes_a_request_loses_its_place() {
    use tokio::io::AsyncWriteExt;

    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (sent, kept) in [("P", false), ("GET / HTTP/1.1\r\nHost: h\r\n\r\n", true)] {
        let mut caller = TcpStream::connect(socket.local_addr().unwrap())
            .await
            .unwrap();
        caller.write_all(sent.as_bytes()).await.unwrap();
        let (stream, address) = socket.accept().await.unwrap();
        stream.readable().await.unwrap();
        let peer = Arc::new(Peer {
            ip: address.ip(),
            ip_text: HeaderValue::from_static("127.0.0.1"),
            connections: Gauge::noop(),
            _place: Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap(),
        });
        let handle = |_, _: &Arc<Peer>| std::future::pending();
        let served = converse(stream, peer, handle, CancellationToken::new());
        assert_eq!(
            timeout(2 * IDLE_TIMEOUT, served).await.is_err(),
            kept,
            "{sent}"
        );
    }
}
