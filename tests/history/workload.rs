//! Seeded callers that crowd onto a few keys, resend, stall, crash and operate.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use fastrand::Rng;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::sleep;

use super::{History, Input, Kind, Output, Phase};

/// Several replicas, of which `choice` picks one.
pub trait Replicas {
    async fn call(&self, choice: usize, key: u64, input: Input) -> Output;
}

pub struct Workload<'a, R> {
    replicas: &'a R,
    history: &'a History,
    callers: u64,
    /// The longest that a caller pauses between two calls.
    pause_ms: u64,
    begins: AtomicU64,
    stopped: AtomicBool,
}

impl<'a, R: Replicas> Workload<'a, R> {
    pub fn new(replicas: &'a R, history: &'a History, callers: u64, pause_ms: u64) -> Self {
        Self {
            replicas,
            history,
            callers,
            pause_ms,
            begins: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
        }
    }

    /// Runs the callers for as long as `faults` takes, and then reads every key once more.
    pub async fn run(&self, seed: u64, faults: impl Future<Output = ()>) {
        let callers = (0..self.callers).map(async |caller| {
            let mut random = Rng::with_seed(seed << 16 | caller);
            while !self.stopped.load(Relaxed) {
                self.request(&mut random).await;
            }
        });
        tokio::join!(join_all(callers), async {
            faults.await;
            self.stopped.store(true, Relaxed);
        });
        let read = async |key| {
            let found = self
                .send(&mut Rng::with_seed(key), key, Input::Lookup)
                .await;
            assert!(
                matches!(found, Output::Found { .. } | Output::Absent),
                "{found:?}"
            );
        };
        stream::iter(self.history.keys())
            .for_each_concurrent(64, read)
            .await;
    }

    /// Resends as the guarantees say, to any replica.
    async fn send(&self, random: &mut Rng, key: u64, input: Input) -> Output {
        let mut output = Output::Unknown;
        for _ in 0..200 {
            output = self
                .history
                .record(key, input, self.replicas.call(random.usize(..), key, input))
                .await;
            if !matches!(output, Output::Unknown | Output::Overloaded) {
                break;
            }
            sleep(Duration::from_millis(random.u64(..400))).await;
        }
        output
    }

    async fn pause(&self, random: &mut Rng) {
        let longest = if random.u8(..8) == 0 {
            self.pause_ms
        } else {
            self.pause_ms / 50
        };
        sleep(Duration::from_millis(random.u64(..=longest))).await;
    }

    async fn request(&self, random: &mut Rng) {
        let attempt = self.begins.fetch_add(1, Relaxed) + 1;
        // About six requests a key, close together; now and then one returns to an old key.
        let newest = attempt / 6 + self.callers / 4;
        let reach = if random.u8(..6) == 0 {
            16 * self.callers
        } else {
            self.callers / 4
        };
        let key = newest.saturating_sub(random.u64(..=reach));
        // Each loose call multiplies what the checker must try.
        if self.history.loose_calls(key) >= 3 {
            return self.pause(random).await;
        }
        let lease = random.i64(100_000..1_500_000);
        let begin = Input::Begin {
            attempt,
            request: *random
                .choice(&[None, Some(1), Some(1), Some(1), Some(1), Some(2)])
                .unwrap(),
            lease,
            retention: *random
                .choice(&[1_000_000, 3_000_000, 3_600_000_000])
                .unwrap(),
            take_over: random.bool(),
            wait: if random.u8(..16) == 0 { 200_000 } else { 0 },
        };
        let output = self.send(random, key, begin).await;
        self.pause(random).await;
        match output {
            Output::Acquired { .. } => self.work(random, key, attempt, lease).await,
            Output::InDoubt { .. } => self.resolve(random, key, attempt as u32).await,
            _ if random.u8(..100) == 0 => {
                let forget = Input::Forget {
                    force: random.bool(),
                };
                self.send(random, key, forget).await;
            }
            _ => {}
        }
    }

    async fn work(&self, random: &mut Rng, key: u64, attempt: u64, lease: i64) {
        // No steps is a crash, and steps after an ending are late copies.
        for _ in 0..*random.choice(&[0, 1, 1, 1, 1, 2, 2, 3]).unwrap() {
            let response = attempt as u32 * 2 + random.u32(..2);
            let end = |kind| Input::End { attempt, kind };
            let input = match random.u8(..10) {
                0..3 => end(Kind::Complete(response)),
                3 => end(Kind::Permanent(response)),
                4 => end(Kind::InDoubt),
                5..8 => end(Kind::Retryable {
                    doubt_cleared: random.bool(),
                }),
                _ => Input::Extend {
                    attempt,
                    lease,
                    sequence: random.u64(1..4),
                },
            };
            self.send(random, key, input).await;
            self.pause(random).await;
        }
    }

    async fn resolve(&self, random: &mut Rng, key: u64, response: u32) {
        if let Output::Found { version, .. } = self.send(random, key, Input::Lookup).await {
            self.pause(random).await;
            let phases = [
                Phase::Released,
                Phase::Released,
                Phase::Completed(response),
                Phase::Failed(response),
            ];
            let phase = *random.choice(&phases).unwrap();
            self.send(random, key, Input::Resolve { version, phase })
                .await;
        }
    }
}

/// The text of a checkpoint or a response, as numbers.
pub fn numbers<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let numbers = str::from_utf8(bytes)
        .ok()?
        .split(' ')
        .map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}
