//! What a call may hold. A value out of range is refused, never clamped or cut.

use std::time::Duration;

use super::Refusal;

pub const NAMESPACE_BYTES: usize = 63;
pub const NAME_BYTES: usize = 255;
pub const FINGERPRINT_BYTES: usize = 255;
pub const JSON_PAYLOAD_BYTES: usize = 1 << 20;
pub const JSON_DEPTH: usize = 128;
/// Below the parser's own limit, so that the digest doesn't depend on that one.
pub const JSON_NUMBER_BYTES: usize = 4096;
pub const RESPONSE_BYTES: usize = 1 << 20;
pub const RESPONSE_HEADERS: usize = 1000;
pub const CHECKPOINT_BYTES: usize = 4 << 10;
pub const REASON_BYTES: usize = 1 << 10;
pub const LABELS_BYTES: usize = 1 << 10;
pub const SUPERSEDED_ATTEMPTS: usize = 16;

const DAY: Duration = Duration::from_hours(24);

pub const DEFAULT_LEASE: Duration = Duration::from_secs(30);
pub const DEFAULT_RETENTION: Duration = DAY;

pub const LEASE: DurationRange = DurationRange {
    min: Duration::from_millis(100),
    max: DAY,
    rule: "lease must be from 100 ms to 24 h, or unset",
};
pub const RETENTION: DurationRange = DurationRange {
    min: Duration::from_secs(1),
    max: DAY.saturating_mul(400),
    rule: "retention must be from 1 s to 400 days, or unset",
};
pub const WAIT: DurationRange = DurationRange {
    min: Duration::ZERO,
    max: Duration::from_secs(60),
    rule: "wait must be from 0 to 60 s, or unset",
};

pub struct DurationRange {
    pub min: Duration,
    pub max: Duration,
    pub rule: &'static str,
}

pub fn check_size(field: &str, bytes: usize, limit: usize) -> Result<(), Refusal> {
    if bytes > limit {
        return Err(Refusal::invalid(format!(
            "{field} holds {bytes} bytes; shorten it to at most {limit}"
        )));
    }
    Ok(())
}
