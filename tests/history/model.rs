//! One key as `docs/guarantees.md` describes it, written without any of the service's code.
//!
//! Clocks and lost replies leave the truth uncertain, so a state is a set of possible worlds.

use std::collections::{BTreeMap, BTreeSet};

use porcupine_rs::{Model, Operation, check_operations};

/// The stated clock error, in microseconds like every time here.
const CLOCK_ERROR: i64 = 250_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    Running,
    InDoubt,
    Released,
    Completed(u32),
    Failed(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Complete(u32),
    Permanent(u32),
    InDoubt,
    Retryable { doubt_cleared: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    Begin {
        attempt: u64,
        request: Option<u8>,
        lease: i64,
        retention: i64,
        take_over: bool,
        wait: i64,
    },
    End {
        attempt: u64,
        kind: Kind,
    },
    /// The checkpoint is the attempt and the sequence.
    Extend {
        attempt: u64,
        lease: i64,
        sequence: u64,
    },
    Lookup,
    Resolve {
        version: i64,
        phase: Phase,
    },
    Forget {
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Acquired {
        number: u32,
        recovering: bool,
        checkpoint: Option<(u64, u64)>,
        fencing_token: i64,
    },
    Replay(Phase),
    Conflict,
    InProgress,
    InDoubt {
        number: u32,
    },
    Done,
    Found {
        phase: Phase,
        number: u32,
        version: i64,
    },
    Absent,
    Refused(String),
    Overloaded,
    /// It may take effect, at any time until `answered`.
    Unknown,
}

impl Output {
    pub fn kind(&self) -> String {
        match self {
            Self::Acquired {
                recovering: true, ..
            } => "Takeover".to_owned(),
            Self::Refused(reason) => reason.clone(),
            other => format!("{other:?}")
                .split([' ', '('])
                .next()
                .unwrap()
                .to_owned(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    pub input: Input,
    pub output: Output,
    pub sent: i64,
    pub answered: i64,
}

/// The earliest and the latest that a moment can be.
type Span = (i64, i64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Entry {
    phase: Phase,
    request: Option<u8>,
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
struct World {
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
                attempts: [old.map_or(&[][..], |old| &old.attempts), &[attempt]].concat(),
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
            } else if entry
                .attempts
                .iter()
                .rev()
                .take(17)
                .any(|&earlier| earlier == attempt)
            {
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
    /// Each way in which the call can go.
    fn after(&self, input: Input, sent: i64, answered: i64) -> Vec<(World, Output)> {
        let now = (sent - CLOCK_ERROR, answered + CLOCK_ERROR);
        let mut views = Vec::new();
        match &self.entry {
            None => views.push(None),
            Some(entry) if entry.phase == Phase::InDoubt => views.push(Some((entry, entry.phase))),
            Some(entry) => {
                if now.0 < entry.due.1 {
                    views.push(Some((entry, entry.phase)));
                }
                if now.1 >= entry.due.0 {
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

    /// This world once the caller has been told `actual`, if that can happen in it.
    fn told(mut self, mut expected: Output, actual: &Output) -> Option<World> {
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    worlds: BTreeSet<World>,
    /// Calls whose outcome nobody learned, and when each may take effect.
    loose: BTreeMap<Input, Span>,
    /// Until then, a Forget may change a final record's version without removing it yet.
    forgetting_until: i64,
}

#[derive(Clone)]
enum Step {
    Call(Call),
    ForgetBegan { until: i64 },
}

impl std::fmt::Debug for Step {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a step")
    }
}

#[derive(Clone)]
struct OneKey;

impl State {
    /// Every world that the loose calls can have led to by now.
    fn reachable(&self) -> BTreeSet<World> {
        let mut worlds = self.worlds.clone();
        let mut unexplored: Vec<_> = worlds.iter().cloned().collect();
        while let Some(world) = unexplored.pop() {
            let outcomes = self
                .loose
                .iter()
                .flat_map(|(&input, &(from, to))| world.after(input, from, to));
            let mut next: Vec<_> = outcomes.map(|(world, _)| world).collect();
            if let Some(entry) = world
                .entry
                .clone()
                .filter(|e| e.is_final() && self.forgetting_until > 0)
            {
                next.push(World {
                    entry: Some(Entry {
                        version: None,
                        ..entry
                    }),
                    ..world
                });
            }
            unexplored.extend(next.into_iter().filter(|next| worlds.insert(next.clone())));
        }
        worlds
    }
}

impl Model for OneKey {
    type State = State;
    type Op = Step;
    type Metadata = ();

    fn init() -> State {
        State {
            worlds: [World::default()].into(),
            loose: BTreeMap::new(),
            forgetting_until: 0,
        }
    }

    fn step(state: &State, step: &Step) -> (bool, State) {
        let mut next = state.clone();
        match step {
            Step::ForgetBegan { until } => {
                next.forgetting_until = state.forgetting_until.max(*until)
            }
            Step::Call(call) if call.output == Output::Unknown => {
                let span = next
                    .loose
                    .entry(call.input)
                    .or_insert((call.sent, call.answered));
                *span = (span.0.min(call.sent), span.1.max(call.answered));
            }
            Step::Call(call) => {
                let worlds = state.reachable();
                let outcomes = worlds
                    .iter()
                    .flat_map(|w| w.after(call.input, call.sent, call.answered));
                next.worlds = outcomes
                    .filter_map(|(w, output)| w.told(output, &call.output))
                    .collect();
                next.loose.retain(|_, span| span.1 >= call.sent);
                if next.forgetting_until < call.sent {
                    next.forgetting_until = 0;
                }
            }
        }
        (!next.worlds.is_empty(), next)
    }
}

pub fn is_linearizable(calls: &[Call]) -> bool {
    let operation = |call_time, return_time, op| Operation::<OneKey> {
        client_id: None,
        call_time,
        return_time,
        op,
        metadata: None,
    };
    let mut history = Vec::new();
    for call in calls {
        if let Input::Forget { .. } = call.input {
            history.push(operation(
                call.sent,
                call.sent,
                Step::ForgetBegan {
                    until: call.answered,
                },
            ));
        }
        match (&call.output, call.input) {
            (Output::Overloaded, _) | (Output::Unknown, Input::Lookup) => {}
            (Output::Unknown, _) => {
                history.push(operation(call.sent, call.sent, Step::Call(call.clone())))
            }
            _ => history.push(operation(
                call.sent,
                call.answered,
                Step::Call(call.clone()),
            )),
        }
    }
    check_operations(&history)
}

#[test]
fn the_model_rejects_what_the_promise_rules_out() {
    let begin = |attempt, take_over| Input::Begin {
        attempt,
        request: None,
        lease: 1_000_000,
        retention: 60_000_000,
        take_over,
        wait: 0,
    };
    let acquired = |number, fencing_token, recovering| Output::Acquired {
        number,
        recovering,
        checkpoint: None,
        fencing_token,
    };
    let complete = |response| Input::End {
        attempt: 1,
        kind: Kind::Complete(response),
    };
    // One call a second, after a first Begin.
    let allows = |steps: &[(Input, Output)]| {
        let steps = [(begin(1, false), acquired(1, 10, false))]
            .into_iter()
            .chain(steps.iter().cloned());
        let calls = (0..).zip(steps).map(|(second, (input, output))| Call {
            input,
            output,
            sent: second * 1_000_000,
            answered: second * 1_000_000 + 1000,
        });
        is_linearizable(&calls.collect::<Vec<_>>())
    };
    let replay = |response| (begin(2, false), Output::Replay(Phase::Completed(response)));
    assert!(allows(&[(complete(7), Output::Done), replay(7)]));
    assert!(allows(&[(complete(7), Output::Unknown), replay(7)]));
    assert!(allows(&[(begin(2, true), acquired(2, 11, true))]));

    assert!(
        !allows(&[(begin(2, false), acquired(2, 11, false))]),
        "acquired twice"
    );
    assert!(
        !allows(&[(begin(2, true), acquired(2, 10, true))]),
        "a repeated fencing token"
    );
    assert!(
        !allows(&[(complete(7), Output::Done), (complete(8), Output::Done)]),
        "two responses"
    );
    assert!(
        !allows(&[(complete(7), Output::Unknown), replay(8)]),
        "an invented response"
    );
    let doubt = (begin(2, false), Output::InDoubt { number: 1 });
    assert!(
        !allows(&[(complete(7), Output::Done), doubt]),
        "a lost write"
    );
    assert!(!allows(&[(Input::Lookup, Output::Absent)]), "a lost key");
}
