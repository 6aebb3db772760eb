//! The shell around the control plane's production model and decisions: sessions, calls and a store.
//!
//! It decides nothing. A crash keeps the stored changes and loses all else.

use std::{
    cell::{Cell, Ref, RefCell},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    pin::pin,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::future::select;
use varve_control_plane::{
    decide::{Decision, Refusal, clusters, desired, epochs, groups, members, steer},
    model::{Change, Cluster, ClusterSpec, News, Node, Outcome, Record, Stage, State, Work},
};
use varve_io::{Runtime, Signal, Stream, Time};
use varve_sim::Process;
use varve_types::timing::{LONGEST_REST, SETTLE_AFTER_ARRIVAL, SETTLE_AFTER_START};
use varve_types::{
    Activation, AuthorityError, ClusterId, DesiredState, DeviceId, Epoch, EpochGrant, HeadReport, NodeId, NodeReport,
    PeerKey, PoolId, SurveyPage, VolumeId,
};

use crate::{
    Event, Shape, Tally,
    channel::{Exchange, Receiver, Sender},
    keys,
    log::labelled,
};

pub(crate) const CLUSTER: ClusterId = ClusterId::from_bytes([7; 16]);
pub(crate) const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 200));
pub(crate) const ADDRESS: SocketAddr = SocketAddr::new(IP, 7400);

/// A session that is slow to send skips states.
const LONGEST_SEND: Duration = Duration::from_millis(20);
const LONGEST_UNWRAP: Duration = Duration::from_millis(400);
/// More decisions in a row than this are undoing each other.
const MAX_STEPS: usize = 1000;

pub(crate) enum ToPlane {
    Hello(Node),
    Report(NodeReport),
    Call(u64, Call),
}

pub(crate) enum ToNode {
    State(Arc<DesiredState>),
    Answer(u64, Answer),
}

#[derive(Debug)]
pub(crate) enum Call {
    Grant { volume: VolumeId, avoid: Vec<DeviceId> },
    Activate(Activation),
    Close { volume: VolumeId, epoch: Epoch, root: Vec<u8> },
    Tell(SurveyPage),
}

pub(crate) type Answer = Result<Option<EpochGrant>, AuthorityError>;

pub struct ControlPlane {
    pub(crate) exchange: Exchange<ToPlane, ToNode>,
    /// While set, calls and their answers are often late or lost.
    pub(crate) lossy: Cell<bool>,
    pub key_store_is_down: Cell<bool>,
    store: RefCell<Vec<Change>>,
    starts: Cell<u64>,
    server: RefCell<Option<Rc<Server>>>,
    tally: Rc<Tally>,
}

impl ControlPlane {
    pub(crate) fn new(shape: &Shape, tally: Rc<Tally>) -> Rc<Self> {
        let Shape { layout, settings, .. } = *shape;
        let spec = ClusterSpec { id: CLUSTER, name: "sim".into(), layout, peer_key: PeerKey([1; 32]), settings };
        let created = clusters::create(&State::default(), spec, PoolId::from_bytes([1; 16])).expect("a valid cluster");
        let (lossy, key_store_is_down, starts, server) = Default::default();
        Rc::new(Self {
            exchange: Exchange::new(),
            lossy,
            key_store_is_down,
            store: RefCell::new(created.changes),
            starts,
            server,
            tally,
        })
    }

    pub(crate) fn start(self: &Rc<Self>, process: Process) {
        let runtime = labelled(process.runtime(), "plane");
        let listener = process.network().listen(ADDRESS).expect("the last process is gone");
        let mut state = State::default();
        self.store.borrow().iter().for_each(|change| state.apply(CLUSTER, change.clone()));
        self.starts.update(|starts| starts + 1);
        let server = Rc::new(Server {
            plane: self.clone(),
            process,
            runtime: runtime.clone(),
            state: RefCell::new(state),
            revision: Cell::new(self.starts.get() << 40),
            settled_at: Cell::new(runtime.now() + SETTLE_AFTER_START),
            is_stirred: Cell::new(false),
            changed: Signal::default(),
        });
        self.server.replace(Some(server.clone()));
        let steering = server.clone();
        runtime.spawn(async move {
            loop {
                steering.repeat(steer::next);
                debug_assert!(steering.update(steer::overlooks_nothing), "steering passes over a volume in need");
                let deadline = steering.cluster().deadline().unwrap_or(Duration::MAX);
                steering.is_stirred.set(false);
                steering.dally(LONGEST_REST).await;
                let stirred = steering.changed.wait_until(|| steering.is_stirred.get());
                steering.runtime.timeout(Time(deadline) - steering.runtime.now(), stirred).await;
            }
        });
        runtime.spawn(server.clone().keep_keys());
        runtime.spawn(async move {
            while let Ok(stream) = listener.accept().await {
                let session = server.clone();
                server.runtime.spawn(async move { _ = session.serve(stream).await });
            }
        });
    }

    pub fn crash(&self) {
        self.server.take().inspect(|server| server.process.crash());
    }

    pub(crate) fn process(&self) -> Option<Process> {
        self.server.borrow().as_ref().map(|server| server.process.clone())
    }

