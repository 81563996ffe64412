//! The one way in: routes a request, guards it, bounds it and measures it.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use tokio::time::Instant;
use tonic::{Code, Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    admin::Admin,
    body::{self, GRPC_PREFIX_BYTES, Protocol},
    caller::{self, Caller},
    errors,
    guard::Access,
    idempotency::Idempotency,
    json,
    method::Method,
    shape,
};
use crate::{
    budget::{self, Budget, Hold, Urgency},
    console,
    coordinator::Coordinator,
    domain::{Reason, Refusal},
    proto::{
        self, MAX_MESSAGE_BYTES, REASON_HEADER, admin_service_server::AdminServiceServer,
        idempotency_service_server::IdempotencyServiceServer,
    },
    telemetry::{Telemetry, Trace},
};

/// RPCs from their first byte until the last one of their reply has left.
const MAX_CALLS: usize = 32_000;

/// Health and reflection calls, which may stay open. Callers without a token can take these.
const MAX_STREAMS: usize = 4096;
const MAX_STREAM_REQUEST_BYTES: usize = 16 << 10;

/// Requests that are still arriving, and replies that have not all left.
const REQUEST_BYTES: usize = 24 << 20;
const REPLY_BYTES: usize = 24 << 20;

pub struct Gateway {
    access: Access,
    telemetry: Arc<Telemetry>,
    idempotency: IdempotencyServiceServer<Idempotency>,
    admin: AdminServiceServer<Admin>,
    /// Health and reflection.
    standard: Routes,
    calls: Budget,
    streams: Budget,
    requests: Budget,
    replies: Budget,
}

/// Measures an RPC when dropped, so that a cancelled one counts too.
struct Measure<'a> {
    telemetry: &'a Telemetry,
    method: &'static Method,
    started: Instant,
    trace: Trace,
    code: Code,
}

impl Drop for Measure<'_> {
    fn drop(&mut self) {
        let (method, code) = (self.method.name.as_str(), errors::names(self.code).grpc);
        let elapsed = self.started.elapsed();
        self.telemetry.metrics.rpc_ended(method, code, elapsed);
        self.trace.end(self.code);
        tracing::debug!(
            method,
            code,
            ?elapsed,
            trace_id = self.trace.id(),
            "answered"
        );
    }
}

