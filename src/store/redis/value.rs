//! How a row is laid out in a Redis string. This is the storage format.
//!
//! Eight bytes of version, four of the response's length, the [`Head`], and the response. Scripts
//! can so check a version, or leave a response out, without reading the whole.

use prost::Message;

use crate::{
    domain::{Key, KeyHash, Record},
    store::{
        Loaded, Result,
        row::{self, Columns, corrupt},
    },
};

#[derive(Message)]
struct Head {
    #[prost(int64, tag = "1")]
    due_at: i64,
    #[prost(int32, tag = "2")]
    state: i32,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "4")]
    tenant: String,
    #[prost(string, tag = "5")]
    operation: String,
    #[prost(string, tag = "6")]
    key: String,
    #[prost(bytes = "vec", tag = "7")]
    details: Vec<u8>,
}

pub fn encode(key: &Key, record: &Record) -> Vec<u8> {
    let head = Head {
        due_at: record.due_at.0,
        state: row::state_code(record.state).into(),
        namespace: key.namespace.clone(),
        tenant: key.tenant.clone(),
        operation: key.operation.clone(),
        key: key.key.clone(),
        details: row::encode_details(record),
    };
    let length = u32::try_from(record.response.len()).expect("a response is far below 4 GiB");
    [
        &record.version.to_be_bytes()[..],
        &length.to_be_bytes(),
        &head.encode_to_vec(),
        &record.response,
    ]
    .concat()
}

/// Takes a whole value, or its version alone.
pub fn decode_loaded(hash: KeyHash, value: &[u8]) -> Result<Loaded> {
    if let Ok(version) = value.try_into().map(i64::from_be_bytes) {
        return Ok(Loaded::Deferred { version });
    }
    let length = value.get(8..).and_then(<[u8]>::first_chunk);
    let length = u32::from_be_bytes(*length.ok_or_else(corrupt)?) as usize;
    let (front, response) = value.split_at(value.len().checked_sub(length).ok_or_else(corrupt)?);
    Ok(Loaded::Whole(decode(hash, front, response)?.1))
}

/// `front` is all that comes before the response.
pub fn decode(hash: KeyHash, front: &[u8], response: &[u8]) -> Result<(Key, Record)> {
    let (version, head) = front
        .first_chunk()
        .zip(front.get(12..))
        .ok_or_else(corrupt)?;
    let head = Head::decode(head).map_err(|_| corrupt())?;
    let record = row::decode(&Columns {
        version: i64::from_be_bytes(*version),
        due_at: head.due_at,
        state: head.state.try_into().map_err(|_| corrupt())?,
        details: &head.details,
        response,
    })?;
    let key = Key {
        namespace: head.namespace,
        tenant: head.tenant,
        operation: head.operation,
        key: head.key,
        hash,
    };
    Ok((key, record))
}
