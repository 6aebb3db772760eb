//! A line on the terminal that says how far a run is.

use std::{cell::Cell, time::Duration};

use varve_io::Runtime;

use super::interrupt::Interrupt;
use crate::{size, status_line::StatusLine};

const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Default)]
pub(super) enum Phase {
    #[default]
    Connecting,
    Scanning,
    Running,
    Verifying,
}

#[derive(Default)]
pub(super) struct Progress {
    phase: Cell<Phase>,
    /// Within the phase.
    moved_bytes: Cell<u64>,
}

impl Progress {
    pub(super) fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.moved_bytes.set(0);
    }

    pub(super) fn add(&self, bytes: u64) {
        self.moved_bytes.update(|moved| moved + bytes);
    }

    /// Ends only with an interruption. The line disappears when the future does.
    pub(super) async fn show_until(&self, runtime: &(dyn Runtime + 'static), interrupt: &Interrupt) -> anyhow::Error {
        let mut line = StatusLine::default();
        let started = runtime.now();
        loop {
            if let Err(interruption) = interrupt.check() {
                return interruption;
            }
            line.show(&format!("{} s, {}", (runtime.now() - started).as_secs(), self.describe()));
            runtime.sleep(INTERVAL).await;
        }
    }

    fn describe(&self) -> String {
        let moved = size::human(self.moved_bytes.get());
        match self.phase.get() {
            Phase::Connecting => "connecting".into(),
            Phase::Scanning => format!("checking for other data: {moved}"),
            Phase::Running => format!("running: {moved}"),
            Phase::Verifying => format!("reading back: {moved}"),
        }
    }
}