    /// `None` while the control plane does not answer.
    pub fn inspect<T>(&self, look: impl FnOnce(&Cluster) -> T) -> Option<T> {
        Some(look(&self.answering()?.cluster()))
    }

    /// An operator's call. `None` while the control plane does not answer.
    pub fn ask<T>(&self, decide: impl FnOnce(&Cluster) -> Result<Decision<T>, Refusal>) -> Option<Result<T, Refusal>> {
        Some(self.answering()?.change(decide))
    }

    /// Changes what is in memory only. `None` while the control plane does not answer.
    pub(crate) fn tell<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> Option<T> {
        let server = self.answering()?;
        server.announce();
        Some(server.update(update))
    }

    fn answering(&self) -> Option<Rc<Server>> {
        self.server.borrow().clone().filter(|server| !server.process.is_paused())
    }
}

/// One life of the control plane's process.
struct Server {
    plane: Rc<ControlPlane>,
    process: Process,
    runtime: Rc<dyn Runtime>,
    state: RefCell<State>,
    revision: Cell<u64>,
    settled_at: Cell<Time>,
    /// Whether anything was reported or stored since it last steered.
    is_stirred: Cell<bool>,
    changed: Signal,
}

impl Server {
    fn cluster(&self) -> Ref<'_, Cluster> {
        Ref::map(self.state.borrow(), |state| &state.clusters[&CLUSTER])
    }

    fn update<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        update(self.state.borrow_mut().cluster_mut(CLUSTER))
    }

    /// Some node's desired state may differ now.
    fn announce(&self) {
        self.revision.update(|revision| revision + 1);
        self.stir();
    }

    fn stir(&self) {
        self.is_stirred.set(true);
        self.changed.notify();
    }

    fn change<T>(&self, decide: impl FnOnce(&Cluster) -> Result<Decision<T>, Refusal>) -> Result<T, Refusal> {
        self.update(|cluster| cluster.observe(self.runtime.now().0));
        let Decision { changes, outcome, .. } = decide(&self.cluster())?;
        if !changes.is_empty() {
            for change in changes {
                self.note(&change);
                self.plane.store.borrow_mut().push(change.clone());
                self.state.borrow_mut().apply(CLUSTER, change);
            }
            assert!(self.cluster().is_consistent(), "the control plane's records name one that does not exist");
            self.announce();
        }
        Ok(outcome)
    }

    fn repeat(&self, decide: fn(&Cluster) -> Decision<()>) {
        let step = |cluster: &Cluster| {
            let Decision { cluster, changes, outcome: () } = decide(cluster);
            Ok(Decision { cluster, outcome: changes.is_empty(), changes })
        };
        assert!((0..MAX_STEPS).any(|_| self.change(step) == Ok(true)), "the control plane's decisions do not end");
    }

    fn note(&self, change: &Change) {
        let (cluster, tally) = (self.cluster(), &self.plane.tally);
        match change {
            Change::Put(Record::Volume(new))
                if cluster.volumes.get(&new.id).is_some_and(|old| old.head != new.head) =>
            {
                tracing::info!("{} moves to {}", new.name, cluster.nodes[&new.head].name);
                tally.note(Event::HeadMoved);
            }
            Change::Put(Record::Group(new)) if cluster.groups.contains_key(&new.id) => {
                tracing::info!("{new:?}");
                tally.note(if !new.handovers.is_empty() { Event::HandoverBegun } else { Event::HandoverEnded });
            }
            Change::Put(Record::Task(task)) => {
                tracing::info!("{task:?}");
                match (&task.work, task.end.as_ref().map(|end| end.outcome)) {
                    (Work::Flatten(_), Some(Outcome::Done)) => tally.note(Event::Flattened),
                    (Work::Recode(_), Some(Outcome::Done)) => tally.note(Event::Recoded),
                    _ => {}
                }
                if task.tally.repaired > 0 {
                    tally.note_once(Event::ShardScrubbedWhole);
                }
            }
            other => tracing::debug!("{:.600}", format!("{other:?}")),
        }
    }

    async fn keep_keys(self: Rc<Self>) {
        loop {
            self.changed.wait_until(|| keys::lacking(&self.cluster()).next().is_some()).await;
            self.dally(LONGEST_UNWRAP).await;
            if !self.plane.key_store_is_down.get() {
                self.update(keys::unwrap);
                self.announce();
            }
        }
    }

    async fn serve(self: Rc<Self>, stream: Rc<dyn Stream>) -> Option<()> {
        let (sender, mut receiver) = self.plane.exchange.answer(&self.runtime, stream).await?;
        let ToPlane::Hello(hello) = receiver.next().await? else { return None };
        let name = hello.name.clone();
        let node = self.change(|cluster| members::join(cluster, hello)).expect("there is room for a node");
        let session =
            Session { number: self.update(|cluster| cluster.presence_mut(node).greet()), node, server: self, sender };
        let (server, session) = (session.server.clone(), Rc::new(session));
        tracing::info!("a session with {name} begins");
        server.announce();
        select(pin!(session.clone().take_messages(receiver)), pin!(session.send_states())).await;
        if session.is_newest() {
            tracing::info!("the session with {name} ends");
            server.update(|cluster| cluster.presence_mut(node).leave());
            server.announce();
        }
        Some(())
    }

    async fn answer(&self, node: NodeId, call: Call) -> Result<Option<EpochGrant>, Refusal> {
        let (event, grant) = match call {
            Call::Grant { volume, avoid } => {
                let whole = self.changed.wait_until(|| epochs::is_grant_due(&self.cluster(), volume));
                self.runtime.timeout(self.settled_at.get() - self.runtime.now(), whole).await;
                (Event::EpochGranted, Some(self.change(|cluster| epochs::grant(cluster, node, volume, &avoid))?))
            }
            Call::Activate(activation) => {
                self.change(|cluster| epochs::activate(cluster, node, activation))?;
                (Event::EpochActivated, None)
            }
            Call::Close { volume, epoch, root } => {
                self.change(|cluster| epochs::close(cluster, node, volume, epoch, &root))?;
                (Event::VolumeClosed, None)
            }
            Call::Tell(page) => {
                let is_taken =
                    self.update(|cluster| cluster.memo.survey.as_mut().is_some_and(|survey| survey.take(page)));
                self.changed.notify();
                return if is_taken { Ok(None) } else { Err(Refusal::Recovering) };
            }
        };
        tracing::info!(
            "{event:?} for {}: {grant:?}",
            self.cluster().nodes[&node].name,
            grant = grant.as_ref().map(|grant| (grant.epoch, &grant.journal))
        );
        self.plane.tally.note(event);
        Ok(grant)
    }

    /// Calls run side by side, so they overtake each other and their session's reports. `None` if it is lost.
    async fn transit(&self) -> Option<()> {
        let longest_millis = match self.runtime.random() % 8 {
            0 if self.plane.lossy.get() => return None,
            1 if self.plane.lossy.get() => 8000,
            2 | 3 if self.plane.lossy.get() => 500,
            _ => 2,
        };
        self.dally(Duration::from_millis(longest_millis)).await;
        Some(())
    }

    async fn dally(&self, longest: Duration) {
        self.runtime.sleep(longest / 256 * self.runtime.random().to_le_bytes()[0].into()).await;
    }
}

