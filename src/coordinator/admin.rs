//! Operations on many keys: listing, counting and forgetting.

use std::{ops::Range, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{CallContext, Coordinator, caches::REPLAY_WINDOW};
use crate::{
    domain::{Answer, Command, Key, KeyHash, Reason, Record, Refusal, State, Time},
    store::{Page, Scan},
    telemetry::StoreCall,
};

/// A page that isn't full by then goes out short.
const LIST_TIME: Duration = Duration::from_secs(2);

const SCAN_ROWS: usize = 500;

/// How many of a tenant's keys share one wait for the replay caches.
const FORGET_KEYS: usize = 10_000;

/// Replicas' monotonic clocks may run at slightly different rates.
const CACHE_DRAIN: Duration = REPLAY_WINDOW.saturating_add(Duration::from_millis(50));

pub struct Listing {
    /// Its limit is the page's size.
    pub scan: Scan,
    pub created: Range<Time>,
}

#[derive(Default)]
pub struct Listed {
    pub records: Vec<(Key, Record, State)>,
    pub resume_after: Option<KeyHash>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forgotten {
    pub count: u64,
    pub unfinished: u64,
}

pub struct NamespaceStats {
    pub namespace: String,
    pub running: u64,
    pub in_doubt: u64,
    pub oldest_in_doubt_age: Option<Duration>,
}

/// A point a little before `end`, and not before `start`. A store may stop at a row of another
/// namespace, whose hash must not reach the caller in a page token.
fn blurred(start: Option<KeyHash>, end: KeyHash) -> KeyHash {
    let start = start.map_or(0, |start| u128::from_be_bytes(start.0));
    let end = u128::from_be_bytes(end.0);
    let grid = 1 << (end.saturating_sub(start) / 4).checked_ilog2().unwrap_or(0);
    KeyHash((end - end % grid).to_be_bytes())
}

impl Coordinator {
    fn now(&self) -> Result<Time, Refusal> {
        self.clock.now().ok_or_else(Refusal::store_unavailable)
    }

    async fn scan(&self, scan: &Scan, context: &CallContext) -> Result<Page, Refusal> {
        let page = self.observed(StoreCall::Scan, self.store.scan(scan));
        let late = "the deadline passed while walking the table; resend with a longer one, or none";
        match timeout_at(context.deadline, page).await {
            Ok(page) => page.map_err(|_| Refusal::store_unavailable()),
            Err(_) => Err(Reason::StoreUnavailable.because(late)),
        }
    }

    pub async fn list(&self, listing: Listing, context: &CallContext) -> Result<Listed, Refusal> {
        let started = Instant::now();
        let stop = started + LIST_TIME.min((context.deadline - started) / 2);
        let page_size = listing.scan.limit;
        let mut scan = Scan {
            limit: SCAN_ROWS,
            ..listing.scan
        };
        let mut listed = Listed::default();
        loop {
            let now = self.now()?;
            let page = self.scan(&scan, context).await?;
            let last_own = page.rows.last().map(|(key, _)| key.hash).or(scan.after);
            for (key, record) in page.rows {
                let state = record.state_at(now);
                if record.is_expired(now)
                    || scan.state.is_some_and(|wanted| wanted != state)
                    || !listing.created.contains(&record.created_at)
                {
                    continue;
                }
                if listed.records.len() == page_size {
                    listed.resume_after = listed.records.last().map(|(key, ..)| key.hash);
                    return Ok(listed);
                }
                listed.records.push((key, record, state));
            }
            if page.resume_after.is_none() || Instant::now() >= stop {
                listed.resume_after = page.resume_after.map(|end| blurred(last_own, end));
                return Ok(listed);
            }
            scan.after = page.resume_after;
        }
    }

    pub async fn stats(&self) -> Result<Vec<NamespaceStats>, Refusal> {
        let now = self.now()?;
        let counted = self.observed(StoreCall::Count, self.store.count_unfinished(now));
        let counted = counted.await.map_err(|_| Refusal::store_unavailable())?;
        let stats = counted.into_iter().map(|count| NamespaceStats {
            namespace: count.namespace,
            running: count.total - count.due,
            in_doubt: count.due,
            oldest_in_doubt_age: (count.due > 0).then(|| now.since(count.earliest_due_at)),
        });
        Ok(stats.collect())
    }

    /// Adds to `done` as it goes, so that the caller can report on a Forget that fails part-way.
    pub async fn forget_tenant(
        &self,
        namespace: String,
        tenant: String,
        force: bool,
        context: &CallContext,
        done: &mut Forgotten,
    ) -> Result<(), Refusal> {
        let mut scan = Scan {
            namespace,
            tenant: Some(tenant),
            limit: SCAN_ROWS,
            ..Scan::default()
        };
        let mut keys = Vec::new();
        loop {
            let page = self.scan(&scan, context).await?;
            keys.extend(page.rows.into_iter().map(|(key, _)| key));
            scan.after = page.resume_after;
            if scan.after.is_none() || keys.len() >= FORGET_KEYS {
                self.forget(std::mem::take(&mut keys), force, context, done)
                    .await?;
            }
            if scan.after.is_none() {
                return Ok(());
            }
        }
    }

    /// Final records take two steps, with a wait between that outlasts every replay cache.
    pub async fn forget(
        &self,
        keys: Vec<Key>,
        force: bool,
        context: &CallContext,
        done: &mut Forgotten,
    ) -> Result<(), Refusal> {
        let mut pending: Vec<_> = keys.into_iter().map(|key| (key, None)).collect();
        loop {
            let mut draining = Vec::new();
            for chunk in pending.chunks(SCAN_ROWS) {
                let calls = chunk.iter().enumerate().map(|(index, (key, drained))| {
                    let forget = Command::Forget {
                        force,
                        drained_version: *drained,
                    };
                    (index, key.clone(), forget)
                });
                let mut answers = self.submit(calls, context);
                for _ in chunk {
                    match answers
                        .next()
                        .await
                        .ok_or_else(Refusal::store_unavailable)?
                    {
                        (index, Ok(Answer::Draining { version })) => {
                            draining.push((chunk[index].0.clone(), Some(version)));
                        }
                        (_, Ok(answer)) => done.count += u64::from(answer == Answer::Forgotten),
                        (_, Err(refusal)) if refusal.reason == Reason::KeyUnfinished => {
                            done.unfinished += 1;
                        }
                        // Not "overloaded", which would promise that nothing was written.
                        (_, Err(_)) => return Err(Refusal::store_unavailable()),
                    }
                }
            }
            if draining.is_empty() {
                return Ok(());
            }
            if Instant::now() + CACHE_DRAIN > context.deadline {
                return Err(Reason::StoreUnavailable.because(
                    "Forget needs over 2 s to clear every replica's cache; resend it with a longer deadline",
                ));
            }
            sleep(CACHE_DRAIN).await;
            pending = draining;
        }
    }
}
