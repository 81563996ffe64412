//! How a record is laid out in a row. This is the storage format: fields may be added, never changed.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use uuid::Uuid;

use super::{Result, StoreError};
use crate::domain::{Attempt, Labels, Record, RequestDigest, State, Time};

/// A stored state's code is its place here, from 1. The unfinished ones come first, for the indexes.
const STATES: [State; 5] = [
    State::Running,
    State::InDoubt,
    State::Released,
    State::Completed,
    State::Failed,
];

/// The part of a record that no query looks into.
#[derive(Message)]
struct Details {
    #[prost(bytes = "vec", tag = "1")]
    digest: Vec<u8>,
    /// The superseded attempts' ids, oldest first, and then the latest one's.
    #[prost(bytes = "vec", tag = "2")]
    attempt_ids: Vec<u8>,
    #[prost(uint32, tag = "3")]
    attempt_number: u32,
    #[prost(int64, tag = "4")]
    fencing_token: i64,
    #[prost(int64, tag = "5")]
    lease_micros: i64,
    #[prost(bool, tag = "6")]
    recovering: bool,
    #[prost(uint64, tag = "7")]
    checkpoint_sequence: u64,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: Labels,
    #[prost(int64, tag = "9")]
    retention_micros: i64,
    #[prost(bytes = "bytes", tag = "10")]
    checkpoint: Bytes,
    #[prost(string, tag = "11")]
    reason: String,
    #[prost(int64, tag = "12")]
    created_at: i64,
    #[prost(int64, tag = "13")]
    updated_at: i64,
    #[prost(bool, tag = "14")]
    forgetting: bool,
    /// Means nothing.
    #[prost(bytes = "vec", tag = "15")]
    padding: Vec<u8>,
}

/// The columns of a row that change with a write.
pub struct Columns<'a> {
    pub version: i64,
    pub due_at: i64,
    pub state: i16,
    pub details: &'a [u8],
    pub response: &'a [u8],
}

pub fn state_code(state: State) -> i16 {
    let found = (1..).zip(STATES).find(|&(_, listed)| listed == state);
    found.expect("every state is listed").0
}

pub fn encode_details(record: &Record) -> Vec<u8> {
    encode_padded_details(record, 0)
}

pub fn encode_padded_details(record: &Record, padding_bytes: usize) -> Vec<u8> {
    let micros = |duration| (Time(0) + duration).0;
    let attempt = &record.attempt;
    let ids = record.superseded.iter().chain([&attempt.id]);
    Details {
        digest: record.digest.map_or_else(Vec::new, |d| d.0.to_vec()),
        attempt_ids: ids
            .map(|id| *id.as_bytes())
            .collect::<Vec<_>>()
            .into_flattened(),
        attempt_number: attempt.number,
        fencing_token: attempt.fencing_token,
        lease_micros: micros(attempt.lease),
        recovering: attempt.recovering,
        checkpoint_sequence: attempt.checkpoint_sequence,
        labels: attempt.labels.clone(),
        retention_micros: micros(record.retention),
        checkpoint: record.checkpoint.clone(),
        reason: record.reason.clone(),
        created_at: record.created_at.0,
        updated_at: record.updated_at.0,
        forgetting: record.forgetting,
        padding: vec![0; padding_bytes],
    }
    .encode_to_vec()
}

pub fn decode(columns: &Columns<'_>) -> Result<Record> {
    try_decode(columns).ok_or_else(corrupt)
}

pub fn corrupt() -> StoreError {
    StoreError::BadRow("a stored row is corrupt".to_owned())
}

fn try_decode(columns: &Columns<'_>) -> Option<Record> {
    let duration = |micros| u64::try_from(micros).ok().map(Duration::from_micros);
    let details = Details::decode(columns.details).ok()?;
    let (ids, []) = details.attempt_ids.as_chunks::<16>() else {
        return None;
    };
    let (latest, superseded) = ids.split_last()?;
    let digest = match details.digest.as_slice() {
        [] => None,
        bytes => Some(RequestDigest(bytes.try_into().ok()?)),
    };
    Some(Record {
        version: columns.version,
        state: *STATES.get(usize::try_from(columns.state).ok()?.checked_sub(1)?)?,
        due_at: Time(columns.due_at),
        digest,
        attempt: Attempt {
            id: Uuid::from_bytes(*latest),
            number: details.attempt_number,
            fencing_token: details.fencing_token,
            lease: duration(details.lease_micros)?,
            recovering: details.recovering,
            checkpoint_sequence: details.checkpoint_sequence,
            labels: details.labels,
        },
        superseded: superseded.iter().copied().map(Uuid::from_bytes).collect(),
        retention: duration(details.retention_micros)?,
        checkpoint: details.checkpoint,
        reason: details.reason,
        response: Bytes::copy_from_slice(columns.response),
        created_at: Time(details.created_at),
        updated_at: Time(details.updated_at),
        forgetting: details.forgetting,
    })
}
