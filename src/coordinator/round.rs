//! Group commit: guess each key's record, decide, write on condition, and load only on a miss.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::{Coordinator, Outcome, queue::Job};
use crate::{
    budget::{Hold, Urgency},
    domain::{Command, Key, KeyHash, Record, Refusal, Time, decide},
    store::{Loaded, SMALL_RESPONSE_BYTES, StoreError, WRITE_WINDOW, Write},
    telemetry::StoreCall,
    tie::tie,
};

/// Every miss means that another writer got on, so only a very hot key comes near this.
const MAX_MISSES: u32 = 32;

/// Both fit the largest response.
const LOAD_BUDGETS: [usize; 2] = [4 << 20, 9 << 17];

/// All the jobs on one key.
struct Group {
    jobs: Vec<Job>,
    may_guess: bool,
    misses: u32,
}

/// A group's commands folded into at most one write. The answers hold only once that commits.
struct Plan {
    group: Group,
    expected_version: Option<i64>,
    record: Arc<Record>,
    outcomes: Vec<Outcome>,
}

impl Group {
    fn key(&self) -> &Key {
        &self.jobs[0].key
    }

    fn calls(&self) -> impl Iterator<Item = (&Job, &(usize, Command))> {
        (self.jobs.iter()).flat_map(|job| job.calls.iter().map(move |call| (job, call)))
    }

    /// The record to write, if any command changes it, and each command's answer.
    fn fold(&self, base: Option<&Arc<Record>>, now: Time) -> (Option<Arc<Record>>, Vec<Outcome>) {
        let mut changed = None;
        let outcomes = self.calls().map(|(_, (_, command))| {
            let (next, answer) = decide(changed.as_ref().or(base), command, now)?;
            if next.is_some() {
                changed = next;
            }
            Ok(answer)
        });
        let outcomes = outcomes.collect();
        (changed, outcomes)
    }

    fn answer(&self, outcomes: Vec<Outcome>) {
        for ((job, (index, _)), outcome) in self.calls().zip(outcomes) {
            job.answer(*index, outcome);
        }
    }

    fn refuse(&self, refusal: &Refusal) {
        self.jobs.iter().for_each(|job| job.refuse(refusal));
    }
}

/// In key order, which is the order in which a store must lock them.
fn group_by_key(mut jobs: Vec<Job>) -> Vec<Group> {
    jobs.sort_by_cached_key(|job| u128::from_be_bytes(job.key.hash.0));
    let mut groups: Vec<Group> = Vec::with_capacity(jobs.len());
    for job in jobs {
        match groups.last_mut() {
            Some(group) if group.key().hash == job.key.hash => group.jobs.push(job),
            _ => groups.push(Group {
                jobs: vec![job],
                may_guess: true,
                misses: 0,
            }),
        }
    }
    groups
}

/// Sets of groups that still need a round.
type Backlog = Vec<Vec<Group>>;

impl Coordinator {
    /// Writes belong to this task, so a caller that goes away can't cut one short.
    pub(super) async fn run_writer(self: Arc<Self>) {
        while let Some(jobs) = self.queue.take().await {
            let mut backlog = vec![group_by_key(jobs)];
            while let Some(groups) = backlog.pop() {
                self.round(groups, &mut backlog).await;
            }
            self.queue.written();
        }
    }

    async fn round(&self, mut groups: Vec<Group>, backlog: &mut Backlog) {
        groups.retain_mut(|group| {
            group.jobs.retain_mut(Job::drop_abandoned_calls);
            !group.jobs.is_empty()
        });
        // Read before the load, so that a slow load can't make a renewed lease look lapsed.
        let asked = Instant::now();
        let Some(now) = self.clock.now() else {
            return refuse_all(&groups, &Refusal::store_unavailable());
        };
        let mut plans = Vec::with_capacity(groups.len());
        let mut unknown = Vec::new();
        for group in groups {
            match self.plan_by_guess(group, now) {
                Ok(plan) => plans.push(plan),
                Err(group) => unknown.push(group),
            }
        }
        if !unknown.is_empty() {
            self.plan_by_loading(unknown, asked, now, &mut plans, backlog)
                .await;
            plans.sort_by_key(|plan| plan.group.key().hash);
        }
        if !plans.is_empty() {
            self.commit(plans, now, backlog).await;
        }
    }

    /// A guess is good only for a plan that writes, because the write is what verifies it.
    fn plan_by_guess(&self, mut group: Group, now: Time) -> Result<Plan, Group> {
        if !std::mem::take(&mut group.may_guess) {
            return Err(group);
        }
        let guess = self.guesses.take(group.key().hash);
        match (group.fold(guess.as_ref(), now), guess) {
            ((Some(record), outcomes), guess) => Ok(Plan {
                group,
                expected_version: guess.map(|guess| guess.version),
                record,
                outcomes,
            }),
            ((None, _), _) => Err(group),
        }
    }

