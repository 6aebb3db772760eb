//! Ctrl-C and SIGTERM as a flag, so that a run can withdraw its publication before it ends.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigSet, Signal};

pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Call this before any other thread starts, since threads inherit the mask. A second signal ends the process.
    pub(super) fn catch() -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        let raised = Arc::new(AtomicBool::new(false));
        let interrupt = Self(raised.clone());
        thread::Builder::new().name("signals".into()).spawn(move || {
            while let Ok(signal) = signals.wait() {
                if raised.swap(true, Ordering::Relaxed) {
                    std::process::exit(128 + signal as i32);
                }
            }
        })?;
        Ok(interrupt)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.0.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }
}
