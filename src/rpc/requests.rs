//! Checks requests against the limits, and turns them into commands.
//!
//! Decoded `bytes` fields are views into the whole request, so what is kept is copied out of it.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use uuid::Uuid;

use crate::{
    domain::{
        Begin, Command, Failure, Key, Reason, Refusal, RequestDigest, State, Verdict,
        limits::{self, DurationRange, check_size},
    },
    proto::{self, FailureKind, KeyState},
};

pub type Call = (Key, Command);

pub fn key(id: Option<proto::KeyId>) -> Result<Key, Refusal> {
    let id = id.ok_or_else(|| Refusal::invalid("id is required, with an operation and a key"))?;
    Key::new(id.namespace, id.tenant, id.operation, id.key)
}

/// Also returns how long the Begin may wait.
pub fn begin(request: proto::BeginRequest) -> Result<(Call, Duration), Refusal> {
    let key = key(request.id)?;
    check_size(
        "fingerprint",
        request.fingerprint.len(),
        limits::FINGERPRINT_BYTES,
    )?;
    check_size(
        "json_payload",
        request.json_payload.len(),
        limits::JSON_PAYLOAD_BYTES,
    )?;
    let label_bytes = request
        .labels
        .iter()
        .map(|(name, value)| name.len() + value.len());
    check_size("labels", label_bytes.sum(), limits::LABELS_BYTES)?;
    let attempt_id = match request.attempt_id.as_str() {
        "" => Uuid::new_v4(),
        text => attempt_id(text)?,
    };
    // Every duplicate would pass for a resend of the first, and acquire the key too.
    if Uuid::try_parse(&key.key) == Ok(attempt_id) {
        return Err(Refusal::invalid(
            "attempt_id equals the key; make a new UUID for each attempt",
        ));
    }
    let wait = duration(request.wait, &limits::WAIT)?.unwrap_or_default();
    let begin = Begin {
        attempt_id,
        lease: duration(request.lease, &limits::LEASE)?.unwrap_or(limits::DEFAULT_LEASE),
        retention: duration(request.retention, &limits::RETENTION)?,
        take_over: request.take_over,
        labels: request.labels,
        digest: RequestDigest::of(&request.fingerprint, &request.json_payload),
    };
    Ok(((key, Command::Begin(begin)), wait))
}

pub fn complete(request: proto::CompleteRequest) -> Result<Call, Refusal> {
    let key = key(request.id)?;
    let complete = Command::Complete {
        attempt_id: attempt_id(&request.attempt_id)?,
        response: response(request.response)?,
    };
    Ok((key, complete))
}

pub fn fail(request: proto::FailRequest) -> Result<Call, Refusal> {
    let kind = request.kind();
    let key = key(request.id)?;
    let failure = match kind {
        FailureKind::Permanent => Failure::Permanent {
            response: response(request.response)?,
        },
        FailureKind::InDoubt => Failure::InDoubt,
        FailureKind::Retryable => Failure::Retryable {
            doubt_cleared: request.doubt_cleared,
        },
        FailureKind::Unspecified => {
            return Err(Refusal::invalid(
                "kind must be FAILURE_KIND_RETRYABLE, FAILURE_KIND_PERMANENT or FAILURE_KIND_IN_DOUBT",
            ));
        }
    };
    check_size("reason", request.reason.len(), limits::REASON_BYTES)?;
    let fail = Command::Fail {
        attempt_id: attempt_id(&request.attempt_id)?,
        failure,
        reason: request.reason,
    };
    Ok((key, fail))
}

