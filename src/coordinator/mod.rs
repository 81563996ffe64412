//! Runs commands against the store: many calls share one write, and none is answered before its commit.

mod admin;
mod caches;
mod clock;
mod queue;
mod round;
mod upkeep;
mod waiters;

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use opentelemetry::Context;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinError, JoinSet},
    time::{Instant, timeout_at},
};

pub use self::{
    admin::{Forgotten, Listed, Listing, NamespaceStats},
    clock::CLOCK_ERROR,
};
use self::{
    caches::{Guesses, Replays},
    clock::Clock,
    queue::{Job, Queue},
    waiters::Waiters,
};
use crate::{
    budget::Budget,
    domain::{Answer, Command, Key, Refusal},
    store::{Store, StoreError},
    telemetry::{StoreCall, Telemetry},
};

/// Large responses that were loaded and not yet sent, or that are in the replay cache.
const LOADED_BYTES: usize = 40 << 20;

pub type Outcome = Result<Answer, Refusal>;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Concurrent writes; the store's own choice if `None`.
    pub writers: Option<usize>,
    pub migrate: bool,
}

/// What a call brings with it besides its command.
#[derive(Clone)]
pub struct CallContext {
    /// When to stop waiting for the store and say so.
    pub deadline: Instant,
    /// The call's span, if it is being recorded.
    pub trace: Option<Context>,
}

/// How the store stood when it was last asked.
#[derive(Clone, Debug)]
pub enum Health {
    Starting,
    Up,
    Down(StoreError),
    /// The store could not be prepared, and waiting won't change that.
    Failed(StoreError),
}

pub struct Coordinator {
    store: Arc<dyn Store>,
    telemetry: Arc<Telemetry>,
    clock: Clock,
    queue: Queue,
    guesses: Guesses,
    replays: Replays,
    waiters: Waiters,
    loaded: Budget,
    health: watch::Sender<Health>,
}

/// The coordinator's background tasks. Dropping this stops them at once, as a crash would.
pub struct Tasks {
    coordinator: Arc<Coordinator>,
    writers: JoinSet<()>,
    upkeep: JoinSet<()>,
}

impl Tasks {
    /// Resolves if a task panics. The replica could then look well and write nothing.
    pub async fn panicked(&mut self) -> JoinError {
        loop {
            let ended = tokio::select! {
                Some(ended) = self.writers.join_next() => ended,
                Some(ended) = self.upkeep.join_next() => ended,
            };
            if let Err(error) = ended {
                return error;
            }
        }
    }

    /// Writes what is still queued, then lets go of the store.
    pub async fn flush(mut self) {
        self.coordinator.queue.close();
        self.writers.join_all().await;
        self.upkeep.shutdown().await;
        self.coordinator.store.close().await;
    }
}

/// The answers to submitted calls, each with its call's index, as they come.
pub struct Answers {
    receiver: mpsc::UnboundedReceiver<(usize, Outcome)>,
    deadline: Instant,
}

impl Answers {
    /// `None` once all have come, or at the deadline.
    pub async fn next(&mut self) -> Option<(usize, Outcome)> {
        match self.receiver.try_recv() {
            Ok(answer) => Some(answer),
            Err(_) => timeout_at(self.deadline, self.receiver.recv()).await.ok()?,
        }
    }
}

impl Coordinator {
    pub fn start(
        store: Arc<dyn Store>,
        settings: Settings,
        telemetry: Arc<Telemetry>,
    ) -> (Arc<Self>, Tasks) {
        let writer_count = settings.writers.unwrap_or_else(|| store.writers());
        let coordinator = Arc::new(Self {
            store,
            clock: Clock::default(),
            queue: Queue::new(telemetry.metrics.queued_calls.clone()),
            guesses: Guesses::new(),
            replays: Replays::new(),
            waiters: Waiters::new(telemetry.metrics.waiters.clone()),
            loaded: Budget::new(LOADED_BYTES),
            health: watch::Sender::new(Health::Starting),
            telemetry,
        });
        let mut writers = JoinSet::new();
        for _ in 0..writer_count {
            writers.spawn(coordinator.clone().run_writer());
        }
        let mut upkeep = JoinSet::new();
        upkeep.spawn(coordinator.clone().watch_store(settings.migrate));
        upkeep.spawn(coordinator.clone().sweep());
        upkeep.spawn(coordinator.clone().count_unfinished());
        upkeep.spawn(coordinator.clone().poll_for_waiters());
        let tasks = Tasks {
            coordinator: coordinator.clone(),
            writers,
            upkeep,
        };
        (coordinator, tasks)
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Queues the calls. Those on one key apply in order. Dropping the answers drops the Begins and
    /// Lookups that are not yet on their way to the store.
    pub fn submit(
        &self,
        calls: impl ExactSizeIterator<Item = (usize, Key, Command)>,
        context: &CallContext,
    ) -> Answers {
        // At most one answer a call, so the channel is bounded by the batch.
        let (reply, receiver) = mpsc::unbounded_channel();
        let mut jobs: Vec<Job> = Vec::with_capacity(calls.len());
        let mut job_of_key = HashMap::with_capacity(calls.len());
        for (index, key, command) in calls {
            let position = *job_of_key.entry(key.hash).or_insert(jobs.len());
            if position == jobs.len() {
                jobs.push(Job::new(key, reply.clone(), context.trace.clone()));
            }
            jobs[position].push(index, command);
        }
        jobs.retain(|job| !self.answer_from_cache(job));
        self.queue.admit(jobs);
        Answers {
            receiver,
            deadline: context.deadline,
        }
    }

    pub async fn call(&self, key: Key, command: Command, context: &CallContext) -> Outcome {
        let mut answers = self.submit([(0, key, command)].into_iter(), context);
        let answer = answers.next().await;
        answer.map_or_else(|| Err(Refusal::store_unavailable()), |(_, outcome)| outcome)
    }

    fn answer_from_cache(&self, job: &Job) -> bool {
        let [(index, begin @ Command::Begin(_))] = job.calls.as_slice() else {
            return false;
        };
        let Some(outcome) = self.replays.answer(job.key.hash, begin) else {
            return false;
        };
        self.telemetry.metrics.replay_cache_hits.increment(1);
        job.answer(*index, outcome);
        true
    }

    /// Times a store call, and counts its failure.
    async fn observed<T>(
        &self,
        call: StoreCall,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let started = Instant::now();
        let result = work.await;
        let elapsed = started.elapsed();
        self.telemetry
            .store_call_ended(call, elapsed, result.as_ref().err());
        result
    }
}
