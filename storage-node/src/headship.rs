//! Heading one volume: open it, serve it for as long as that is wanted, then close it or resign, and start again
//! after a failure.

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures_util::future::{Either, select};
use tokio::sync::SemaphorePermit;
use varve_io::{BlockDevice, Signal};
use varve_nvme::{ExportId, Target};
use varve_types::{
    DataKey, Epoch, HeadReport, HeadState, Plan, Progress, Role, VolumeAssignment, VolumeSpec, VolumeStats,
};
use varve_volume::{Candidacy, Volume};

use crate::{
    flows::Flows,
    gate::Gate,
    node::{Node, export_id},
    qos::Lane,
    transfers::Transfers,
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
/// Each attempt uses up an epoch and a write at the control plane.
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// Long enough for a successor to be chosen and to open the volume, unless the cluster is in trouble.
const SUCCESSION_DEADLINE: Duration = Duration::from_millis(150);
const CLOSE_ANSWER_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Served,
    Closed,
    Resigned,
    /// It has moved, or is closed or deleted.
    NotHere,
}

pub(crate) struct Headship {
    export: ExportId,
    lane: Rc<Lane>,
    flows: Rc<Flows>,
    key: RefCell<Option<DataKey>>,
    spec: Cell<VolumeSpec>,
    plan: RefCell<Plan>,
    wanted: Cell<Wanted>,
    rejournal: Cell<Option<Epoch>>,
    changed: Signal,
    /// `None` once it is closed.
    state: RefCell<Option<HeadState>>,
    gate: RefCell<Option<Rc<Gate>>>,
    pub(crate) transfers: Transfers,
}

/// `None` if `interruption` came first.
async fn unless<T>(work: impl Future<Output = T>, interruption: impl Future) -> Option<T> {
    match select(pin!(interruption), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((value, _)) => Some(value),
    }
}

impl Headship {
    pub(crate) fn start(node: &Rc<Node>, assignment: &VolumeAssignment) -> Rc<Self> {
        let headship = Rc::new(Self {
            export: export_id(assignment),
            lane: Lane::new(&node.traffic, assignment.quality.pool),
            flows: Flows::new(node.runtime.clone()),
            key: RefCell::default(),
            spec: Cell::new(assignment.spec),
            plan: RefCell::default(),
            wanted: Cell::new(Wanted::NotHere),
            rejournal: Cell::new(None),
            changed: Signal::default(),
            state: RefCell::default(),
            gate: RefCell::default(),
            transfers: Transfers::new(node),
        });
        node.runtime.spawn(headship.clone().run(node.clone()));
        headship
    }

    /// `giving_up` if the node is about to stop, whether or not another takes over.
    pub(crate) fn assign(&self, assignment: Option<&VolumeAssignment>, key: Option<&DataKey>, giving_up: bool) {
        self.wanted.set(match assignment {
            Some(assignment) if giving_up || assignment.role == Role::Leaving => Wanted::Resigned,
            Some(assignment) if assignment.hosts.is_empty() && !assignment.plan.keep_open => Wanted::Closed,
            Some(_) => Wanted::Served,
            None => Wanted::NotHere,
        });
        if let Some(VolumeAssignment { spec, rejournal, plan, quality, .. }) = assignment {
            self.key.replace(key.cloned());
            self.lane.set(*quality);
            self.plan.replace(plan.clone());
            self.spec.set(*spec);
            self.rejournal.set(*rejournal);
            self.volume().inspect(|volume| self.instruct(volume));
        }
        if self.wanted.get() != Wanted::Served {
            self.transfers.end();
        }
        self.changed.notify();
    }

    fn instruct(&self, volume: &Rc<Volume>) {
        volume.grow(self.spec.get().size_bytes);
        volume.compress(self.spec.get().encoding.is_compressed);
        self.key.borrow().iter().for_each(|key| volume.unlock(key));
        volume.follow(&self.plan.borrow());
        if self.wanted.get() == Wanted::Served {
            self.transfers.follow(volume, &self.plan.borrow().transfers);
        }
    }

    /// Has it look at what changes with time alone.
    pub(crate) fn review(&self) {
        self.flows.take_paces();
        self.changed.notify();
    }

    pub(crate) fn is_open(&self) -> bool {
        self.gate.borrow().is_some()
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.wanted.get() == Wanted::Resigned
    }

