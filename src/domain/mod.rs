//! The rules. Nothing here does I/O, reads a clock, draws a random number or knows protobuf.

mod command;
mod digest;
mod key;
pub mod limits;
mod record;
mod refusal;
mod time;
mod transition;

pub use command::{Answer, Begin, Command, Failure, Grant, Verdict};
pub use digest::RequestDigest;
pub use key::{Key, KeyHash, check_name, parse_namespace};
pub use record::{Attempt, Labels, Record, State};
pub use refusal::{Reason, Refusal};
pub use time::Time;
pub use transition::decide;
