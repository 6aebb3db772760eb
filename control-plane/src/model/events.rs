//! What has happened lately, for people to read. It is kept in memory only.

use std::{collections::VecDeque, time::Duration};

use varve_proto::limits::MAX_EVENTS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Counts from 1.
    pub number: u64,
    pub at: Duration,
    pub severity: Severity,
    /// One word for scripts, such as `device_failed`.
    pub kind: String,
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub struct Events(VecDeque<Event>);

impl Events {
    pub(super) fn push(&mut self, at: Duration, severity: Severity, kind: impl Into<String>, text: String) {
        let number = self.last_number() + 1;
        if self.0.len() == MAX_EVENTS {
            self.0.pop_front();
        }
        self.0.push_back(Event { number, at, severity, kind: kind.into(), text });
    }

    pub fn last_number(&self) -> u64 {
        self.0.back().map_or(0, |last| last.number)
    }

    /// Oldest first.
    pub fn after(&self, number: u64) -> impl Iterator<Item = &Event> {
        self.0.range(self.0.partition_point(|event| event.number <= number)..)
    }
}
