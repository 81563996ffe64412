//! Readiness, told to HTTP probes and to gRPC health checks alike, and the metrics page.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use tonic::body::Body;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::telemetry::Telemetry;

const SERVICES: [&str; 3] = [
    "",
    "onceward.v1.IdempotencyService",
    "onceward.v1.AdminService",
];

pub struct Probes {
    ready: AtomicBool,
    reporter: HealthReporter,
    telemetry: Arc<Telemetry>,
}

impl Probes {
    pub async fn new(reporter: HealthReporter, telemetry: Arc<Telemetry>) -> Self {
        let probes = Self {
            ready: AtomicBool::new(true),
            reporter,
            telemetry,
        };
        probes.set_ready(false).await;
        probes
    }

    pub async fn set_ready(&self, ready: bool) {
        if self.ready.swap(ready, Ordering::Relaxed) == ready {
            return;
        }
        let status = if ready {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        for service in SERVICES {
            self.reporter.set_service_status(service, status).await;
        }
    }

    /// An open health Watch would keep its connection from draining.
    pub async fn end_watches(&self) {
        for service in SERVICES {
            self.reporter.clone().clear_service_status(service).await;
        }
    }

    pub fn answer(&self, path: &str) -> Response<Body> {
        let (status, text) = match path {
            "/metrics" => (StatusCode::OK, self.telemetry.metrics.render()),
            // A restart doesn't mend a database, so liveness leaves it out.
            "/livez" => (StatusCode::OK, "live\n".to_owned()),
            "/readyz" if self.ready.load(Ordering::Relaxed) => {
                (StatusCode::OK, "ready\n".to_owned())
            }
            "/readyz" => (
                StatusCode::SERVICE_UNAVAILABLE,
                "not ready: the database is unavailable, or the server is stopping\n".to_owned(),
            ),
            _ => (
                StatusCode::NOT_FOUND,
                "try /metrics, /livez or /readyz\n".to_owned(),
            ),
        };
        let mut response = Response::new(Body::new(text));
        *response.status_mut() = status;
        let plain = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, plain);
        response
    }
}