    fn volume(&self) -> Option<Rc<Volume>> {
        self.gate.borrow().as_ref().map(|gate| gate.volume())
    }

    /// Also tells the target how much of the volume is in use.
    pub(crate) fn report(&self, target: &Target) -> Option<HeadReport> {
        let volume = self.volume();
        let [reads, writes] = self.flows.counts();
        let stats = volume.as_ref().map(|volume| VolumeStats { reads, writes, ..volume.stats() });
        stats.inspect(|stats| target.set_usage(&self.export, stats.live_bytes));
        let progress =
            volume.as_ref().map(|volume| Progress { transfers: self.transfers.reports(), ..volume.progress() });
        let state = match self.state.borrow().clone()? {
            HeadState::Serving { epoch } if volume.is_some_and(|volume| volume.is_blocked()) => {
                HeadState::Blocked { epoch }
            }
            state => state,
        };
        Some(HeadReport { volume: self.spec.get().id, state, stats: stats.unwrap_or_default(), progress })
    }

    fn enter(&self, node: &Rc<Node>, state: Option<HeadState>) {
        self.state.replace(state);
        node.note_headship();
    }

    async fn until(&self, condition: impl Fn(Wanted) -> bool) {
        self.changed.wait_until(|| condition(self.wanted.get())).await;
    }

    async fn until_unwanted(&self) {
        self.until(|wanted| matches!(wanted, Wanted::Resigned | Wanted::NotHere)).await;
    }

    async fn run(self: Rc<Self>, node: Rc<Node>) {
        let (mut waiting_for, mut pause) = (String::new(), FIRST_RETRY);
        while self.wanted.get() != Wanted::NotHere {
            if self.wanted.get() == Wanted::Resigned {
                self.enter(&node, Some(HeadState::Resigned));
                self.until(|wanted| wanted != Wanted::Resigned).await;
                continue;
            }
            self.enter(&node, Some(HeadState::Opening { waiting_for: waiting_for.clone() }));
            match unless(Volume::open(&node.resources, &*node.control, self.spec.get()), self.until_unwanted()).await {
                Some(Ok(volume)) => {
                    (waiting_for, pause) = (String::new(), FIRST_RETRY);
                    self.hold(&node, Gate::new(volume, self.lane.clone(), self.flows.clone())).await;
                }
                Some(Err(error)) => {
                    if std::mem::replace(&mut waiting_for, error.to_string()).is_empty() {
                        tracing::warn!(volume = %self.spec.get().id, %error, "a volume cannot be opened yet");
                    }
                    self.enter(&node, Some(HeadState::Opening { waiting_for: waiting_for.clone() }));
                    unless(node.runtime.sleep(pause), self.until_unwanted()).await;
                    pause = (pause * 2).min(LONGEST_RETRY);
                }
                None => {}
            }
        }
        node.headships.borrow_mut().remove(&self.spec.get().id);
        node.note_headship();
    }

    /// From when the volume is open until it is no longer.
    async fn hold(&self, node: &Rc<Node>, gate: Rc<Gate>) {
        self.gate.replace(Some(gate.clone()));
        while self.serve(node, &gate).await {}
        let (id, volume) = (self.spec.get().id, gate.volume());

        // A few at a time, so that each volume pauses only for its own move.
        let mut turn = None;
        if self.wanted.get() == Wanted::Resigned {
            turn = unless(node.switches.acquire(), self.until(|wanted| wanted == Wanted::NotHere)).await;
            volume.slim().await;
            gate.hold(&node.runtime).await;
        }
        gate.shut();
        node.target.set_device(&self.export, None);
        let mut closed = false;
        if self.wanted.get() == Wanted::Closed {
            self.enter(node, Some(HeadState::Closing));
            match unless(volume.close(&*node.control), self.until_closing_is_futile(node, &volume)).await {
                Some(Ok(())) => closed = true,
                Some(Err(error)) => tracing::warn!(volume = %id, %error, "a volume was not closed"),
                None => {}
            }
        }
        if !closed {
            volume.resign().await;
        }
        let epoch = volume.epoch();
        self.transfers.end();
        drop((self.gate.take(), gate, volume));
        if closed {
            tracing::info!(volume = %id, %epoch, "closed a volume");
            self.enter(node, None);
            // The assignment that asked for this is stale now, and must not open the volume again.
            self.until(|wanted| wanted != Wanted::Closed).await;
        } else if turn.is_some() {
            tracing::info!(volume = %id, %epoch, "resigned from a volume");
            self.enter(node, Some(HeadState::Resigned));
            node.runtime.timeout(SUCCESSION_DEADLINE, self.until(|wanted| wanted != Wanted::Resigned)).await;
        }
    }

