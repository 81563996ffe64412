//! Spans reach an OTLP receiver, over either of its transports.

use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;
use serde_json::json;

use crate::{
    access::Site,
    support::{
        api::*,
        eventually,
        link::{Link, Mode},
        node::{Node, json_of},
        uuid,
    },
};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

/// Takes exports as gRPC or as HTTP, and returns its address and the spans so far.
async fn receiver() -> (String, Arc<Mutex<Vec<Span>>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, spans) = (
        listener.local_addr().unwrap(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let store = spans.clone();
    let export =
        hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
            let store = store.clone();
            async move {
                let prefix = if request.uri().path() == "/v1/traces" {
                    0
                } else {
                    5
                };
                let body = request.into_body().collect().await?.to_bytes();
                let resources = ExportTraceServiceRequest::decode(&body[prefix..])
                    .unwrap()
                    .resource_spans;
                store.lock().unwrap().extend(
                    resources
                        .into_iter()
                        .flat_map(|r| r.scope_spans)
                        .flat_map(|s| s.spans),
                );
                let done = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let reply = http_body_util::Full::new(bytes::Bytes::from(vec![0; prefix]));
                hyper::Result::Ok(http::Response::new(
                    reply.with_trailers(std::future::ready(Some(Ok(done)))),
                ))
            }
        });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (http, export) = (
                hyper_util::server::conn::auto::Builder::new(TokioExecutor::new()),
                export.clone(),
            );
            tokio::spawn(async move {
                http.serve_connection(TokioIo::new(stream), export)
                    .await
                    .ok()
            });
        }
    });
    (address.to_string(), spans)
}

#[tokio::test]
async fn a_span_continues_the_callers_trace_and_links_to_the_write() {
    for protocol in ["grpc", "http/protobuf"] {
        let (site, (address, spans)) = (Site::new(), receiver().await);
        let mut serve = site.serve(&["--log-format", "json", "--log-level", "debug"]);
        serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}"));
        let node = Node::start(serve.envs([
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_BSP_SCHEDULE_DELAY", "50"),
        ]))
        .await;
        let attempt = uuid();
        let id = json!({"tenant": "SECRET", "operation": "pay", "key": "SECRET"});
        let begin = json!({"id": id, "attemptId": attempt, "jsonPayload": "SECRET"}).to_string();
        let traced = node
            .post("IdempotencyService/Begin")
            .header("traceparent", format!("00-{TRACE}-{CALLER}-01"));
        assert_eq!(json_of(traced.body(begin)).await.0, 200);

        eventually("both spans arrive", async || {
            spans.lock().unwrap().len() == 2
        })
        .await;
        let spans = spans.lock().unwrap().clone();
        let named = |name: &str| spans.iter().find(|span| span.name == name).unwrap();
        let (rpc, write) = (
            named("onceward.v1.IdempotencyService/Begin"),
            named("store write"),
        );
        assert_eq!(
            (
                &*hex::encode(&rpc.trace_id),
                &*hex::encode(&rpc.parent_span_id)
            ),
            (TRACE, CALLER)
        );
        assert_eq!(
            rpc.links
                .iter()
                .map(|link| &link.span_id)
                .collect::<Vec<_>>(),
            [&write.span_id]
        );
        let outcome = rpc
            .attributes
            .iter()
            .find(|attribute| attribute.key == "onceward.outcome");
        assert!(format!("{outcome:?}").contains("\"miss\""));
        let everything = format!("{spans:?}");
        assert!(!everything.contains("SECRET") && !everything.contains(&attempt));
        assert!(
            node.log().contains(&format!(r#""trace_id":"{TRACE}""#)),
            "{}",
            node.log()
        );
    }
}

#[tokio::test]
async fn a_silent_collector_holds_up_neither_calls_nor_the_exit() {
    let (site, collector) = (Site::new(), Link::to(&receiver().await.0).await);
    collector.set(Mode::Silent);
    let mut serve = site.serve(&["--shutdown-timeout", "10m"]);
    serve.env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", collector.address),
    );
    // An export would hang for ten minutes, and the queue behind it overflows at once.
    serve.envs([
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "600000"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
    ]);
    let mut node = Node::start(&mut serve).await;
    for _ in 0..50 {
        TestKey::new(&node.client()).finish(body("")).await;
    }
    node.signal(Signal::SIGTERM);
    assert!(node.exit().await.success());
}