    async fn plan_by_loading(
        &self,
        groups: Vec<Group>,
        asked: Instant,
        now: Time,
        plans: &mut Vec<Plan>,
        backlog: &mut Backlog,
    ) {
        let keys: Vec<KeyHash> = groups.iter().map(|group| group.key().hash).collect();
        let mut hold = LOAD_BUDGETS
            .into_iter()
            .find_map(|bytes| self.loaded.hold("", bytes, Urgency::Highest));
        let budget_bytes = hold.as_ref().map_or(0, Hold::amount);
        let load = self.observed(StoreCall::Load, self.store.load(&keys, budget_bytes));
        let mut rows: HashMap<_, _> = match load.await {
            Ok(rows) => rows.into_iter().collect(),
            Err(error) => return retry_or_refuse(groups, &error, backlog),
        };
        let mut deferred = Vec::new();
        for group in groups {
            let key = group.key().hash;
            let base = match rows.remove(&key) {
                None => None,
                Some(Loaded::Deferred { .. }) => {
                    deferred.push(group);
                    continue;
                }
                Some(Loaded::Whole(mut record)) => {
                    let bytes = record.response.len();
                    if bytes > SMALL_RESPONSE_BYTES {
                        let share = hold.as_mut().map(|hold| hold.split(bytes));
                        record.response = tie(record.response, share);
                    }
                    Some(Arc::new(record))
                }
            };
            match group.fold(base.as_ref(), now) {
                (Some(record), outcomes) => plans.push(Plan {
                    group,
                    expected_version: base.map(|base| base.version),
                    record,
                    outcomes,
                }),
                (None, outcomes) => {
                    if let Some(record) = &base {
                        self.guesses.keep(key, record);
                        self.replays.keep(key, record, asked, now);
                    }
                    group.answer(outcomes);
                }
            }
        }
        if budget_bytes == 0 {
            refuse_all(&deferred, &Refusal::overloaded("large responses in memory"));
        } else if !deferred.is_empty() {
            backlog.push(deferred);
        }
    }

    async fn commit(&self, plans: Vec<Plan>, now: Time, backlog: &mut Backlog) {
        let writes = plans.iter().map(|plan| Write {
            key: plan.group.key(),
            expected_version: plan.expected_version,
            record: &plan.record,
        });
        let writes: Vec<_> = writes.collect();
        let jobs = plans.iter().flat_map(|plan| &plan.group.jobs);
        let span =
            (self.telemetry).write_began(writes.len(), jobs.filter_map(|j| j.trace.as_ref()));
        let write = self.store.write(&writes, now + WRITE_WINDOW);
        let written = self.observed(StoreCall::Write, write).await;
        drop(span);
        let missed: HashSet<KeyHash> = match written {
            Ok(missed) => missed.into_iter().collect(),
            Err(error) => {
                let groups = plans.into_iter().map(|plan| plan.group).collect();
                return retry_or_refuse(groups, &error, backlog);
            }
        };
        self.waiters.notify(plans.iter().filter_map(|plan| {
            let key = plan.group.key().hash;
            (!missed.contains(&key)).then_some((key, plan.record.version))
        }));
        let mut again = Vec::new();
        for plan in plans {
            let key = plan.group.key().hash;
            if missed.contains(&key) {
                again.push(plan.group);
            } else {
                self.guesses.keep(key, &plan.record);
                plan.group.answer(plan.outcomes);
            }
        }
        retry(again, backlog);
    }
}

fn refuse_all(groups: &[Group], refusal: &Refusal) {
    groups.iter().for_each(|group| group.refuse(refusal));
}

/// For groups of which nothing was written.
fn retry(mut groups: Vec<Group>, backlog: &mut Backlog) {
    groups.retain_mut(|group| {
        group.misses += 1;
        if group.misses == MAX_MISSES {
            group.refuse(&Refusal::overloaded("concurrent writes to this key"));
        }
        group.misses < MAX_MISSES
    });
    if !groups.is_empty() {
        backlog.push(groups);
    }
}

fn retry_or_refuse(mut groups: Vec<Group>, error: &StoreError, backlog: &mut Backlog) {
    match error {
        StoreError::Contended(_) => retry(groups, backlog),
        // Halving finds the row that the engine rejects, and spares the others.
        StoreError::BadRow(_) if groups.len() > 1 => {
            backlog.push(groups.split_off(groups.len() / 2));
            backlog.push(groups);
        }
        _ => refuse_all(&groups, &Refusal::store_unavailable()),
    }
}
