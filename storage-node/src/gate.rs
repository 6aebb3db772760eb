//! What the target sees of a volume. Behind it the volume can change its epoch without its hosts losing their path.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture, Pass, Runtime, Signal};
use varve_types::Reservations;
use varve_volume::Volume;

use crate::{
    flows::{Direction, Flows},
    qos::Lane,
};

/// Commands that take longer are ended by the old epoch, and begin again in the new one.
const QUIET_DEADLINE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Open,
    Held,
    Shut,
}

pub(crate) struct Gate {
    volume: RefCell<Rc<Volume>>,
    lane: Rc<Lane>,
    flows: Rc<Flows>,
    position: Cell<Position>,
    passing: Cell<u32>,
    changed: Signal,
}

struct Passage<'a>(&'a Gate);

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        self.0.passing.update(|commands| commands - 1);
        if self.0.passing.get() == 0 {
            self.0.changed.notify();
        }
    }
}

impl Gate {
    pub(crate) fn new(volume: Volume, lane: Rc<Lane>, flows: Rc<Flows>) -> Rc<Self> {
        let (position, passing, changed) = (Cell::new(Position::Open), Cell::new(0), Signal::default());
        Rc::new(Self { volume: RefCell::new(Rc::new(volume)), lane, flows, position, passing, changed })
    }

    pub(crate) fn volume(&self) -> Rc<Volume> {
        self.volume.borrow().clone()
    }

    /// Makes new commands wait, and gives those under way a moment to end.
    pub(crate) async fn hold(&self, runtime: &Rc<dyn Runtime>) {
        self.position.set(Position::Held);
        runtime.timeout(QUIET_DEADLINE, self.changed.wait_until(|| self.passing.get() == 0)).await;
    }

    pub(crate) fn reopen(&self, volume: Rc<Volume>) {
        self.volume.replace(volume);
        self.position.set(Position::Open);
        self.changed.notify();
    }

    pub(crate) fn shut(&self) {
        self.position.set(Position::Shut);
        self.changed.notify();
    }

    async fn pass<T>(&self, command: impl AsyncFn(&Volume) -> Result<T, BlockError>) -> Result<T, BlockError> {
        loop {
            self.changed.wait_until(|| self.position.get() != Position::Held).await;
            if self.position.get() == Position::Shut {
                return Err(BlockError::NotServing);
            }
            self.passing.update(|commands| commands + 1);
            let (volume, _passage) = (self.volume(), Passage(self));
            let outcome = command(&volume).await;
            let has_changed = || self.position.get() == Position::Held || !Rc::ptr_eq(&volume, &self.volume.borrow());
            if !matches!(outcome, Err(BlockError::NotServing)) || !has_changed() {
                return outcome;
            }
        }
    }
}

impl BlockDevice for Gate {
    fn size_bytes(&self) -> u64 {
        self.volume.borrow().size_bytes()
    }

    fn admit<'a>(
        &'a self,
        read_bytes: u64,
        write_bytes: u64,
        issuer: &'a Issuer,
    ) -> Option<LocalFuture<'a, Result<Pass, BlockError>>> {
        if self.lane.arrive() { None } else { Some(Box::pin(self.lane.wait(read_bytes, write_bytes, issuer))) }
    }

    fn read<'a>(
        &'a self,
        offset: u64,
        len: u32,
        issuer: &'a Issuer,
    ) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        Box::pin(async move {
            let began = self.flows.arrival();
            let outcome = self.pass(async move |volume| volume.read(offset, len, issuer).await).await;
            self.flows.note(Direction::Read, len.into(), began, &outcome);
            outcome
        })
    }

    fn write<'a>(&'a self, offset: u64, data: Bytes, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            let (began, bytes) = (self.flows.arrival(), data.len() as u64);
            let outcome = self.pass(async move |volume| volume.write(offset, data.clone(), issuer).await).await;
            self.flows.note(Direction::Write, bytes, began, &outcome);
            outcome
        })
    }

    fn zero<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(self.pass(async move |volume| volume.zero(offset, len, issuer).await))
    }

    fn reservations(&self) -> Rc<Reservations> {
        self.volume.borrow().reservations()
    }

    fn keep<'a>(&'a self, reservations: Reservations, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(self.pass(async move |volume| volume.keep(reservations.clone(), issuer).await))
    }

    fn confirm<'a>(&'a self, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(self.pass(async move |volume| volume.confirm(issuer).await))
    }
}
