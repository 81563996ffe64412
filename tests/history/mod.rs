//! Records what callers asked and were told, and checks it against a model of the guarantees.
//! The simulation and the fault suite share this.

mod call;
mod checker;
mod model;
pub mod workload;

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use tokio::time::Instant;

pub use self::call::{Call, Input, Kind, Output, Phase};

/// Set to run the long modes: how many faults to inject, or seeds to simulate.
pub fn scale(variable: &str, quick: u64) -> u64 {
    std::env::var(variable).map_or(quick, |text| text.parse().expect("a whole number"))
}

pub struct History {
    started: Instant,
    /// How long after its answer a call with an unknown outcome may still take effect.
    linger: Duration,
    calls: Mutex<BTreeMap<u64, Vec<Call>>>,
}

impl History {
    pub fn new(linger: Duration) -> Self {
        Self {
            started: Instant::now(),
            linger,
            calls: Mutex::default(),
        }
    }

    fn now(&self) -> i64 {
        self.started.elapsed().as_micros() as i64
    }

    pub async fn record(
        &self,
        key: u64,
        input: Input,
        call: impl Future<Output = Output>,
    ) -> Output {
        let sent = self.now();
        let output = call.await;
        let mut answered = self.now();
        if output == Output::Unknown {
            answered += self.linger.as_micros() as i64;
        }
        let call = Call {
            input,
            output: output.clone(),
            sent,
            answered,
        };
        self.calls
            .lock()
            .unwrap()
            .entry(key)
            .or_default()
            .push(call);
        output
    }

    pub fn keys(&self) -> Vec<u64> {
        self.calls.lock().unwrap().keys().copied().collect()
    }

    /// How many calls got each kind of answer.
    pub fn tally(&self) -> BTreeMap<String, usize> {
        let mut tally = BTreeMap::new();
        for call in self.calls.lock().unwrap().values().flatten() {
            *tally.entry(call.output.kind()).or_default() += 1;
        }
        tally
    }

    /// The calls on the first key that no correct service could have answered so.
    pub fn violation(&self) -> Option<String> {
        let calls = self.calls.lock().unwrap();
        let (key, calls) = calls
            .iter()
            .find(|(_, calls)| !checker::is_linearizable(calls))?;
        let lines = calls.iter().map(|call| format!("{call:?}\n"));
        Some(format!(
            "key {key} is not linearizable:\n{}",
            lines.collect::<String>()
        ))
    }
}