struct Session {
    server: Rc<Server>,
    node: NodeId,
    number: u64,
    sender: Sender<ToNode>,
}

impl Session {
    fn is_newest(&self) -> bool {
        self.server.cluster().presence[&self.node].session == self.number
    }

    async fn take_messages(self: Rc<Self>, mut receiver: Receiver<ToPlane>) {
        while let Some(message) = receiver.next().await.filter(|_| self.is_newest()) {
            match message {
                ToPlane::Report(report) => self.take_report(report),
                ToPlane::Call(id, call) => {
                    let session = self.clone();
                    self.server.runtime.spawn(async move { _ = session.take_call(id, call).await });
                }
                ToPlane::Hello(_) => unreachable!("a session has one hello"),
            }
        }
    }

    fn take_report(&self, report: NodeReport) {
        let Self { server, node, .. } = self;
        for HeadReport { stats, progress, .. } in &report.heads {
            let shown = [
                (stats.cleaner_written_bytes, Event::BlocksCleaned),
                (stats.narrow_bytes, Event::NarrowSegmentsWritten),
                (stats.local_copy_bytes, Event::ShardsCopied),
                (progress.as_ref().is_some_and(|progress| progress.is_locked).into(), Event::KeyAwaited),
            ];
            shown
                .into_iter()
                .filter(|(bytes, _)| *bytes > 0)
                .for_each(|(_, event)| server.plane.tally.note_once(event));
        }
        if server.update(|cluster| cluster.presence_mut(*node).take_report(report)) != News::Progress {
            server.announce();
        }
        server.stir();
        if !server.cluster().is_node_online(*node) {
            [members::adopt_devices, groups::extend].into_iter().for_each(|step| server.repeat(step));
            server.update(|cluster| cluster.presence_mut(*node).stage = Stage::Online);
            server.settled_at.set(server.settled_at.get().max(server.runtime.now() + SETTLE_AFTER_ARRIVAL));
            server.announce();
        }
    }

    async fn take_call(&self, id: u64, call: Call) -> Option<()> {
        self.server.transit().await?;
        let answer = self.server.answer(self.node, call).await;
        self.server.transit().await?;
        self.sender.send(ToNode::Answer(id, answer.map_err(|refusal| AuthorityError::Refused(refusal.to_string()))));
        Some(())
    }

    async fn send_states(&self) {
        let (server, mut sent) = (&self.server, None::<Arc<DesiredState>>);
        while self.is_newest() {
            let revision = server.revision.get();
            let mut state =
                desired::for_node(&server.cluster(), self.node, sent.as_ref().map_or(0, |sent| sent.revision));
            if sent.as_deref() != Some(&state) {
                state.revision = revision;
                self.sender.send(ToNode::State(sent.insert(Arc::new(state)).clone()));
            }
            server.dally(LONGEST_SEND).await;
            server.changed.wait_until(|| server.revision.get() > revision).await;
        }
    }
}
