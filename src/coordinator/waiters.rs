//! Begins that wait for a key to change. A write here wakes them at once; one poll covers the rest.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use metrics::Gauge;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{CallContext, Coordinator, Outcome};
use crate::{
    domain::{Answer, Command, Key, KeyHash, Reason, Refusal},
    store::Loaded,
    telemetry::StoreCall,
};

/// A namespace may hold as many waiters as there are free places, so one alone gets half.
const CAPACITY: u32 = 24_000;

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const POLL_KEYS: usize = 1000;

#[derive(Default)]
struct Registry {
    /// The latest version seen of each key that somebody waits for.
    versions: HashMap<KeyHash, watch::Sender<i64>>,
    by_namespace: HashMap<String, u32>,
    total: u32,
}

pub struct Waiters {
    registry: Mutex<Registry>,
    arrived: Notify,
    dismissed: CancellationToken,
    gauge: Gauge,
}

struct Waiter<'a> {
    waiters: &'a Waiters,
    key: &'a Key,
    version: watch::Receiver<i64>,
}

impl Waiters {
    pub fn new(gauge: Gauge) -> Self {
        Self {
            registry: Mutex::default(),
            arrived: Notify::new(),
            dismissed: CancellationToken::new(),
            gauge,
        }
    }

    pub fn notify(&self, versions: impl Iterator<Item = (KeyHash, i64)>) {
        let registry = self.registry.lock();
        if registry.total == 0 {
            return;
        }
        for (key, version) in versions {
            if let Some(latest) = registry.versions.get(&key) {
                latest.send_if_modified(|latest| {
                    let is_newer = version > *latest;
                    *latest = version.max(*latest);
                    is_newer
                });
            }
        }
    }

    fn register<'a>(&'a self, key: &'a Key, seen: i64) -> Result<Waiter<'a>, Refusal> {
        let registry = &mut *self.registry.lock();
        let held = registry.by_namespace.get(&key.namespace).copied();
        if held.unwrap_or(0) >= CAPACITY - registry.total {
            return Err(Refusal::overloaded("waiting Begins"));
        }
        *registry
            .by_namespace
            .entry(key.namespace.clone())
            .or_default() += 1;
        registry.total += 1;
        self.gauge.set(registry.total);
        self.arrived.notify_one();
        let latest = registry.versions.entry(key.hash);
        Ok(Waiter {
            waiters: self,
            key,
            version: latest
                .or_insert_with(|| watch::Sender::new(seen))
                .subscribe(),
        })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let registry = &mut *self.waiters.registry.lock();
        // Under the lock, so that the count of receivers is exact.
        self.version = watch::channel(0).1;
        let latest = registry.versions.get(&self.key.hash);
        if latest.is_some_and(|latest| latest.receiver_count() == 0) {
            registry.versions.remove(&self.key.hash);
        }
        match registry.by_namespace.get_mut(&self.key.namespace) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(registry.by_namespace.remove(&self.key.namespace)),
        }
        registry.total -= 1;
        self.waiters.gauge.set(registry.total);
    }
}

impl Coordinator {
    /// Runs a Begin, and while it answers "in progress", runs it again whenever the key changes.
    pub async fn begin_waiting(
        &self,
        key: Key,
        begin: Command,
        until: Instant,
        context: &CallContext,
    ) -> Outcome {
        let mut waiter = None;
        let mut asked = Instant::now();
        let mut outcome = self.call(key.clone(), begin.clone(), context).await;
        while let Ok(Answer::InProgress {
            version,
            lease_left,
        }) = outcome
        {
            let waiter = match &mut waiter {
                Some(waiter) => waiter,
                None => waiter.insert(self.waiters.register(&key, version)?),
            };
            let lapse = Instant::now() + lease_left;
            let changed = waiter.version.wait_for(|latest| *latest > version);
            let woken = timeout_at(until.min(lapse), changed);
            let dismissed = self
                .waiters
                .dismissed
                .run_until_cancelled(woken)
                .await
                .is_none();
            if dismissed || Instant::now() >= until {
                return Ok(Answer::InProgress {
                    version,
                    lease_left: lease_left.saturating_sub(asked.elapsed()),
                });
            }
            let asked_again = Instant::now();
            match self.call(key.clone(), begin.clone(), context).await {
                // A crowd that wakes together keeps its place, and tries again.
                Err(refusal) if refusal.reason == Reason::Overloaded => sleep(POLL_INTERVAL).await,
                decided => (asked, outcome) = (asked_again, decided),
            }
        }
        outcome
    }

    /// From now on, waiting Begins answer "in progress" at once.
    pub fn dismiss_waiters(&self) {
        self.waiters.dismissed.cancel();
    }

    pub(super) async fn poll_for_waiters(self: Arc<Self>) {
        let mut pause = POLL_INTERVAL;
        loop {
            sleep(pause).await;
            let keys: Vec<KeyHash> = self
                .waiters
                .registry
                .lock()
                .versions
                .keys()
                .copied()
                .collect();
            if keys.is_empty() {
                self.waiters.arrived.notified().await;
            }
            let started = Instant::now();
            for keys in keys.chunks(POLL_KEYS) {
                let Ok(rows) = self
                    .observed(StoreCall::Poll, self.store.load(keys, 0))
                    .await
                else {
                    continue;
                };
                self.waiters
                    .notify(rows.into_iter().map(|(key, row)| match row {
                        Loaded::Whole(record) => (key, record.version),
                        Loaded::Deferred { version } => (key, version),
                    }));
            }
            // However many wait, the poll takes about a fifth of one connection's time.
            pause = (started.elapsed() * 4).clamp(POLL_INTERVAL, Duration::from_secs(1));
        }
    }
}
