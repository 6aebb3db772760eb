//! The timed phase: a fixed number of commands in flight, and what each block must hold afterwards.
//!
//! The span is cut into slots of one command's size, so two commands overlap only if they have the same slot.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use varve_io::{AlignedBuf, Time};

use super::{
    drive::Drive,
    stamp::{BLOCK_BYTES, Defect, Stamp, blocks},
};

/// Keeps the record of versions to about 1 GiB.
const MAX_TRACKED_SLOTS: usize = 1 << 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Pattern {
    Randread,
    Randwrite,
    Read,
    Write,
    /// Half reads, half writes
    Randrw,
}

impl Pattern {
    pub(super) fn writes(self) -> bool {
        matches!(self, Self::Randwrite | Self::Write | Self::Randrw)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Length {
    Time(Duration),
    /// Rounded up to whole commands.
    Bytes(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) pattern: Pattern,
    /// Whole blocks.
    pub(super) command_bytes: u32,
    pub(super) depth: usize,
    pub(super) length: Length,
    /// At least one. They start at offset 0.
    pub(super) slots: u64,
    pub(super) seed: u64,
    pub(super) verify: bool,
}

impl Plan {
    pub(super) fn span_bytes(&self) -> u64 {
        self.offset(self.slots)
    }

    fn offset(&self, slot: u64) -> u64 {
        slot * u64::from(self.command_bytes)
    }

    fn tracks_versions(&self) -> bool {
        self.verify && self.pattern.writes()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("verification failed for the block at offset {offset}: {defect}")]
pub(super) struct Mismatch {
    pub(super) offset: u64,
    pub(super) defect: Defect,
}

pub(super) struct Load<'a> {
    drive: &'a Drive,
    plan: &'a Plan,
    run: u64,
    state: RefCell<State>,
}

struct State {
    random: fastrand::Rng,
    issued: u64,
    next_slot: u64,
    /// These two are kept only while versions are tracked.
    busy: BTreeSet<u64>,
    versions: BTreeMap<u64, u64>,
    last_completion: Time,
    tally: Tally,
}

pub(super) struct Tally {
    /// These two are of the timed phase.
    pub(super) latencies_ns: Histogram<u64>,
    pub(super) longest_pause: Duration,
    pub(super) verified_blocks: u64,
}

struct Operation {
    slot: u64,
    /// `None` for a read.
    version: Option<u64>,
}

impl<'a> Load<'a> {
    pub(super) fn new(drive: &'a Drive, plan: &'a Plan) -> Self {
        let state = State {
            random: fastrand::Rng::with_seed(plan.seed),
            issued: 0,
            next_slot: 0,
            busy: BTreeSet::new(),
            versions: BTreeMap::new(),
            last_completion: drive.runtime.now(),
            tally: Tally {
                latencies_ns: Histogram::new(3).expect("three significant digits are allowed"),
                longest_pause: Duration::ZERO,
                verified_blocks: 0,
            },
        };
        Self { drive, plan, run: drive.runtime.random(), state: RefCell::new(state) }
    }

    /// Returns how long it took, to the last completion.
    pub(super) async fn run(&self) -> Result<Duration> {
        let mut workers = self.plan.depth;
        if self.plan.tracks_versions() {
            workers = workers.min(usize::try_from(self.plan.slots).unwrap_or(usize::MAX));
        }
        let started = self.drive.runtime.now();
        try_join_all((0..workers).map(|_| self.work(started))).await?;
        Ok(self.drive.runtime.now() - started)
    }

    /// Checks every block whose version is tracked.
    pub(super) async fn read_back(&self) -> Result<()> {
        let versions = std::mem::take(&mut self.state.borrow_mut().versions);
        let remaining = RefCell::new(versions.into_iter());
        let next = || remaining.borrow_mut().next();
        let check = async |_| -> Result<()> {
            while let Some((slot, version)) = next() {
                let data = self.drive.read(self.plan.offset(slot), self.plan.command_bytes).await?;
                self.verify(slot, Some(version), &data)?;
            }
            Ok(())
        };
        try_join_all((0..self.plan.depth).map(check)).await.map(drop)
    }

    pub(super) fn finish(self) -> Tally {
        self.state.into_inner().tally
    }

    async fn work(&self, started: Time) -> Result<()> {
        let mut now = started;
        while let Some(Operation { slot, version }) = self.next(now - started) {
            let offset = self.plan.offset(slot);
            let outgoing = version.map(|version| self.fill(offset, version));
            let sent = self.drive.runtime.now();
            let incoming = match outgoing {
                Some(data) => self.drive.write(offset, data).await.map(|()| None)?,
                None => Some(self.drive.read(offset, self.plan.command_bytes).await?),
            };
            now = self.drive.runtime.now();
            self.time(sent, now)?;
            if self.plan.verify {
                self.account(slot, version, incoming)?;
            }
        }
        Ok(())
    }

    fn time(&self, sent: Time, completed: Time) -> Result<()> {
        let State { last_completion, tally, .. } = &mut *self.state.borrow_mut();
        tally.longest_pause = tally.longest_pause.max(completed - std::mem::replace(last_completion, completed));
        Ok(tally.latencies_ns.record((completed - sent).as_nanos().try_into()?)?)
    }

    fn next(&self, elapsed: Duration) -> Option<Operation> {
        let Plan { pattern, slots, length, command_bytes, .. } = *self.plan;
        let state = &mut *self.state.borrow_mut();
        let finished = match length {
            Length::Time(duration) => elapsed >= duration,
            Length::Bytes(bytes) => state.issued >= bytes.div_ceil(command_bytes.into()),
        };
        if finished {
            return None;
        }
        let mut slot = match pattern {
            Pattern::Read | Pattern::Write => state.next_slot,
            Pattern::Randread | Pattern::Randwrite | Pattern::Randrw => state.random.u64(..slots),
        };
        // There are no more workers than slots, so one is free.
        while self.plan.tracks_versions() && !state.busy.insert(slot) {
            slot = (slot + 1) % slots;
        }
        state.next_slot = (slot + 1) % slots;
        state.issued += 1;
        let writes = if pattern == Pattern::Randrw { state.random.bool() } else { pattern.writes() };
        Some(Operation { slot, version: writes.then_some(state.issued) })
    }

    fn stamp(&self, address: u64, version: u64) -> Stamp {
        Stamp { address, seed: self.plan.seed, run: self.run, version }
    }

    fn fill(&self, offset: u64, version: u64) -> Bytes {
        let mut data = AlignedBuf::recycled(self.plan.command_bytes as usize);
        for (address, block) in (offset..).step_by(BLOCK_BYTES).zip(data.chunks_mut(BLOCK_BYTES)) {
            self.stamp(address, version).write(block);
        }
        data.freeze()
    }

    /// Notes what a completed write left in its slot, or checks what a read found there.
    fn account(&self, slot: u64, written: Option<u64>, read: Option<Bytes>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        state.busy.remove(&slot);
        state.versions.extend(written.map(|version| (slot, version)));
        ensure!(
            state.versions.len() <= MAX_TRACKED_SLOTS,
            "--verify tracks at most {MAX_TRACKED_SLOTS} places: use a smaller --span or a larger --block-size"
        );
        let known = state.versions.get(&slot).copied();
        drop(state);
        match read {
            // A slot that a writing run has not yet written may hold anything.
            Some(data) if known.is_some() || !self.plan.pattern.writes() => Ok(self.verify(slot, known, &data)?),
            _ => Ok(()),
        }
    }

    fn verify(&self, slot: u64, version: Option<u64>, data: &[u8]) -> Result<(), Mismatch> {
        for (offset, block) in blocks(self.plan.offset(slot), data) {
            let checked = match version {
                Some(version) => self.stamp(offset, version).check(block),
                None => Stamp::read(block, offset).map(drop),
            };
            checked.map_err(|defect| Mismatch { offset, defect })?;
            self.state.borrow_mut().tally.verified_blocks += 1;
        }
        Ok(())
    }
}
