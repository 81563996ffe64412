//! What is stored about a key.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use uuid::Uuid;

use super::{RequestDigest, Time};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum State {
    Running,
    Completed,
    Failed,
    #[default]
    Released,
    InDoubt,
}

impl State {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }

    /// An unfinished key never expires.
    pub fn is_unfinished(self) -> bool {
        matches!(self, Self::Running | Self::InDoubt)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Released => "released",
            Self::InDoubt => "in_doubt",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attempt {
    pub id: Uuid,
    pub number: u32,
    pub fencing_token: i64,
    pub lease: Duration,
    pub recovering: bool,
    pub checkpoint_sequence: u64,
    pub labels: Labels,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub version: i64,
    /// As last written. Callers see [`Record::state_at`].
    pub state: State,
    /// When an unfinished key is in doubt from, or when any other expires.
    pub due_at: Time,
    pub digest: Option<RequestDigest>,
    pub attempt: Attempt,
    /// The ids of the attempts before this one, oldest first.
    pub superseded: Vec<Uuid>,
    pub retention: Duration,
    pub checkpoint: Bytes,
    pub reason: String,
    /// Opaque here. Empty unless the record is final.
    pub response: Bytes,
    pub created_at: Time,
    pub updated_at: Time,
    /// A Forget is waiting for this record to leave every replay cache.
    pub forgetting: bool,
}

impl Record {
    /// A lapsed lease reads as doubt without a write.
    pub fn state_at(&self, now: Time) -> State {
        match self.state {
            State::Running if self.is_due(now) => State::InDoubt,
            state => state,
        }
    }

    pub fn is_expired(&self, now: Time) -> bool {
        !self.state.is_unfinished() && self.is_due(now)
    }

    /// A replica whose clock lags must not see a time before the last write.
    pub fn clamp(&self, now: Time) -> Time {
        now.max(self.updated_at)
    }

    fn is_due(&self, now: Time) -> bool {
        self.clamp(now) >= self.due_at
    }

    /// Roughly what the record takes in memory.
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + self.superseded.len() * size_of::<Uuid>()
            + self.checkpoint.len()
            + self.reason.len()
            + self.response.len()
            + labels_size_bytes(&self.attempt.labels)
    }
}

pub(super) fn labels_size_bytes(labels: &Labels) -> usize {
    const NODE_BYTES: usize = 512;
    const ENTRY_BYTES: usize = 96;
    let entries = labels.iter().map(|(k, v)| ENTRY_BYTES + k.len() + v.len());
    entries.sum::<usize>() + if labels.is_empty() { 0 } else { NODE_BYTES }
}