    async fn until_closing_is_futile(&self, node: &Node, volume: &Volume) {
        // A journal without a quorum never drains. Opening the volume again gives it a new one.
        self.until(|wanted| wanted != Wanted::Closed || volume.is_cut_off()).await;
        // Closing itself ends the assignment, and that news may overtake the answer. The journal is freed only on that.
        node.runtime.timeout(CLOSE_ANSWER_PATIENCE, self.until(|wanted| wanted != Wanted::NotHere)).await;
    }

    /// Serves one epoch. True if the gate now leads to the next.
    async fn serve(&self, node: &Rc<Node>, gate: &Rc<Gate>) -> bool {
        let (id, volume) = (self.spec.get().id, gate.volume());
        let epoch = volume.epoch();
        self.instruct(&volume);
        if self.wanted.get() != Wanted::Served {
            return false;
        }
        tracing::info!(volume = %id, %epoch, "serving a volume");
        self.enter(node, Some(HeadState::Serving { epoch }));

        // A host keeps to a path for as long as that says it is optimized, even beside a successor's.
        let takes_no_commands = || self.plan.borrow().barred || volume.is_locked();
        let follow_quorum = async {
            loop {
                let (is_cut_off, is_barred) = (volume.is_cut_off(), takes_no_commands());
                node.target
                    .set_device(&self.export, (!is_cut_off && !is_barred).then(|| gate.clone() as Rc<dyn BlockDevice>));
                if is_cut_off {
                    tracing::warn!(volume = %id, %epoch, "a volume's journal has no quorum, and its hosts wait");
                    while volume.is_cut_off() {
                        node.runtime.sleep(FIRST_RETRY).await;
                    }
                } else {
                    self.changed.wait_until(|| volume.is_cut_off() || takes_no_commands() != is_barred).await;
                }
            }
        };
        let pass_on_news = async {
            loop {
                volume.news().await;
                node.report_soon();
            }
        };
        let stopped = async {
            let why = volume.stopped().await;
            tracing::warn!(volume = %id, %epoch, %why, "a volume has stopped");
        };
        let (unwanted, candidacy) =
            (self.until(|wanted| wanted != Wanted::Served), self.await_candidacy(node, &volume));
        let Some((candidacy, _turn)) = unless(
            candidacy,
            select(select(pin!(unwanted), pin!(stopped)), select(pin!(follow_quorum), pin!(pass_on_news))),
        )
        .await
        else {
            return false;
        };

        gate.hold(&node.runtime).await;
        volume.resign().await;
        let reopening = Volume::open_as(candidacy, &node.resources, &*node.control, self.spec.get());
        match unless(reopening, self.until(|wanted| wanted == Wanted::NotHere)).await {
            Some(Ok(next)) => {
                let next = Rc::new(next);
                self.instruct(&next);
                gate.reopen(next);
                return true;
            }
            Some(Err(error)) => tracing::warn!(volume = %id, %error, "a volume cannot change its journal"),
            None => {}
        }
        false
    }

    /// Waits until a new journal is due, and gets one ready while the old one serves. So if the control plane or the
    /// new members cannot be reached, nothing is lost.
    async fn await_candidacy<'a>(&self, node: &'a Node, volume: &Volume) -> (Candidacy, Option<SemaphorePermit<'a>>) {
        let is_due = || {
            self.rejournal.get() == Some(volume.epoch())
                || volume.needs_a_new_journal()
                || volume.layout() != self.spec.get().layout
        };
        self.changed.wait_until(is_due).await;
        // It goes on even if the need passes: a failed attempt may leave a journal that only a later epoch frees.
        loop {
            let turn = node.switches.acquire().await.ok();
            // Without a quorum the journal cannot be cut down.
            if !volume.is_blocked() {
                volume.slim().await;
            }
            match Volume::stand_for(&node.resources, &*node.control, self.spec.get()).await {
                Ok(candidacy) => return (candidacy, turn),
                Err(error) => tracing::debug!(volume = %self.spec.get().id, %error, "no new journal yet"),
            }
            drop(turn);
            node.runtime.sleep(LONGEST_RETRY).await;
        }
    }
}
