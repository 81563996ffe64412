//! Makes a running row as large as a finished one.
//!
//! A page of finished rows ends in a gap too small for one more. A smaller running row would fit,
//! so after each vacuum every Begin would read an old page of its own, and log all 8 KiB of it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{
    domain::{Record, State},
    store::{Write, row},
};

/// PostgreSQL moves a larger response out of its row.
const INLINE_RESPONSE_BYTES: usize = 1800;

#[derive(Default)]
pub struct Padding {
    /// A moving average of what responses add to their rows.
    bytes: AtomicUsize,
}

impl Padding {
    pub fn learn_from(&self, writes: &[Write<'_>]) {
        let (mut count, mut total) = (0, 0);
        for write in writes.iter().filter(|w| w.record.state.is_final()) {
            let bytes = write.record.response.len();
            count += 1;
            total += if bytes > INLINE_RESPONSE_BYTES {
                0
            } else {
                bytes
            };
        }
        if let Some(mean) = total.checked_div(count) {
            let average = (7 * self.bytes.load(Relaxed) + mean).div_ceil(8);
            self.bytes.store(average, Relaxed);
        }
    }

    pub fn details(&self, record: &Record) -> Vec<u8> {
        match record.state {
            State::Running => row::encode_padded_details(record, self.bytes.load(Relaxed)),
            _ => row::encode_details(record),
        }
    }
}
