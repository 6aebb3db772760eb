//! A bound on the memory that jobs hold at once.

use tokio::sync::{Semaphore, SemaphorePermit};

/// First come, first served.
pub struct MemoryLimit {
    kibibytes: Semaphore,
    limit_bytes: u64,
}

fn permits(bytes: u64) -> u32 {
    u32::try_from(bytes >> 10).expect("the limit is in range")
}

impl MemoryLimit {
    pub fn new(limit_bytes: u64) -> Self {
        let limit_bytes = limit_bytes.clamp(1 << 20, 1 << 36);
        Self { kibibytes: Semaphore::new(permits(limit_bytes) as usize), limit_bytes }
    }

    /// A job that is larger than the limit gets all of it.
    pub async fn reserve(&self, bytes: u64) -> SemaphorePermit<'_> {
        self.kibibytes.acquire_many(permits(bytes.min(self.limit_bytes))).await.expect("it is never closed")
    }
}
