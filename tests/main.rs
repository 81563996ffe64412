//! Every test of the service. Those that need a database server are ignored by default.

mod cli;
mod client;
mod conformance;
mod support;
