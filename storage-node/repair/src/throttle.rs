//! Bounding the memory of a device's repairs and scrubs, and making them give way to clients.

use std::{rc::Rc, time::Duration};

use tokio::sync::{Mutex, SemaphorePermit};
use varve_io::{MemoryLimit, Runtime, Time};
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
    memory: MemoryLimit,
    resting: Mutex<()>,
}

impl Throttle {
    pub(crate) fn new(runtime: Rc<dyn Runtime>, memory_bytes: u64) -> Self {
        Self { runtime, memory: MemoryLimit::new(memory_bytes.min(1 << 30)), resting: Mutex::new(()) }
    }

    pub(crate) fn step_rows(layout: Layout, is_busy: bool) -> u32 {
        (if is_busy { BUSY_STEP_BYTES } else { IDLE_STEP_BYTES } / layout.strip.bytes()).max(1)
    }

    /// Room for a step of `shards` shards.
    pub(crate) async fn reserve(&self, layout: Layout, shards: u8) -> SemaphorePermit<'_> {
        self.memory.reserve(u64::from(Self::step_rows(layout, false) * layout.strip.bytes()) * u64::from(shards)).await
    }

    pub(crate) async fn after_step(&self, began: Time, is_busy: bool) {
        if is_busy {
            let rest = ((self.runtime.now() - began) * REST_RATIO).min(LONGEST_REST);
            let _alone = self.resting.lock().await;
            self.runtime.sleep(rest).await;
        }
    }
}
