//! One key as `docs/guarantees.md` describes it, written without any of the service's code.
//!
//! Clocks and lost replies leave the truth uncertain, so a state is a set of possible worlds.

use std::collections::BTreeSet;

use super::call::{Input, Kind, Output, Phase};

/// The stated clock error, in microseconds like every time here.
const CLOCK_ERROR: i64 = 250_000;

/// The earliest and the latest that a moment can be.
pub type Span = (i64, i64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Entry {
    phase: Phase,
    request: Option<u8>,
    /// The latest is last. The order of the others makes no difference to so few.
    attempts: Vec<u64>,
    recovering: bool,
    checkpoint: Option<(u64, u64)>,
    retention: i64,
    /// The end of the lease, or the expiry.
    due: Span,
    /// Known once a caller has been told.
    fencing_token: Option<i64>,
    version: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct World {
    entry: Option<Entry>,
    highest_token: i64,
    highest_version: i64,
}

fn refused(reason: &str) -> (Option<Entry>, Output) {
    (None, Output::Refused(reason.to_owned()))
}

fn later(now: Span, by: i64) -> Span {
    (now.0 + by, now.1 + by)
}

impl Entry {
    fn is_final(&self) -> bool {
        matches!(self.phase, Phase::Completed(_) | Phase::Failed(_))
    }

    fn is_held_by(&self, attempt: u64) -> bool {
        self.attempts.last() == Some(&attempt)
    }

    fn renewed(&self, now: Span, lease: i64) -> Self {
        let end = later(now, lease);
        Self {
            due: (self.due.0.max(end.0), self.due.1.max(end.1)),
            ..self.clone()
        }
    }

    fn ended(&self, phase: Phase, now: Span) -> (Option<Entry>, Output) {
        let due = if phase == Phase::InDoubt {
            (0, 0)
        } else {
            later(now, self.retention)
        };
        (
            Some(Self {
                phase,
                due,
                ..self.clone()
            }),
            Output::Done,
        )
    }

    fn acquired(self) -> (Option<Entry>, Output) {
        let output = Output::Acquired {
            number: self.attempts.len() as u32,
            recovering: self.recovering,
            checkpoint: self.checkpoint,
            fencing_token: 0,
        };
        (Some(self), output)
    }
}

/// What is written and answered, given a live entry and the phase that it reads as.
fn rule(live: Option<(&Entry, Phase)>, input: Input, now: Span) -> (Option<Entry>, Output) {
    match (input, live) {
        (
            Input::Begin {
                attempt,
                request,
                lease,
                retention,
                take_over,
                ..
            },
            live,
        ) => {
            let start = |old: Option<&Entry>, recovering| Entry {
                phase: Phase::Running,
                request: old.map_or(request, |old| old.request),
                attempts: BTreeSet::from_iter(old.iter().flat_map(|old| old.attempts.clone()))
                    .into_iter()
                    .chain([attempt])
                    .collect(),
                recovering,
                checkpoint: old.and_then(|old| old.checkpoint),
                retention,
                due: later(now, lease),
                fencing_token: None,
                version: None,
            };
            let Some((entry, seen)) = live else {
                return start(None, false).acquired();
            };
            if request.is_some() && entry.request.is_some() && request != entry.request {
                (None, Output::Conflict)
            } else if entry.is_final() {
                (None, Output::Replay(seen))
            } else if entry.phase == Phase::Running && entry.is_held_by(attempt) {
                entry.renewed(now, lease).acquired()
            } else if entry.attempts.contains(&attempt) {
                refused("ATTEMPT_ENDED")
            } else if seen == Phase::Running {
                (None, Output::InProgress)
            } else if seen == Phase::Released || take_over {
                start(Some(entry), seen == Phase::InDoubt).acquired()
            } else {
                (
                    None,
                    Output::InDoubt {
                        number: entry.attempts.len() as u32,
                    },
                )
            }
        }
        (Input::End { attempt, kind }, Some((entry, _))) if entry.is_held_by(attempt) => {
            let wanted = match kind {
                Kind::Complete(response) => Phase::Completed(response),
                Kind::Permanent(response) => Phase::Failed(response),
                Kind::InDoubt => Phase::InDoubt,
                Kind::Retryable { .. } if entry.phase == Phase::InDoubt => Phase::InDoubt,
                Kind::Retryable { .. } if entry.phase != Phase::Running => Phase::Released,
                Kind::Retryable {
                    doubt_cleared: false,
                } if entry.recovering => Phase::InDoubt,
                Kind::Retryable { .. } => Phase::Released,
            };
            match entry.phase == wanted {
                true => (None, Output::Done),
                false if entry.is_final() => refused("ALREADY_FINISHED"),
                false => entry.ended(wanted, now),
            }
        }
        (
            Input::Extend {
                attempt,
                lease,
                sequence,
            },
            Some((entry, _)),
        ) if entry.is_held_by(attempt) => {
            if entry.phase != Phase::Running {
                return refused(if entry.is_final() {
                    "ALREADY_FINISHED"
                } else {
                    "ATTEMPT_ENDED"
                });
            }
            let mut renewed = entry.renewed(now, lease);
            if entry
                .checkpoint
                .is_none_or(|(by, saved)| by != attempt || saved < sequence)
            {
                renewed.checkpoint = Some((attempt, sequence));
            }
            (Some(renewed), Output::Done)
        }
        (Input::End { .. } | Input::Extend { .. }, _) => refused("LEASE_LOST"),
        (Input::Lookup, Some((entry, phase))) => (
            None,
            Output::Found {
                phase,
                number: entry.attempts.len() as u32,
                version: 0,
            },
        ),
        (Input::Resolve { version, .. }, Some((entry, _))) if entry.version != Some(version) => {
            refused("KEY_CHANGED")
        }
        (Input::Resolve { phase, .. }, Some((entry, Phase::InDoubt))) => entry.ended(phase, now),
        (Input::Resolve { .. }, _) => refused("NOT_IN_DOUBT"),
        (Input::Forget { force: false }, Some((_, Phase::Running | Phase::InDoubt))) => {
            refused("KEY_UNFINISHED")
        }
        (Input::Forget { .. }, Some(_)) => (None, Output::Done),
        (Input::Lookup | Input::Forget { .. }, None) => (None, Output::Absent),
    }
}

impl World {
    /// Each way in which the call can have gone by the time `by`.
    pub fn after(&self, input: Input, (sent, answered): Span, by: i64) -> Vec<(World, Output)> {
        let now = (sent - CLOCK_ERROR, answered + CLOCK_ERROR);
        let mut views = Vec::new();
        match &self.entry {
            None => views.push(None),
            Some(entry) if entry.phase == Phase::InDoubt => views.push(Some((entry, entry.phase))),
            Some(entry) => {
                if now.0 < entry.due.1 {
                    views.push(Some((entry, entry.phase)));
                }
                if answered.min(by) + CLOCK_ERROR >= entry.due.0 {
                    views.push((entry.phase == Phase::Running).then_some((entry, Phase::InDoubt)));
                }
            }
        }
        let outcome = |view| {
            let (written, output) = rule(view, input, now);
            let entry = match (written, input, &output) {
                (Some(entry), ..) => Some(Entry {
                    version: None,
                    ..entry
                }),
                (None, Input::Forget { .. }, Output::Done) => None,
                (None, ..) => self.entry.clone(),
            };
            (World { entry, ..*self }, output)
        };
        views.into_iter().map(outcome).collect()
    }

    /// This world after a write that changes nothing but a final record's version.
    pub fn touched(&self) -> Option<World> {
        let entry = self.entry.clone().filter(Entry::is_final)?;
        Some(World {
            entry: Some(Entry {
                version: None,
                ..entry
            }),
            ..*self
        })
    }

    /// This world once the caller has been told `actual`, if that can happen in it.
    pub fn told(mut self, mut expected: Output, actual: &Output) -> Option<World> {
        // A value that nobody has seen yet must be higher than all before it.
        let learn = |known: &mut Option<i64>, highest: &mut i64, told: i64| {
            let fits = known.map_or(told > *highest, |known| known == told);
            (*known, *highest) = (Some(told), told.max(*highest));
            fits.then_some(told)
        };
        match (&mut expected, actual, &mut self.entry) {
            (
                Output::Acquired { fencing_token, .. },
                Output::Acquired {
                    fencing_token: told,
                    ..
                },
                Some(entry),
            ) => {
                *fencing_token = learn(&mut entry.fencing_token, &mut self.highest_token, *told)?;
            }
            (Output::Found { version, .. }, Output::Found { version: told, .. }, Some(entry)) => {
                *version = learn(&mut entry.version, &mut self.highest_version, *told)?;
            }
            _ => {}
        }
        (expected == *actual).then_some(self)
    }
}
