//! A multipath host, and the part of the NVMe target that decides when a command's issuer is revoked.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::{Either, select};
use varve_io::{BlockDevice, BlockError, Issuer, Runtime, Signal};
use varve_types::VolumeId;

use crate::{
    Event, Machine, Tally,
    history::{BLOCK, ChangeId, Effect, History, HostId, Tick},
    machine::Boot,
};

/// How often a command that waits is looked at by its target.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A target ends a controller this long after its host has fallen silent.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub enum Command {
    Read(Range<usize>),
    Write(Range<usize>),
    Discard(Range<usize>),
}

/// A volume as its hosts know it.
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    /// Its size when it was created.
    pub(crate) first_blocks: usize,
    /// Set once it is deleted, or more of it is destroyed than its scheme allows.
    pub may_fail_reads: Cell<bool>,
    pub(crate) may_run_out_of_room: bool,
    pub(crate) nqn: String,
    pub(crate) history: RefCell<History>,
}

impl Volume {
    /// Its size by the control plane's word, which a head may not have yet.
    pub fn blocks(&self) -> usize {
        self.history.borrow().block_count()
    }
}

/// One command at one node, on a controller of its own.
pub struct Attempt {
    volume: Rc<Volume>,
    machine: usize,
    change: Option<ChangeId>,
    issuer: Issuer,
    abandoned: Cell<bool>,
    outcome: Cell<Option<Result<(), BlockError>>>,
    ended: Signal,
}

impl Attempt {
    pub async fn outcome(&self) -> Result<(), BlockError> {
        self.ended.wait_for(|| self.outcome.get()).await
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn revoke(&self) {
        self.issuer.revoke();
        self.change.inspect(|change| self.volume.history.borrow_mut().revoke(*change));
    }

    async fn perform(&self, command: &Command, device: &dyn BlockDevice, began: Tick) -> Result<(), BlockError> {
        let (Command::Read(blocks) | Command::Write(blocks) | Command::Discard(blocks)) = command;
        let (history, offset, len) = (&self.volume.history, (blocks.start * BLOCK) as u64, blocks.len() * BLOCK);
        // A host uses what has been added only once its path shows it.
        if blocks.end > self.volume.first_blocks && offset + len as u64 > device.size_bytes() {
            return Err(BlockError::NotServing);
        }
        let bytes_if = |is_so: bool| if is_so { len as u64 } else { 0 };
        let (read, written) = (bytes_if(self.change.is_none()), bytes_if(matches!(command, Command::Write(_))));
        let _pass = match device.admit(read, written, &self.issuer) {
            Some(wait) => wait.await?,
            None => None,
        };
        let Some(change) = self.change else {
            let parts = device.read(offset, len.try_into().expect("a short read"), &self.issuer).await?;
            assert_eq!(parts.iter().map(|part| part.len()).sum::<usize>(), len, "a read has the wrong length");
            let verdict = history.borrow_mut().check_read(began, blocks.start, &parts);
            return verdict.map_err(|wrong| panic!("{wrong}, in {} on n{}", self.volume.name, self.machine));
        };
        if matches!(command, Command::Discard(_)) {
            device.zero(offset, len as u64, &self.issuer).await?;
        } else {
            let data = history.borrow().data(change);
            device.write(offset, data, &self.issuer).await?;
        }
        history.borrow_mut().acknowledge(change);
        Ok(())
    }

    /// Revokes the issuer when the target would: once the device is withdrawn, or the keep-alive has run out.
    async fn watch(&self, boot: &Boot, device: &Rc<dyn BlockDevice>) {
        let mut silence = Duration::ZERO;
        while silence < KEEP_ALIVE && boot.device(&self.volume.nqn).is_some_and(|now| Rc::ptr_eq(&now, device)) {
            boot.runtime.sleep(WATCH_INTERVAL).await;
            silence += WATCH_INTERVAL * u32::from(self.abandoned.get());
        }
        self.revoke();
    }

    fn judge(&self, command: &Command, outcome: Result<(), BlockError>) -> Option<Event> {
        match (command, outcome) {
            (Command::Read(_), Ok(())) => Some(Event::ReadChecked),
            (_, Ok(())) => Some(Event::WriteAcknowledged),
            (_, Err(BlockError::NotServing | BlockError::Throttled)) => None,
            (_, Err(BlockError::Revoked)) if self.issuer.is_revoked() => None,
            (Command::Write(_), Err(BlockError::CapacityExceeded)) if self.volume.may_run_out_of_room => {
                Some(Event::WriteRefusedForRoom)
            }
            (Command::Read(_), Err(BlockError::Unrecoverable)) if self.volume.may_fail_reads.get() => {
                Some(Event::ReadFailed)
            }
            (_, Err(error)) => panic!("I/O error: {error}: {command:?} of {} on n{}", self.volume.name, self.machine),
        }
    }
}

/// Lives in the node's task, so that the host sees a path error when the node dies.
struct Connection(Rc<Attempt>);

impl Drop for Connection {
    fn drop(&mut self) {
        let Self(attempt) = self;
        let outcome = attempt.outcome.get().unwrap_or(Err(BlockError::NotServing));
        if outcome.is_err() && !std::thread::panicking() {
            attempt.revoke();
        }
        attempt.outcome.set(Some(outcome));
        attempt.ended.notify();
    }
}

pub struct Host {
    pub volume: Rc<Volume>,
    pub(crate) rng: Rng,
    pub(crate) runtime: Rc<dyn Runtime>,
    id: HostId,
    machines: Rc<RefCell<Vec<Rc<Machine>>>>,
    pub(crate) tally: Rc<Tally>,
    /// Given up here, and perhaps still under way there.
    abandoned: Vec<Rc<Attempt>>,
}

impl Host {
    pub(crate) fn new(
        id: HostId,
        volume: Rc<Volume>,
        runtime: Rc<dyn Runtime>,
        machines: Rc<RefCell<Vec<Rc<Machine>>>>,
        tally: Rc<Tally>,
    ) -> Self {
        Self { volume, rng: Rng::with_seed(runtime.random()), runtime, id, machines, tally, abandoned: Vec::new() }
    }

