//! What runs without being asked: the store's health and clock, the sweeper, and the gauges.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{CLOCK_ERROR, Coordinator, Health};
use crate::{
    domain::Time,
    store::{Risks, SWEEP_GRACE, StoreError, WRITE_WINDOW},
    telemetry::StoreCall,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(200);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_ROWS: usize = 1000;

const _: () =
    assert!(SWEEP_GRACE.as_millis() > WRITE_WINDOW.as_millis() + 4 * CLOCK_ERROR.as_millis());

impl Coordinator {
    pub(super) async fn watch_store(self: Arc<Self>, migrate: bool) {
        let mut risks = None;
        let mut is_up = false;
        loop {
            // After an outage this may be another server, with other settings.
            let mut probed = Ok(());
            if !is_up {
                probed = self.prepare(migrate && risks.is_none(), &mut risks).await;
            }
            if probed.is_ok() {
                probed = self.sample_clock().await;
            }
            is_up = probed.is_ok();
            self.telemetry.metrics.store_up.set(u8::from(is_up));
            match probed {
                Ok(()) => self.report(Health::Up),
                Err(error @ StoreError::Misconfigured(_)) if risks.is_none() => {
                    return self.report(Health::Failed(error));
                }
                Err(error) => self.report(Health::Down(error)),
            }
            self.replays.drop_stale();
            sleep(if is_up {
                PROBE_INTERVAL
            } else {
                PROBE_INTERVAL_WHILE_DOWN
            })
            .await;
        }
    }

    async fn prepare(&self, migrate: bool, known: &mut Option<Risks>) -> Result<(), StoreError> {
        let risks = self.store.prepare(migrate).await?;
        if known.as_ref() != Some(&risks) {
            self.telemetry.report_risks(&risks);
        }
        *known = Some(risks);
        Ok(())
    }

    async fn sample_clock(&self) -> Result<(), StoreError> {
        // The first answer may be slow only because it had to connect.
        for _ in 0..3 {
            let asked = Instant::now();
            self.clock.sample(asked, self.store.now().await?);
            if self.clock.now().is_some() {
                return Ok(());
            }
        }
        let cause = "the database answers too slowly to read its clock";
        Err(StoreError::Unavailable(cause.to_owned()))
    }

    fn report(&self, health: Health) {
        match (self.health.send_replace(health.clone()), health) {
            (Health::Down(_), Health::Up) => tracing::info!("the database is back"),
            (Health::Down(old), Health::Down(new)) if old.to_string() == new.to_string() => {}
            (_, Health::Down(error)) => {
                tracing::error!("the database is unavailable, and is being retried: {error}");
            }
            _ => {}
        }
    }

    /// The time, once the store is up.
    async fn time_when_up(&self) -> Time {
        let mut health = self.health();
        loop {
            let is_up = matches!(*health.borrow_and_update(), Health::Up);
            if is_up && let Some(now) = self.clock.now() {
                return now;
            }
            health
                .changed()
                .await
                .expect("the coordinator holds the sender");
        }
    }

    pub(super) async fn sweep(self: Arc<Self>) {
        loop {
            let now = self.time_when_up().await;
            let sweep = self.store.sweep(now - SWEEP_GRACE, SWEEP_ROWS);
            let swept = self.observed(StoreCall::Sweep, sweep).await.ok();
            self.telemetry.metrics.sweep_ended(swept, now);
            if swept != Some(SWEEP_ROWS) {
                sleep(SWEEP_INTERVAL).await;
            }
        }
    }

    pub(super) async fn count_unfinished(self: Arc<Self>) {
        loop {
            self.time_when_up().await;
            if let Ok(stats) = self.stats().await {
                let counts = stats.iter().map(|stats| {
                    let age = stats.oldest_in_doubt_age.unwrap_or_default();
                    (stats.namespace.as_str(), stats.running, stats.in_doubt, age)
                });
                self.telemetry.metrics.set_unfinished(counts);
            }
            sleep(COUNT_INTERVAL).await;
        }
    }
}
