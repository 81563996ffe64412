//! What the gateway knows about a call, handed to its handler.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::time::Instant;

use crate::{
    auth::Principal,
    budget::{Hold, Urgency},
    coordinator::CallContext,
    domain::{Reason, Refusal},
    telemetry::Trace,
};

/// How long a call without a deadline waits for the store.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);

const SMALL_ANSWER_BYTES: usize = 16 << 10;

pub struct Caller {
    pub principal: Arc<Principal>,
    pub started: Instant,
    pub timeout: Option<Duration>,
    pub trace: Trace,
    pub reply_room: Hold,
}

impl Caller {
    pub fn authorize(&self, namespace: &str) -> Result<(), Refusal> {
        if self.principal.may_use(namespace) {
            return Ok(());
        }
        Err(Reason::PermissionDenied.because(format!(
            "this token is not granted the namespace `{namespace}`; name one that it has"
        )))
    }

    /// Only for answers that wrote nothing, because it may refuse them as overloaded.
    pub fn make_room(&self, bytes: usize) -> Result<(), Refusal> {
        let urgency = if bytes > SMALL_ANSWER_BYTES {
            Urgency::Low
        } else {
            Urgency::High
        };
        if bytes == 0 || self.reply_room.grow(bytes, urgency) {
            return Ok(());
        }
        Err(Refusal::overloaded("large replies under way"))
    }

    /// `extra` is the time that the call is meant to take, beyond the store's.
    pub fn context(&self, extra: Duration) -> CallContext {
        // A little early, so that the caller gets our answer and not its own timeout.
        let early = |timeout: Duration| timeout - (timeout / 10).min(Duration::from_millis(100));
        CallContext {
            deadline: self.started + self.timeout.map_or(DEFAULT_PATIENCE + extra, early),
            trace: self.trace.span.clone(),
        }
    }

    /// Earlier still, so that a Begin that is decided at the last moment has time to commit.
    pub fn end_of_wait(&self, wait: Duration) -> Instant {
        let early = |timeout: Duration| timeout - (timeout / 4).min(Duration::from_millis(500));
        self.started
            + self
                .timeout
                .map_or(wait, |timeout| wait.min(early(timeout)))
    }
}

/// The call's time limit, in gRPC's or Connect's words.
pub fn parse_timeout(headers: &HeaderMap) -> Result<Option<Duration>, Refusal> {
    let (timeout, rule) = if let Some(value) = headers.get("grpc-timeout") {
        let timeout = value.to_str().ok().and_then(grpc_timeout);
        (
            timeout,
            "grpc-timeout must be a number and a unit, such as 5S",
        )
    } else if let Some(value) = headers.get("connect-timeout-ms") {
        let millis = value.to_str().ok().and_then(|text| text.parse().ok());
        let millis = millis.filter(|millis| (1..10_u64.pow(10)).contains(millis));
        let rule = "connect-timeout-ms must be a positive whole number of up to 10 digits";
        (millis.map(Duration::from_millis), rule)
    } else {
        return Ok(None);
    };
    timeout.map(Some).ok_or_else(|| Refusal::invalid(rule))
}

fn grpc_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