    /// The machines whose path says that it is optimized. A frozen or deposed head goes on saying so.
    pub fn paths(&self) -> Vec<usize> {
        let offers =
            |machine: &&Rc<Machine>| machine.boot().is_some_and(|boot| boot.device(&self.volume.nqn).is_some());
        self.machines.borrow().iter().filter(offers).map(|machine| machine.index).collect()
    }

    /// Sends a command down one of [`Host::paths`]. Whatever comes of it is checked, even after it was given up.
    pub fn send(&mut self, machine: usize, command: Command) -> Rc<Attempt> {
        let boot = self.machines.borrow()[machine].boot().expect("the path is up");
        let device = boot.device(&self.volume.nqn).expect("the path is optimized");
        if self.paths().len() > 1 {
            self.tally.note(Event::RivalHeadAsked);
        }
        let mut history = self.volume.history.borrow_mut();
        let change = match &command {
            Command::Read(_) => None,
            Command::Write(blocks) => Some(history.begin(self.id, blocks.clone(), Effect::Write)),
            Command::Discard(blocks) => Some(history.begin(self.id, blocks.clone(), Effect::Zeros)),
        };
        let began = history.tick();
        drop(history);
        tracing::debug!(
            "{:?} sends {command:?} of {} to n{machine}: {change:?} at {began:?}",
            self.id,
            self.volume.name
        );
        let (issuer, abandoned, outcome, ended) = Default::default();
        let attempt =
            Rc::new(Attempt { volume: self.volume.clone(), machine, change, issuer, abandoned, outcome, ended });

        self.abandoned.retain(|old| !old.has_ended());
        let older: Vec<_> = self.abandoned.iter().filter(|old| old.machine == machine).cloned().collect();
        let (connection, tally) = (Connection(attempt.clone()), self.tally.clone());
        boot.runtime.clone().spawn(async move {
            let connection = connection;
            let Connection(attempt) = &connection;
            // A new controller first ends its host's older ones on the same path.
            older.into_iter().for_each(|old| old.revoke());
            let outcome =
                match select(pin!(attempt.perform(&command, &*device, began)), pin!(attempt.watch(&boot, &device)))
                    .await
                {
                    Either::Left((outcome, _)) => outcome,
                    Either::Right(((), performing)) => performing.await,
                };
            tracing::debug!("{command:?} of {} from {began:?} ends: {outcome:?}", attempt.volume.name);
            attempt.judge(&command, outcome).inspect(|event| tally.note(*event));
            if outcome.is_ok() && matches!(&command, Command::Write(it) if it.end > attempt.volume.first_blocks) {
                tally.note(Event::GrowthUsed);
            }
            attempt.outcome.set(Some(outcome));
        });
        attempt
    }

