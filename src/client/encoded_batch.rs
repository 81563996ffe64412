//! A `BatchRequest` encoded from borrowed calls, so that one can be sent again without a copy of each.

use bytes::Bytes;
use http::uri::PathAndQuery;
use tonic::{Request, Response, Status, client::Grpc};

use super::Authorized;
use crate::proto::{BatchResponse, batch_call::Call, codec::Codec};

const PATH: &str = "/onceward.v1.IdempotencyService/Batch";

/// On the wire, a repeated message and its repeated encoding are the same.
#[derive(prost::Message)]
pub struct EncodedBatch {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    calls: Vec<Bytes>,
}

impl EncodedBatch {
    pub fn of<'a>(calls: impl Iterator<Item = &'a Call> + Clone) -> Self {
        let mut buffer = bytes::BytesMut::with_capacity(calls.clone().map(Call::encoded_len).sum());
        let encode = |call: &Call| {
            call.encode(&mut buffer);
            buffer.split().freeze()
        };
        Self {
            calls: calls.map(encode).collect(),
        }
    }

    pub async fn send(
        channel: Authorized,
        request: Request<Self>,
    ) -> Result<Response<BatchResponse>, Status> {
        let mut grpc = Grpc::new(channel);
        grpc.ready().await.map_err(Status::from_error)?;
        grpc.unary(request, PathAndQuery::from_static(PATH), Codec::default())
            .await
    }
}