impl Gateway {
    /// `health` holds the health service.
    pub fn new(
        coordinator: Arc<Coordinator>,
        access: Access,
        health: Routes,
        telemetry: Arc<Telemetry>,
    ) -> Result<Self, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let standard = health
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        let idempotency = Idempotency::new(coordinator.clone(), telemetry.clone());
        let admin = Admin::new(coordinator, telemetry.clone());
        Ok(Self {
            access,
            telemetry,
            idempotency: IdempotencyServiceServer::new(idempotency),
            admin: AdminServiceServer::new(admin),
            standard: standard.prepare(),
            calls: Budget::new(MAX_CALLS),
            streams: Budget::new(MAX_STREAMS),
            requests: Budget::new(REQUEST_BYTES),
            replies: Budget::new(REPLY_BYTES),
        })
    }

    pub async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (parts, body) = request.into_parts();
        if let Some(file) = console::respond(&parts) {
            return file;
        }
        let (status, message) = match (Method::at(parts.uri.path()), protocol(&parts)) {
            (Some(_), _) if parts.method != http::Method::POST => {
                (StatusCode::METHOD_NOT_ALLOWED, "RPCs are called with POST")
            }
            (Some(method), Some(protocol)) => return self.rpc(method, protocol, parts, body).await,
            (None, Some(Protocol::Grpc)) => {
                let answer = Box::pin(self.standard_rpc(parts, body)).await;
                return answer.unwrap_or_else(|refusal| Status::from(refusal).into_http());
            }
            // A web page can send other content types without asking first.
            (Some(_), None) => (
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send `content-type: application/json`, uncompressed, or use gRPC",
            ),
            (None, _) => (
                StatusCode::NOT_FOUND,
                "there is no such RPC; paths look like /onceward.v1.IdempotencyService/Begin",
            ),
        };
        Box::pin(body::discard(body)).await;
        let mut response = json::error(&Status::unimplemented(message));
        *response.status_mut() = status;
        response
    }

    async fn standard_rpc(&self, parts: Parts, body: Incoming) -> Result<Response<Body>, Refusal> {
        // Probes and load balancers hold no token.
        if !parts.uri.path().starts_with("/grpc.health.v1.Health/") {
            self.access.authenticate(&parts)?;
        }
        let slot = self
            .streams
            .hold("", 1, Urgency::Highest)
            .ok_or_else(|| Refusal::overloaded("open streams"))?;
        let body = Body::new(Limited::new(body, MAX_STREAM_REQUEST_BYTES));
        let Ok(response) = self
            .standard
            .clone()
            .oneshot(Request::from_parts(parts, body))
            .await;
        Ok(holding(response, slot, None))
    }

    async fn rpc(
        &self,
        method: &'static Method,
        protocol: Protocol,
        parts: Parts,
        body: Incoming,
    ) -> Response<Body> {
        let mut measure = Measure {
            telemetry: &self.telemetry,
            method,
            started: Instant::now(),
            trace: Trace::default(),
            code: Code::Cancelled,
        };
        let mut body = Some(body);
        let status = match self.serve(protocol, parts, &mut body, &mut measure).await {
            Ok(response) => {
                measure.code = Code::Ok;
                return response;
            }
            Err(status) => status,
        };
        measure.code = status.code();
        match status
            .metadata()
            .get(REASON_HEADER)
            .map(|reason| reason.to_str())
        {
            Some(Ok("OVERLOADED")) => self.telemetry.metrics.overloaded_calls.increment(1),
            Some(Ok("STORE_UNAVAILABLE")) => self.telemetry.metrics.unavailable_calls.increment(1),
            _ => {}
        }
        match (protocol, body) {
            (Protocol::Grpc, _) => status.into_http(),
            (Protocol::Json, unread) => {
                if let Some(unread) = unread {
                    Box::pin(body::discard(unread)).await;
                }
                json::error(&status)
            }
        }
    }

    async fn serve(
        &self,
        protocol: Protocol,
        parts: Parts,
        body: &mut Option<Incoming>,
        measure: &mut Measure<'_>,
    ) -> Result<Response<Body>, Status> {
        let method = measure.method;
        let principal = self.access.authenticate(&parts)?;
        if method.is_admin && !principal.admin {
            return Err(Reason::PermissionDenied
                .because("this token lacks the admin role")
                .into());
        }
        let owner = principal.name.as_str();
        let urgency = if method.finishes_work {
            Urgency::Highest
        } else {
            Urgency::High
        };
        let slot = self.calls.hold(owner, 1, urgency);
        let slot = slot.ok_or_else(|| Refusal::overloaded("calls under way"))?;
        let (request_room, reply_room) = (
            self.requests.open(owner),
            Arc::new(self.replies.open(owner)),
        );
        if !method.finishes_work && !reply_room.grow(0, Urgency::Highest) {
            return Err(Refusal::overloaded("replies that are not being read").into());
        }
        measure.trace = self
            .telemetry
            .traces
            .start_rpc(&method.full_name, &parts.headers);
        let caller = Caller {
            principal,
            started: measure.started,
            timeout: caller::parse_timeout(&parts.headers)?,
            trace: measure.trace.clone(),
            reply_room: reply_room.clone(),
        };
        // A call may wait for a minute, so it keeps neither its headers nor its body meanwhile.
        let mut request = Request::new(());
        *request.uri_mut() = parts.uri;
        request.extensions_mut().insert(caller);
        let encoding = parts.headers.get("grpc-encoding").cloned();
        request
            .headers_mut()
            .extend(encoding.map(|value| (GRPC_ENCODING, value)));
        drop((parts.headers, parts.extensions));

        let unread = body.as_mut().expect("the body is read once");
        let content = body::read(unread, protocol, method, request_room).await?;
        *body = None;
        let frame = to_grpc_frame(content, protocol, method)?;
        let request = request.map(|()| Full::new(frame));
        let answered: Result<_, Infallible> = if method.is_admin {
            self.admin.clone().oneshot(request).await
        } else {
            self.idempotency.clone().oneshot(request).await
        };
        let Ok(mut response) = answered;
        if let Some(status) = response.extensions_mut().remove::<Status>() {
            return Err(reword_decode_error(status));
        }
        if protocol == Protocol::Json {
            response = Box::pin(json::reply(response.into_body(), &method.output)).await?;
        }
        Ok(holding(response, slot, Some(reply_room)))
    }
}

const GRPC_ENCODING: header::HeaderName = header::HeaderName::from_static("grpc-encoding");

fn protocol(request: &Parts) -> Option<Protocol> {
    let content_type = request.headers.get(header::CONTENT_TYPE)?.to_str().ok()?;
    let media_type = content_type.split(';').next()?.trim();
    let is = |name: &str| media_type.eq_ignore_ascii_case(name);
    let encoding = request.headers.get(header::CONTENT_ENCODING);
    if is("application/grpc") || is("application/grpc+proto") {
        Some(Protocol::Grpc)
    } else if is("application/json") && encoding.is_none_or(|encoding| encoding == "identity") {
        Some(Protocol::Json)
    } else {
        None
    }
}

fn to_grpc_frame(content: Bytes, protocol: Protocol, method: &Method) -> Result<Bytes, Refusal> {
    if protocol == Protocol::Grpc {
        if let Some(([0, ..], message)) = content.split_first_chunk::<GRPC_PREFIX_BYTES>() {
            shape::check_protobuf(message, &method.input)?;
        }
        return Ok(content);
    }
    let frame = body::grpc_frame(&json::parse(&content, &method.input)?);
    if frame.len() > GRPC_PREFIX_BYTES + MAX_MESSAGE_BYTES {
        return Err(body::too_large(method));
    }
    Ok(frame)
}

/// No handler answers INTERNAL, so that code is tonic's word for a request that it can't decode.
fn reword_decode_error(status: Status) -> Status {
    match status.code() {
        Code::Internal => Refusal::invalid(status.message().to_owned()).into(),
        _ => status,
    }
}

/// Keeps the call's place, and room for its reply, until the last byte has left the connection's buffers.
fn holding(response: Response<Body>, slot: Hold, room: Option<Arc<Hold>>) -> Response<Body> {
    let holds = Arc::new((slot, room));
    let tie = move |data: Bytes| {
        if let (_, Some(room)) = &*holds {
            room.set(data.len());
        }
        budget::tie(data, holds.clone())
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&tie))))
}
