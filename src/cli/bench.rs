//! `onceward bench`: closed-loop callers, each running cycles of Begin and Complete.

use std::{process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use clap::value_parser;
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use uuid::Uuid;

use super::connect::Connection;
use crate::{
    client::Client,
    proto::{BeginRequest, CompleteRequest, KeyId, StoredResponse, begin_response::Outcome},
    server::config::positive_duration,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    /// One RPC a call
    Unary,
    /// Concurrent calls share Batch RPCs
    Shared,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// How many callers run cycles at once
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=50_000))]
    callers: u32,

    /// How long to run
    #[arg(long, default_value = "10s", value_parser = positive_duration)]
    duration: Duration,

    #[arg(long, default_value = "shared", ignore_case = true)]
    mode: Mode,

    /// The size of each response's body
    #[arg(long, default_value_t = 256, value_name = "BYTES", value_parser = value_parser!(u32).range(..=1 << 20))]
    body_bytes: u32,

    /// How long the server keeps the keys that this makes
    #[arg(long, default_value = "1h", value_parser = positive_duration)]
    retention: Duration,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

#[derive(serde::Serialize)]
struct Report {
    mode: Mode,
    callers: u32,
    seconds: f64,
    cycles: u64,
    cycles_per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    errors: u64,
}

struct Tally {
    cycle_micros: Histogram<u64>,
    errors: u64,
    first_error: Option<anyhow::Error>,
}

struct Load {
    client: Client,
    namespace: String,
    body: Bytes,
    retention: prost_types::Duration,
    tally: Mutex<Tally>,
}

impl Load {
    fn fresh_id(&self) -> KeyId {
        KeyId {
            namespace: self.namespace.clone(),
            tenant: String::new(),
            operation: "bench".to_owned(),
            key: Uuid::new_v4().to_string(),
        }
    }

    async fn cycle(&self, number: u64) -> Result<()> {
        let (id, attempt_id) = (self.fresh_id(), Uuid::new_v4().to_string());
        let begin = BeginRequest {
            id: Some(id.clone()),
            json_payload: format!(r#"{{"order":{number},"amount":1999,"currency":"EUR"}}"#),
            attempt_id: attempt_id.clone(),
            retention: Some(self.retention),
            ..BeginRequest::default()
        };
        match self.client.begin(begin).await?.outcome {
            Some(Outcome::Acquired(got))
                if got.attempt_id == attempt_id && got.attempt_number == 1 => {}
            _ => bail!("a fresh key was not acquired as attempt 1"),
        }
        let complete = CompleteRequest {
            id: Some(id),
            attempt_id,
            response: Some(StoredResponse {
                status_code: 201,
                body: self.body.clone(),
                ..StoredResponse::default()
            }),
        };
        let completed = self.client.complete(complete).await?;
        ensure!(
            completed.expire_time.is_some(),
            "Complete gave no expire_time"
        );
        Ok(())
    }

    async fn call_until(self: Arc<Self>, end: Instant) {
        let mut started = Instant::now();
        for number in 0.. {
            match self.cycle(number).await {
                Ok(()) => {
                    let micros = u64::try_from(started.elapsed().as_micros()).unwrap_or(u64::MAX);
                    self.tally.lock().cycle_micros.saturating_record(micros);
                }
                Err(error) => {
                    self.count_error(error);
                    sleep(Duration::from_millis(100)).await;
                }
            }
            started = Instant::now();
            if started >= end {
                return;
            }
        }
    }

    fn count_error(&self, error: anyhow::Error) {
        let mut tally = self.tally.lock();
        tally.errors += 1;
        tally.first_error.get_or_insert(error);
    }
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments {
        mode,
        callers,
        duration,
        connection,
        ..
    } = arguments;
    let load = Arc::new(Load {
        client: connection.builder()?.share(mode == Mode::Shared).build()?,
        namespace: connection.namespace.unwrap_or_default(),
        body: random_bytes(arguments.body_bytes as usize),
        retention: arguments.retention.try_into()?,
        tally: Mutex::new(Tally {
            cycle_micros: Histogram::new_with_max(3_600_000_000, 3)?,
            errors: 0,
            first_error: None,
        }),
    });
    // A wrong address or token is one clear error, not a run of them.
    let probe = crate::proto::LookupRequest {
        id: Some(load.fresh_id()),
    };
    load.client
        .lookup(probe)
        .await
        .with_context(|| format!("cannot use {}", connection.url))?;

    let started = Instant::now();
    let mut running = JoinSet::new();
    for _ in 0..callers {
        running.spawn(load.clone().call_until(started + duration));
    }
    let style = ProgressStyle::with_template("{bar:30} {elapsed} {msg}")?;
    let progress = ProgressBar::new(1000).with_style(style);
    let mut all_done = std::pin::pin!(running.join_all());
    while timeout(Duration::from_millis(250), &mut all_done)
        .await
        .is_err()
    {
        let tally = load.tally.lock();
        progress.set_message(format!(
            "{} cycles, {} errors",
            tally.cycle_micros.len(),
            tally.errors
        ));
        progress.set_position((started.elapsed().div_duration_f64(duration) * 1000.0) as u64);
    }
    let seconds = started.elapsed().as_secs_f64();
    progress.finish_and_clear();

    let tally = load.tally.lock();
    let millis = |quantile| tally.cycle_micros.value_at_quantile(quantile) as f64 / 1000.0;
    let cycles = tally.cycle_micros.len();
    let report = Report {
        mode,
        callers,
        seconds,
        cycles,
        cycles_per_second: (cycles as f64 / seconds).round(),
        p50_ms: millis(0.5),
        p99_ms: millis(0.99),
        errors: tally.errors,
    };
    if arguments.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        let Report {
            cycles_per_second,
            p50_ms,
            p99_ms,
            errors,
            ..
        } = report;
        println!(
            "{cycles} cycles in {seconds:.1} s: {cycles_per_second} a second, \
             p50 {p50_ms:.2} ms, p99 {p99_ms:.2} ms, {errors} errors"
        );
    }
    let Some(error) = &tally.first_error else {
        return Ok(ExitCode::SUCCESS);
    };
    eprintln!("the first error: {error:#}");
    Ok(ExitCode::FAILURE)
}

/// Random, so that no layer gains from compressing them.
fn random_bytes(length: usize) -> Bytes {
    let blocks = std::iter::repeat_with(|| Uuid::new_v4().into_bytes());
    blocks.flatten().take(length).collect()
}
