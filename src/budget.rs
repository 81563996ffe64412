//! Memory budgets: a buffer holds its share for exactly as long as it lives.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A share of a budget, given back when dropped.
pub type Hold = OwnedSemaphorePermit;

pub struct Budget(Arc<Semaphore>);

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Semaphore::new(capacity)))
    }

    /// Refuses more than half of what is free, so a flood of large buffers leaves room for small ones.
    pub fn hold(&self, amount: usize) -> Option<Hold> {
        if amount > self.0.available_permits() / 2 {
            return None;
        }
        let amount = u32::try_from(amount).ok()?;
        self.0.clone().try_acquire_many_owned(amount).ok()
    }
}

/// Keeps `guard` alive until the last view of `bytes` is gone.
pub fn tie(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct Tied<G> {
        bytes: Bytes,
        _guard: G,
    }
    impl<G> AsRef<[u8]> for Tied<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Tied {
        bytes,
        _guard: guard,
    })
}