pub fn extend(request: proto::ExtendRequest) -> Result<Call, Refusal> {
    let key = key(request.id)?;
    check_size(
        "checkpoint",
        request.checkpoint.len(),
        limits::CHECKPOINT_BYTES,
    )?;
    if request.checkpoint_sequence == 0 && !request.checkpoint.is_empty() {
        return Err(Refusal::invalid(
            "checkpoint needs a checkpoint_sequence; count them from 1",
        ));
    }
    let extend = Command::Extend {
        attempt_id: attempt_id(&request.attempt_id)?,
        lease: duration(request.lease, &limits::LEASE)?,
        checkpoint: Bytes::copy_from_slice(&request.checkpoint),
        checkpoint_sequence: request.checkpoint_sequence,
    };
    Ok((key, extend))
}

pub fn lookup(request: proto::LookupRequest) -> Result<Call, Refusal> {
    Ok((key(request.id)?, Command::Lookup))
}

pub fn resolve(request: proto::ResolveRequest) -> Result<Call, Refusal> {
    let key = key(request.id)?;
    let state = match (state(request.state)?, &request.response) {
        (Some(State::Completed), None) => {
            Err("response is required to resolve as completed, if only with body_omitted")
        }
        (Some(State::Released), Some(_)) => Err("a released key keeps no response; leave it out"),
        (Some(state), _) if !state.is_unfinished() => Ok(state),
        _ => Err("state must be KEY_STATE_COMPLETED, KEY_STATE_FAILED or KEY_STATE_RELEASED"),
    };
    check_size("reason", request.reason.len(), limits::REASON_BYTES)?;
    let verdict = Verdict {
        version: request.version.parse().map_err(|_| {
            Refusal::invalid("version must be the one that Lookup or ListKeys gave for the key")
        })?,
        state: state.map_err(Refusal::invalid)?,
        response: response(request.response)?,
        reason: request.reason,
        force: request.force,
    };
    Ok((key, Command::Resolve(verdict)))
}

pub fn state(number: i32) -> Result<Option<State>, Refusal> {
    let state =
        KeyState::try_from(number).map_err(|_| Refusal::invalid("state is not a KeyState"))?;
    Ok(match state {
        KeyState::Unspecified => None,
        KeyState::Running => Some(State::Running),
        KeyState::Completed => Some(State::Completed),
        KeyState::Failed => Some(State::Failed),
        KeyState::Released => Some(State::Released),
        KeyState::InDoubt => Some(State::InDoubt),
    })
}

/// The nil UUID is what a variable holds before it is set, and callers would share it.
fn attempt_id(text: &str) -> Result<Uuid, Refusal> {
    let id = Uuid::try_parse(text).ok().filter(|id| !id.is_nil());
    id.ok_or_else(|| Refusal::invalid("attempt_id must be this attempt's UUID, and not all zeros"))
}

fn duration(
    value: Option<prost_types::Duration>,
    range: &DurationRange,
) -> Result<Option<Duration>, Refusal> {
    let check = |value: prost_types::Duration| {
        let nanos = u32::try_from(value.nanos)
            .ok()
            .filter(|&n| n < 1_000_000_000)?;
        let duration = Duration::new(u64::try_from(value.seconds).ok()?, nanos);
        (range.min..=range.max)
            .contains(&duration)
            .then_some(duration)
    };
    value
        .map(|value| check(value).ok_or_else(|| Refusal::invalid(range.rule)))
        .transpose()
}

/// The stored form of a response is its protobuf encoding.
fn response(response: Option<proto::StoredResponse>) -> Result<Bytes, Refusal> {
    let response = response.unwrap_or_default();
    let headers = response
        .headers
        .iter()
        .map(|h| h.name.len() + h.value.len());
    let bytes = response.body.len() + headers.sum::<usize>();
    let count = response.headers.len();
    if bytes > limits::RESPONSE_BYTES || count > limits::RESPONSE_HEADERS {
        return Err(Reason::ResponseTooLarge.because(format!(
            "response holds {bytes} bytes and {count} headers, where {} and {} fit; send a summary with body_omitted",
            limits::RESPONSE_BYTES,
            limits::RESPONSE_HEADERS,
        )));
    }
    Ok(response.encode_to_vec().into())
}
