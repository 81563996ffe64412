//! OpenTelemetry spans, exported over OTLP in the background. Off without an endpoint.

use std::{env, time::Duration};

use anyhow::Context as _;
use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue, TraceId,
    propagation::{Extractor, TextMapPropagator},
    trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};
use tonic::Code;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Traces(Option<(SdkTracerProvider, SdkTracer)>);

/// One RPC's place in a trace.
#[derive(Clone, Default)]
pub struct Trace {
    /// Known from the caller's header even while no spans are exported.
    id: Option<TraceId>,
    /// Set only if the span is being recorded.
    pub span: Option<Context>,
}

impl Trace {
    /// For a log line.
    pub fn id(&self) -> Option<String> {
        self.id.map(|id| id.to_string())
    }

    pub fn annotate<const N: usize>(&self, attributes: impl FnOnce() -> [KeyValue; N]) {
        if let Some(context) = &self.span {
            context.span().set_attributes(attributes());
        }
    }

    pub fn end(&self, code: Code) {
        let Some(context) = &self.span else { return };
        let span = context.span();
        span.set_attribute(KeyValue::new("rpc.grpc.status_code", code as i64));
        if matches!(code, Code::Unavailable | Code::Internal | Code::Unknown) {
            span.set_status(Status::error(code.description()));
        }
        span.end();
    }
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}

impl Traces {
    /// Follows the standard `OTEL_*` variables.
    pub fn from_env() -> anyhow::Result<Self> {
        let var = |name: &str| {
            env::var(name)
                .unwrap_or_default()
                .trim()
                .to_ascii_lowercase()
        };
        let endpoints = [
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        ];
        if endpoints.iter().all(|name| var(name).is_empty())
            || var("OTEL_SDK_DISABLED") == "true"
            || var("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(Self(None));
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder().build();
        let exporter = exporter.context("the OTEL_EXPORTER_OTLP_* variables are not valid")?;
        let mut resource = Resource::builder()
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        if var("OTEL_SERVICE_NAME").is_empty()
            && !var("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=")
        {
            resource = resource.with_service_name("onceward");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build();
        let tracer = provider.tracer("onceward");
        Ok(Self(Some((provider, tracer))))
    }

    /// `name` is `package.Service/Method`.
    pub fn start_rpc(&self, name: &'static str, headers: &HeaderMap) -> Trace {
        if self.0.is_none() && !headers.contains_key("traceparent") {
            return Trace::default();
        }
        let mut context = TraceContextPropagator::new().extract(&Headers(headers));
        if let Some((_, tracer)) = &self.0 {
            let (service, method) = name.split_once('/').unwrap_or_default();
            let span = tracer
                .span_builder(name)
                .with_kind(SpanKind::Server)
                .with_attributes([
                    KeyValue::new("rpc.system", "grpc"),
                    KeyValue::new("rpc.service", service),
                    KeyValue::new("rpc.method", method),
                ]);
            context = context.with_span(span.start_with_context(tracer, &context));
        }
        let id = context.span().span_context().trace_id();
        let is_recording = context.span().is_recording();
        Trace {
            id: (id != TraceId::INVALID).then_some(id),
            span: is_recording.then_some(context),
        }
    }

    /// The span is a child of the first traced call, so that sampling keeps it, and all link to it.
    pub(super) fn start_write<'a>(
        &self,
        rows: usize,
        calls: impl Iterator<Item = &'a Context>,
    ) -> Option<Context> {
        let (_, tracer) = self.0.as_ref()?;
        let mut calls: Vec<&Context> = calls.collect();
        let span_id = |call: &Context| call.span().span_context().span_id().to_bytes();
        calls.sort_by_cached_key(|call| span_id(call));
        calls.dedup_by_key(|call| span_id(call));
        let parent = calls.first()?;
        let span = tracer
            .span_builder("store write")
            .with_kind(SpanKind::Client);
        let span = span.with_attributes([KeyValue::new("db.operation.batch.size", rows as i64)]);
        let write = parent.with_span(span.start_with_context(tracer, parent));
        for call in calls {
            call.span()
                .add_link(write.span().span_context().clone(), Vec::new());
        }
        Some(write)
    }

    /// Sends what is buffered, but waits only briefly for a collector that is down.
    pub async fn flush(&self) {
        if let Some((provider, _)) = &self.0 {
            let provider = provider.clone();
            let flush = move || provider.shutdown_with_timeout(FLUSH_TIMEOUT);
            if !matches!(tokio::task::spawn_blocking(flush).await, Ok(Ok(()))) {
                tracing::warn!("the last spans could not be exported");
            }
        }
    }
}
