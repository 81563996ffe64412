//! The one function that decides every transition.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use uuid::Uuid;

use super::{
    Answer, Attempt, Begin, Command, Failure, Grant, Reason, Record, Refusal, State, Time, Verdict,
    limits,
};

/// The record to write, if any, and the answer to give once it is durable. A refusal writes nothing.
pub type Decision = Result<(Option<Arc<Record>>, Answer), Refusal>;

pub fn decide(stored: Option<&Arc<Record>>, command: &Command, now: Time) -> Decision {
    let now = stored.map_or(now, |record| record.clamp(now));
    // The clock keeps versions, and so fencing tokens, growing after a row was swept.
    let version = stored.map_or(now.0, |record| now.0.max(record.version + 1));
    let step = Step { now, version };
    let live = stored.filter(|record| !record.is_expired(now));
    match command {
        Command::Begin(begin) => step.begin(live, begin),
        Command::Complete {
            attempt_id,
            response,
        } => step.finish(held_by(live, *attempt_id)?, State::Completed, response, ""),
        Command::Fail {
            attempt_id,
            failure,
            reason,
        } => step.fail(held_by(live, *attempt_id)?, failure, reason),
        Command::Extend {
            attempt_id,
            lease,
            checkpoint,
            checkpoint_sequence,
        } => step.extend(
            held_by(live, *attempt_id)?,
            *lease,
            checkpoint,
            *checkpoint_sequence,
        ),
        Command::Lookup => Ok((None, live.map_or(Answer::Absent, |r| step.found(r)))),
        Command::Resolve(verdict) => step.resolve(live, verdict),
        Command::Forget {
            force,
            drained_version,
        } => step.forget(live, *force, *drained_version),
    }
}

fn held_by(record: Option<&Arc<Record>>, attempt_id: Uuid) -> Result<&Record, Refusal> {
    match record {
        Some(record) if record.attempt.id == attempt_id => Ok(record),
        _ => Err(Reason::LeaseLost.because(
            "attempt_id is not this key's latest attempt; stop the work, and Begin again to learn the outcome",
        )),
    }
}

fn attempt_ended() -> Refusal {
    Reason::AttemptEnded.because("the attempt with this attempt_id has ended; Begin with a new one")
}

fn already_finished() -> Refusal {
    Reason::AlreadyFinished
        .because("the key already has its final response, which cannot change; Lookup shows it")
}

/// The time of a decision, and the version that its write would get.
#[derive(Clone, Copy)]
struct Step {
    now: Time,
    version: i64,
}

impl Step {
    fn begin(self, record: Option<&Arc<Record>>, begin: &Begin) -> Decision {
        let Some(record) = record else {
            let blank = Record {
                digest: begin.digest,
                created_at: self.now,
                ..Record::default()
            };
            return self.start_attempt(blank, begin, Grant::Fresh);
        };
        if matches!((record.digest, begin.digest), (Some(first), Some(this)) if first != this) {
            return Ok((None, Answer::Conflict));
        }
        let is_latest = record.attempt.id == begin.attempt_id;
        match record.state_at(self.now) {
            State::Completed | State::Failed => Ok((None, Answer::Replay(record.clone()))),
            _ if is_latest && record.state == State::Running => {
                self.acquired(self.renewed(record, begin.lease), Grant::Resend)
            }
            _ if is_latest || record.superseded.contains(&begin.attempt_id) => Err(attempt_ended()),
            State::Running => {
                let in_progress = Answer::InProgress {
                    version: record.version,
                    lease_left: record.due_at.since(self.now),
                };
                Ok((None, in_progress))
            }
            State::Released => self.start_attempt(superseded(record), begin, Grant::Fresh),
            State::InDoubt if begin.take_over => {
                self.start_attempt(superseded(record), begin, Grant::Takeover)
            }
            State::InDoubt => Ok((None, Answer::InDoubt(record.clone()))),
        }
    }

    fn start_attempt(self, record: Record, begin: &Begin, grant: Grant) -> Decision {
        let attempt = Attempt {
            id: begin.attempt_id,
            number: record.attempt.number.saturating_add(1),
            fencing_token: self.version,
            lease: begin.lease,
            recovering: grant == Grant::Takeover,
            checkpoint_sequence: 0,
            labels: begin.labels.clone(),
        };
        // A recovery job that names no retention must not cut short the one that was asked for.
        let unnamed_retention = record.retention.max(limits::DEFAULT_RETENTION);
        let running = Record {
            state: State::Running,
            due_at: self.now + begin.lease,
            attempt,
            retention: begin.retention.unwrap_or(unnamed_retention),
            ..record
        };
        self.acquired(running, grant)
    }

    fn acquired(self, record: Record, grant: Grant) -> Decision {
        self.write(record, |record| Answer::Acquired {
            record: record.clone(),
            lease: record.due_at.since(self.now),
            grant,
        })
    }

