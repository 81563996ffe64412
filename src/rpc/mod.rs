//! The API. Every request enters through the [`Gateway`], so every route is guarded alike.

mod admin;
mod body;
mod caller;
mod errors;
mod gateway;
mod guard;
mod idempotency;
mod json;
mod method;
mod replies;
mod requests;
mod shape;

pub use gateway::Gateway;
pub use guard::Access;
