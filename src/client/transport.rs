//! Sends one RPC, with the token and a deadline.

use std::time::Duration;

use tonic::{
    Code, Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
};

use super::{CallError, TraceContext, balancer::Balancer, encoded_batch::EncodedBatch};
use crate::proto::{
    self, batch_call::Call, batch_result::Result as Reply,
    idempotency_service_client::IdempotencyServiceClient,
};

/// A channel that sends the client's token.
pub type Authorized = InterceptedService<Balancer, Bearer>;

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Bearer {
    pub fn new(token: Option<&str>) -> Option<Self> {
        let Some(token) = token else {
            return Some(Self(None));
        };
        let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim())).ok()?;
        value.set_sensitive(true);
        Some(Self(Some(value)))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request
                .metadata_mut()
                .insert("authorization", value.clone());
        }
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Transport {
    pub channel: Authorized,
    pub timeout: Duration,
}

/// How long a call asks the server to hold it.
pub fn wait_of(call: &Call) -> Duration {
    match call {
        Call::Begin(begin) => begin
            .wait
            .and_then(|wait| wait.try_into().ok())
            .unwrap_or_default(),
        _ => Duration::ZERO,
    }
}

fn request<T>(message: T, timeout: Duration, trace: Option<&TraceContext>) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(timeout.min(Duration::from_hours(24)));
    if let Some(trace) = trace {
        trace.inject(request.metadata_mut());
    }
    request
}

/// The channel's own deadline starts only once it has a connection.
async fn within<T>(
    timeout: Duration,
    rpc: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, CallError> {
    match tokio::time::timeout(timeout, rpc).await {
        Ok(reply) => Ok(reply?.into_inner()),
        Err(_) => Err(CallError::new(
            Code::DeadlineExceeded,
            format!("the server gave no answer within {timeout:?}"),
        )),
    }
}

impl Transport {
    pub async fn alone(
        &self,
        call: Call,
        trace: Option<&TraceContext>,
    ) -> Result<Reply, CallError> {
        let timeout = self.timeout.saturating_add(wait_of(&call));
        let mut stub = IdempotencyServiceClient::new(self.channel.clone());
        macro_rules! send {
            ($method:ident, $request:expr) => {
                within(
                    timeout,
                    Box::pin(stub.$method(request($request, timeout, trace))),
                )
                .await?
            };
        }
        Ok(match call {
            Call::Begin(request) => Reply::Begin(send!(begin, request)),
            Call::Complete(request) => Reply::Complete(send!(complete, request)),
            Call::Fail(request) => Reply::Fail(send!(fail, request)),
            Call::Extend(request) => Reply::Extend(send!(extend, request)),
            Call::Lookup(request) => Reply::Lookup(send!(lookup, request)),
        })
    }

    pub async fn batch<'a>(
        &self,
        calls: impl ExactSizeIterator<Item = &'a Call> + Clone,
        trace: Option<&TraceContext>,
    ) -> Result<Vec<Result<Reply, CallError>>, CallError> {
        let size = calls.len();
        let request = request(EncodedBatch::of(calls), self.timeout, trace);
        let reply = EncodedBatch::send(self.channel.clone(), request);
        let results = within(self.timeout, reply).await?.results;
        if results.len() != size {
            return Err(CallError::bad_reply());
        }
        let split = |result: proto::BatchResult| match result.result {
            Some(Reply::Error(error)) => Err(error.into()),
            reply => reply.ok_or_else(CallError::bad_reply),
        };
        Ok(results.into_iter().map(split).collect())
    }
}
