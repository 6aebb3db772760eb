//! Bounding the memory of a device's repairs and scrubs, and making them give way to clients.

use std::{rc::Rc, time::Duration};

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use varve_io::{Runtime, Time};
use varve_types::Layout;

/// What one step moves of one shard. Beside clients it is small, so that no command waits long behind it.
const IDLE_STEP_BYTES: u32 = 512 << 10;
const BUSY_STEP_BYTES: u32 = 32 << 10;
/// Beside clients, each step is followed by a rest this many times as long, and rests do not overlap.
const REST_RATIO: u32 = 4;
/// So that repair goes on however slow the devices are under load.
const LONGEST_REST: Duration = Duration::from_millis(100);

/// Each device has its own, so that one that hangs holds up no other.
pub(crate) struct Throttle {
    runtime: Rc<dyn Runtime>,
    kibibytes: Semaphore,
    limit_kibibytes: u32,
    resting: Mutex<()>,
}

impl Throttle {
    pub(crate) fn new(runtime: Rc<dyn Runtime>, memory_bytes: u64) -> Self {
        let limit_kibibytes = u32::try_from(memory_bytes.clamp(1 << 20, 1 << 30) >> 10).expect("it is clamped");
        let kibibytes = Semaphore::new(limit_kibibytes as usize);
        Self { runtime, kibibytes, limit_kibibytes, resting: Mutex::new(()) }
    }

    pub(crate) fn step_rows(layout: Layout, is_busy: bool) -> u32 {
        (if is_busy { BUSY_STEP_BYTES } else { IDLE_STEP_BYTES } / layout.strip.bytes()).max(1)
    }

    /// Room for a step of `shards` shards. A job that is larger than the limit gets all of it.
    pub(crate) async fn reserve(&self, layout: Layout, shards: u8) -> SemaphorePermit<'_> {
        let kibibytes = Self::step_rows(layout, false) * (layout.strip.bytes() >> 10) * u32::from(shards);
        self.kibibytes.acquire_many(kibibytes.min(self.limit_kibibytes)).await.expect("it is never closed")
    }

    pub(crate) async fn after_step(&self, began: Time, is_busy: bool) {
        if is_busy {
            let rest = ((self.runtime.now() - began) * REST_RATIO).min(LONGEST_REST);
            let _alone = self.resting.lock().await;
            self.runtime.sleep(rest).await;
        }
    }
}
