//! An idempotency service: a retried request must not book, charge or ship twice.
//!
//! ```text
//! gRPC, JSON ─► rpc ─► coordinator ─► store ─► SQLite | PostgreSQL | MySQL | Redis
//!                          │
//!                        domain
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`proto`] | The API's messages, generated from `proto/` |
//! | [`client`] | The Rust client |
//! | `domain` | Every rule about keys, free of I/O, clocks and protobuf |
//! | `coordinator` | Group commit, waiters, the replay cache, the sweeper and the clock |
//! | `store` | Loads rows, and writes them if unchanged: a folder an engine |
//! | `rpc` | Guards, converts and answers calls, as gRPC or JSON |
//! | `auth` | Tokens and what they are granted |
//! | `server` | Configuration, listeners, TLS, start-up and shutdown |
//! | `telemetry` | Metrics, traces and logs |
//! | `console` | The operator's page, embedded |
//! | `proxy` | The sidecar: the client's HTTP layer around a forwarder |
//! | `cli` | The `onceward` command |
//! | `budget` | Shares of memory and places, by owner and urgency |
//! | `reload` | Values that are rebuilt when their files change |
//! | `tie` | Bytes that hold a share of a limit until they are dropped |
//! | `turns` | A socket that keeps many small calls flowing on one connection |
//! | `fuzz` | What the fuzzers check about each parser; only in their builds and the tests |
//!
//! Only `proto` and `client` are a stable interface. The rest needs the `server` feature.

#[cfg(feature = "client")]
pub mod client;
pub mod proto;
#[cfg(feature = "client")]
mod tie;
#[cfg(feature = "client")]
mod turns;

#[cfg(feature = "server")]
pub mod auth;
#[cfg(feature = "server")]
mod budget;
#[cfg(feature = "server")]
pub mod cli;
#[cfg(feature = "server")]
mod console;
#[cfg(feature = "server")]
#[deny(clippy::disallowed_methods)]
pub mod coordinator;
#[cfg(feature = "server")]
#[deny(clippy::disallowed_methods)]
pub mod domain;
#[cfg(all(feature = "redis", any(test, fuzzing)))]
pub mod fuzz;
#[cfg(feature = "server")]
mod proxy;
#[cfg(feature = "server")]
mod reload;
#[cfg(feature = "server")]
#[deny(clippy::disallowed_methods)]
mod rpc;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
#[deny(clippy::disallowed_methods)]
pub mod store;
#[cfg(feature = "server")]
pub mod telemetry;
