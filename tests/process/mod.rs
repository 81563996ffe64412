//! The server as a process: starting, outages and stopping.

mod lifecycle;
mod start_up;
