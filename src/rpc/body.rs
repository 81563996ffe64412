//! Reads a request's body within a size limit, a time limit and the memory budget.

use std::time::Duration;

use bytes::Bytes;
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tonic::Status;

use super::{errors::Failure, method::Method};
use crate::{
    budget::{Hold, Urgency},
    domain::{Reason, Refusal},
    proto::{MAX_MESSAGE_BYTES, frame},
};

/// Base64 and escapes make JSON longer than the message that it stands for.
const MAX_JSON_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// Holds a usual batch.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Json,
}

pub fn too_large(method: &Method) -> Refusal {
    if method.input.get_field_by_name("response").is_some() {
        Reason::ResponseTooLarge.because("response is over 1 MiB; send a summary with body_omitted")
    } else {
        Refusal::invalid("the request is over 4 MiB; send less in one call")
    }
}

pub async fn read(
    body: &mut Incoming,
    protocol: Protocol,
    method: &Method,
    hold: Hold,
) -> Result<Bytes, Failure> {
    let limit = match protocol {
        Protocol::Grpc => frame::PREFIX_BYTES + MAX_MESSAGE_BYTES,
        Protocol::Json => MAX_JSON_BYTES,
    };
    let mut announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let mut buffer = Vec::new();
    let read_all = async {
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Status::cancelled("the request was cut short"))?;
            let Ok(data) = frame.into_data() else {
                continue;
            };
            if buffer.is_empty() {
                if body.is_end_stream() && data.len() <= limit {
                    return Ok(data);
                }
                if protocol == Protocol::Grpc {
                    announced = frame::announced_bytes(&data).unwrap_or(announced);
                }
            }
            // All that is announced is taken at once, so that large requests don't fail together.
            let needed = announced.max(buffer.len() + data.len());
            if needed > limit {
                return Err(too_large(method).into());
            }
            if needed > buffer.capacity() {
                let capacity = needed.max(2 * buffer.capacity()).min(limit);
                let urgency = match capacity {
                    ..=SMALL_REQUEST_BYTES => Urgency::Highest,
                    _ if method.finishes_work => Urgency::High,
                    _ => Urgency::Low,
                };
                if !hold.grow(capacity - buffer.capacity(), urgency) {
                    return Err(Refusal::overloaded("large requests").into());
                }
                buffer.reserve_exact(capacity - buffer.len());
            }
            buffer.extend_from_slice(&data);
        }
        Ok(std::mem::take(&mut buffer).into())
    };
    let read = tokio::time::timeout(READ_TIMEOUT, read_all).await;
    read.unwrap_or_else(|_| {
        Err(Status::deadline_exceeded("the request took over 10 s to arrive").into())
    })
}

/// Reads and drops the rest. Many clients see an early answer only once they have sent everything.
pub async fn discard(mut body: Incoming) {
    let drain = async {
        let mut bytes = 0;
        while bytes < 4 * MAX_JSON_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            bytes += frame.data_ref().map_or(0, Bytes::len);
        }
    };
    tokio::time::timeout(Duration::from_secs(1), drain)
        .await
        .ok();
}
