//! What can be asked of a key, and what it can answer.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use uuid::Uuid;

use super::{Labels, Record, RequestDigest, State, Time, record::labels_size_bytes};

#[derive(Clone, Debug)]
pub enum Command {
    Begin(Begin),
    Complete {
        attempt_id: Uuid,
        response: Bytes,
    },
    Fail {
        attempt_id: Uuid,
        failure: Failure,
        reason: String,
    },
    Extend {
        attempt_id: Uuid,
        lease: Option<Duration>,
        checkpoint: Bytes,
        checkpoint_sequence: u64,
    },
    Lookup,
    Resolve(Verdict),
    Forget {
        force: bool,
        /// The version that answered [`Answer::Draining`], once the caches have let go of it.
        drained_version: Option<i64>,
    },
}

#[derive(Clone, Debug)]
pub struct Begin {
    pub digest: Option<RequestDigest>,
    pub attempt_id: Uuid,
    pub lease: Duration,
    pub retention: Option<Duration>,
    pub take_over: bool,
    pub labels: Labels,
}

#[derive(Clone, Debug)]
pub enum Failure {
    Permanent { response: Bytes },
    InDoubt,
    Retryable { doubt_cleared: bool },
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub version: i64,
    /// Completed, failed or released.
    pub state: State,
    pub response: Bytes,
    pub reason: String,
    pub force: bool,
}

impl Command {
    /// Whether the command reports on work under way, and so matters even if its caller has gone.
    pub fn finishes_work(&self) -> bool {
        !matches!(self, Self::Begin(_) | Self::Lookup)
    }

    /// Roughly what the command holds in memory, beyond its own size.
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Begin(begin) => labels_size_bytes(&begin.labels),
            Self::Complete { response, .. } => response.len(),
            Self::Fail {
                failure: Failure::Permanent { response },
                reason,
                ..
            }
            | Self::Resolve(Verdict {
                response, reason, ..
            }) => response.len() + reason.len(),
            Self::Fail { reason, .. } => reason.len(),
            Self::Extend { checkpoint, .. } => checkpoint.len(),
            Self::Lookup | Self::Forget { .. } => 0,
        }
    }
}

/// How a Begin came to hold its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant {
    Fresh,
    Takeover,
    Resend,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Acquired {
        record: Arc<Record>,
        lease: Duration,
        grant: Grant,
    },
    Replay(Arc<Record>),
    Conflict,
    InProgress {
        version: i64,
        lease_left: Duration,
    },
    InDoubt(Arc<Record>),
    /// To Complete and Fail. `changed` is false for a resend.
    Ended {
        state: State,
        due_at: Time,
        changed: bool,
    },
    Extended {
        lease: Duration,
    },
    /// To Lookup and Resolve.
    Found {
        record: Arc<Record>,
        state: State,
    },
    /// To Lookup and Forget.
    Absent,
    /// To Forget: ask again with this version once no cache can hold the record.
    Draining {
        version: i64,
    },
    Forgotten,
}