    /// Stops waiting for a command. Unless its target `notices`, that goes on with it as before.
    pub fn abandon(&mut self, attempt: Rc<Attempt>, notices: bool) {
        attempt.abandoned.set(true);
        if let Some(change) = attempt.change {
            self.volume.history.borrow_mut().abandon(change);
            self.tally.note(Event::WriteAbandoned);
        }
        if notices {
            attempt.revoke();
        }
        self.abandoned.push(attempt);
    }

    /// `None` if there was a path error, or no answer in time.
    pub async fn try_on(
        &mut self,
        machine: usize,
        command: Command,
        patience: Duration,
    ) -> Option<Result<(), BlockError>> {
        let attempt = self.send(machine, command);
        let outcome = self.runtime.timeout(patience, attempt.outcome()).await;
        if outcome.is_none() {
            let notices = self.rng.bool();
            self.abandon(attempt, notices);
        }
        outcome.filter(|outcome| {
            !matches!(outcome, Err(BlockError::NotServing | BlockError::Revoked | BlockError::Throttled))
        })
    }

    /// Repeats a command that the history does not know of until it succeeds. Each attempt is revoked before the next.
    pub(crate) async fn insist<T: 'static, F>(&mut self, command: impl Fn(Rc<dyn BlockDevice>, Issuer) -> F) -> T
    where
        F: Future<Output = Result<T, BlockError>> + 'static,
    {
        loop {
            if let Some(boot) = self.rng.choice(self.paths()).and_then(|path| self.machines.borrow()[path].boot()) {
                let (issuer, answer) = (Issuer::default(), Rc::new((Cell::new(None), Signal::default())));
                let (work, reply) =
                    (command(boot.device(&self.volume.nqn).expect("it is a path"), issuer.clone()), answer.clone());
                boot.runtime.spawn(async move {
                    reply.0.set(Some(work.await));
                    reply.1.notify();
                });
                drop(boot);
                match self.runtime.timeout(KEEP_ALIVE, answer.1.wait_for(|| answer.0.take())).await {
                    Some(Ok(value)) => return value,
                    None | Some(Err(BlockError::NotServing)) => issuer.revoke(),
                    Some(Err(error)) => panic!("I/O error: {error}: in {}", self.volume.name),
                }
            }
            self.runtime.sleep(RETRY).await;
        }
    }

    pub(crate) async fn read_raw(&mut self, bytes: Range<usize>) -> Vec<u8> {
        let (offset, len) = (bytes.start as u64, bytes.len().try_into().expect("a short read"));
        self.insist(move |device, issuer| async move { device.read(offset, len, &issuer).await }).await.concat()
    }

    /// Tries path after path, as Linux does. `None` if the command is still waiting after `limit`.
    pub async fn complete(&mut self, command: Command, limit: Duration) -> Option<Result<(), BlockError>> {
        let (deadline, mut patience) = (self.runtime.now() + limit, Duration::from_secs(1));
        for turn in 0.. {
            let (paths, left) = (self.paths(), deadline - self.runtime.now());
            if left.is_zero() {
                break;
            }
            if !paths.is_empty() {
                let outcome = self.try_on(paths[turn % paths.len()], command.clone(), patience.min(left)).await;
                if outcome.is_some() {
                    return outcome;
                }
                patience = (patience * 2).min(KEEP_ALIVE * 2);
            }
            self.runtime.sleep(RETRY).await;
        }
        None
    }
}