    fn finish(self, record: &Record, state: State, response: &Bytes, reason: &str) -> Decision {
        if !record.state.is_final() {
            let finished = self.ended(record, state, response.clone(), reason);
            self.write(finished, |record| ended_answer(record, true))
        } else if record.state == state && record.response == response {
            Ok((None, ended_answer(record, false)))
        } else {
            Err(already_finished())
        }
    }

    fn fail(self, record: &Record, failure: &Failure, reason: &str) -> Decision {
        let state = match (failure, record.state) {
            (Failure::Permanent { response }, _) => {
                return self.finish(record, State::Failed, response, reason);
            }
            (_, State::Completed | State::Failed) => return Err(already_finished()),
            (_, State::InDoubt) | (Failure::Retryable { .. }, State::Released) => {
                return Ok((None, ended_answer(record, false)));
            }
            (Failure::InDoubt, _) => State::InDoubt,
            (Failure::Retryable { doubt_cleared }, State::Running) => {
                if record.attempt.recovering && !doubt_cleared {
                    State::InDoubt
                } else {
                    State::Released
                }
            }
        };
        let ended = self.ended(record, state, Bytes::new(), reason);
        self.write(ended, |record| ended_answer(record, true))
    }

    fn extend(
        self,
        record: &Record,
        lease: Option<Duration>,
        checkpoint: &Bytes,
        sequence: u64,
    ) -> Decision {
        match record.state {
            State::Completed | State::Failed => return Err(already_finished()),
            State::Released | State::InDoubt => return Err(attempt_ended()),
            State::Running => {}
        }
        let mut renewed = self.renewed(record, lease.unwrap_or(record.attempt.lease));
        if sequence > renewed.attempt.checkpoint_sequence {
            renewed.attempt.checkpoint_sequence = sequence;
            renewed.checkpoint = checkpoint.clone();
        }
        self.write(renewed, |record| Answer::Extended {
            lease: record.due_at.since(self.now),
        })
    }

    fn resolve(self, record: Option<&Arc<Record>>, verdict: &Verdict) -> Decision {
        let not_in_doubt = |message| Err(Reason::NotInDoubt.because(message));
        let Some(record) = record else {
            return not_in_doubt("there is no such key; check id");
        };
        if record.version != verdict.version {
            return Err(Reason::KeyChanged
                .because("the key was written since this version; look it up and decide again"));
        }
        match record.state_at(self.now) {
            State::InDoubt => {}
            State::Running if verdict.force => {}
            State::Running => {
                return not_in_doubt("the key is still running; wait for it, or set force");
            }
            _ => return not_in_doubt("the key is already settled; Lookup shows how"),
        }
        let settled = self.ended(
            record,
            verdict.state,
            verdict.response.clone(),
            &verdict.reason,
        );
        self.write(settled, |record| self.found(record))
    }

    /// A final record may sit in replay caches, so it is first marked, which keeps it out of them.
    fn forget(self, record: Option<&Arc<Record>>, force: bool, drained: Option<i64>) -> Decision {
        let Some(record) = record else {
            return Ok((None, Answer::Absent));
        };
        if record.state.is_unfinished() && !force {
            return Err(Refusal::key_unfinished());
        }
        let draining = |record: &Arc<Record>| Answer::Draining {
            version: record.version,
        };
        if record.state.is_final() && !record.forgetting {
            let marked = Record {
                forgetting: true,
                ..Record::clone(record)
            };
            return self.write(marked, draining);
        }
        if record.forgetting && drained != Some(record.version) {
            return Ok((None, draining(record)));
        }
        // An empty, expired record keeps the version growing until the sweeper may remove the row.
        let tombstone = Record {
            due_at: self.now,
            ..Record::default()
        };
        self.write(tombstone, |_| Answer::Forgotten)
    }

    fn renewed(self, record: &Record, lease: Duration) -> Record {
        Record {
            due_at: record.due_at.max(self.now + lease),
            ..record.clone()
        }
    }

    fn ended(self, record: &Record, state: State, response: Bytes, reason: &str) -> Record {
        let due_at = match state {
            State::InDoubt => self.now.min(record.due_at),
            _ => self.now + record.retention,
        };
        Record {
            state,
            due_at,
            response,
            reason: reason.to_owned(),
            ..record.clone()
        }
    }

    fn found(self, record: &Arc<Record>) -> Answer {
        Answer::Found {
            record: record.clone(),
            state: record.state_at(self.now),
        }
    }

    fn write(self, record: Record, answer: impl FnOnce(&Arc<Record>) -> Answer) -> Decision {
        let record = Arc::new(Record {
            version: self.version,
            updated_at: self.now,
            ..record
        });
        let answer = answer(&record);
        Ok((Some(record), answer))
    }
}

fn ended_answer(record: &Record, changed: bool) -> Answer {
    Answer::Ended {
        state: record.state,
        due_at: record.due_at,
        changed,
    }
}

/// The record with its attempt moved into the history.
fn superseded(record: &Record) -> Record {
    let mut next = record.clone();
    if next.superseded.len() == limits::SUPERSEDED_ATTEMPTS {
        next.superseded.remove(0);
    }
    next.superseded.push(record.attempt.id);
    next.reason.clear();
    next
}
